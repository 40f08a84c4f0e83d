"""Guesses by running a model, one token at a time, for as long as that pays."""

import math
from abc import ABC, abstractmethod

from headway.core.sequence import Sequence
from headway.core.step import Output
from headway.scheduler.budget import decode_work
from headway.scheduler.cost import CostModel
from headway.speculation.guesser import Guesser, Proposal
from headway.speculation.odds import Guess, GuessKind

# A model is not run for a smaller gain than this, which noise in the prices could explain.
_LEAST_GAIN = 1.03
_DEPTHS_TRIED = (1, 2, 4)
_LEVELS = 8

ANY_GUESS = GuessKind("model", None, 0.7)
# The surer a model is of its guess, the likelier that is to be kept.
_BY_PROBABILITY = [GuessKind("model", n, 0.3 + 0.65 * (n + 0.5) / _LEVELS) for n in range(_LEVELS)]


def guess_of(drawn: Output) -> Guess:
    level = min(int(math.exp(drawn.logprob) * _LEVELS), _LEVELS - 1)
    return Guess(drawn.token, (_BY_PROBABILITY[level], ANY_GUESS))


class ModelGuesser(Guesser, ABC):
    kind = ANY_GUESS
    """Of a guess that has yet to be made."""

    def __init__(self, cost: CostModel) -> None:
        self._cost = cost

    @abstractmethod
    def ready(self, proposal: Proposal, streams: list[Sequence], saving: float) -> list[Sequence]:
        """Those that can be guessed for now. Guesses would save `saving` seconds a token."""

    @abstractmethod
    def next_guesses(
        self, proposal: Proposal, made: dict[Sequence, list[Guess]]
    ) -> list[Guess | None]:
        """One more for each of these streams, or None where it has no more."""

    def can_guess_for(self, sequence: Sequence) -> bool:
        """Whether it may ever be ready for this stream."""
        return True

    def expects_guesses(self, proposal: Proposal) -> bool:
        streams = [
            each
            for each in proposal.streams
            if proposal.would_improve(each, self.kind) and self.can_guess_for(each)
        ]
        if not streams:
            return False
        return self._best_rate(proposal, streams) >= _LEAST_GAIN * proposal.choose().rate

    def guess(self, proposal: Proposal) -> None:
        streams = [each for each in proposal.streams if proposal.would_improve(each, self.kind)]
        if not streams:
            return
        without, rate = proposal.choose().rate, self._best_rate(proposal, streams)
        if rate < _LEAST_GAIN * without:
            return
        saving = (1 / without - 1 / rate) * len(proposal.streams) / len(streams)
        ready = self.ready(proposal, streams, saving)
        if not ready or (
            ready != streams and self._best_rate(proposal, ready) < _LEAST_GAIN * without
        ):
            return
        made: dict[Sequence, list[Guess]] = {sequence: [] for sequence in ready}
        while made:
            for sequence, guess in zip(list(made), self.next_guesses(proposal, made), strict=True):
                if guess:
                    proposal.guesses[sequence] = made[sequence] = [*made[sequence], guess]
                if not guess or len(made[sequence]) == proposal.room(sequence):
                    del made[sequence]
            made = {sequence: made[sequence] for sequence in self._worth_more(proposal, list(made))}

    def _best_rate(self, proposal: Proposal, streams: list[Sequence]) -> float:
        seconds = self._cost.predict(decode_work(streams))
        chances = {sequence: proposal.odds.chance(sequence, self.kind) for sequence in streams}
        return max(
            proposal.choose({s: [chances[s]] * depth for s in streams}, depth * seconds).rate
            for depth in _DEPTHS_TRIED
        )

    def _worth_more(self, proposal: Proposal, streams: list[Sequence]) -> list[Sequence]:
        """The streams whose next guess would be checked, if making it would raise the rate."""
        if not streams:
            return []
        longer = {s: [*proposal.chances(s), proposal.odds.chance(s, self.kind)] for s in streams}
        more = proposal.choose(longer, self._cost.predict(decode_work(streams)))
        if more.rate <= proposal.choose().rate:
            return []
        return [sequence for sequence in streams if more.counts[sequence] == len(longer[sequence])]
