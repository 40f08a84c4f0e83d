"""What every source of guesses does, and what it is given to do it."""

from collections.abc import Mapping

from headway.core.sequence import Sequence
from headway.scheduler.guesses import MOST_GUESSES, Choice, GuessBudget
from headway.scheduler.plan import StepPlan
from headway.speculation.odds import Guess, GuessKind, Odds


class Proposal:
    """The guesses for one step so far. Each source in turn may add to them or replace them."""

    def __init__(self, streams: list[Sequence], budget: GuessBudget, odds: Odds) -> None:
        self.streams, self.budget, self.odds = streams, budget, odds
        self.least_chance = budget.least_chance()
        self.guesses: dict[Sequence, list[Guess]] = {}
        self.masks: dict[Sequence, tuple[bytes, ...]] = {}
        self.spent = 0.0
        """Seconds that a model has taken to make them."""
        self.invested = 0.0
        """Seconds that a model has taken to read what came before, which later steps repay."""

    @staticmethod
    def room(sequence: Sequence) -> int:
        return min(MOST_GUESSES, sequence.request.max_length - sequence.length - 1)

    def chances(self, sequence: Sequence) -> list[float]:
        guesses = self.guesses.get(sequence, ())
        return [self.odds.chance(sequence, guess.kinds[0]) for guess in guesses]

    def choose(
        self, supposing: Mapping[Sequence, list[float]] = {}, seconds: float = 0.0
    ) -> Choice:
        """The best step, if some streams had guesses of other chances, at some more seconds."""
        chances = {sequence: self.chances(sequence) for sequence in self.guesses}
        return self.budget.choose({**chances, **supposing}, self.spent, seconds, self.invested)

    def would_improve(self, sequence: Sequence, kind: GuessKind) -> bool:
        """Whether guesses of this kind are worth a row, and likelier than the stream's own."""
        to_beat = max([self.least_chance, *self.chances(sequence)[:1]])
        return self.room(sequence) > 0 and self.odds.chance(sequence, kind) > to_beat


class Guesser:
    def follow(self, last_plan: StepPlan, proposal: Proposal | None) -> None:
        """Is called before each step but those planned ahead. With no proposal, nothing runs."""

    def must_follow(self, proposal: Proposal) -> bool:
        """Whether it has to see the running step's end before another step is launched."""
        return False

    def expects_guesses(self, proposal: Proposal) -> bool:
        """Whether it is likely to have guesses worth checking once the running step has drawn.

        It may leave guesses at those draws in the proposal, to learn how often they are right.
        """
        return True

    def guess(self, proposal: Proposal) -> None:
        """Is called when the step has no prompt, and a guess could be worth its row."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has left its slot."""
