"""Guesses with a small model that has the same vocabulary."""

from collections import defaultdict

from headway.core.sequence import Sequence
from headway.scheduler.cost import Work
from headway.speculation.drafter import DraftChunk, Drafter
from headway.speculation.guesser import Proposal
from headway.speculation.model import ModelGuesser, guess_of
from headway.speculation.odds import Guess

# A follower that is only this far behind catches up in the step that makes its first guess.
NEAR = 16
# A reply may end at any token. It is expected to go on for as long again, and for this many more.
_HORIZON = 16


class DraftModel(ModelGuesser):
    """It reads a prompt only once guesses are wanted, so under load it costs nothing."""

    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        """`vocab_size` is the served model's. Either may be padded beyond the other's."""
        super().__init__(drafter.cost)
        self._drafter, self._vocab_size = drafter, vocab_size
        self._followers: dict[Sequence, Sequence] = {}
        self._unreadable: set[Sequence] = set()
        # Seconds that guesses would have saved each reply while its prompt lay unread.
        self._missed: defaultdict[Sequence, float] = defaultdict(float)

    def forget(self, sequence: Sequence) -> None:
        self._unreadable.discard(sequence)
        self._missed.pop(sequence, None)
        if follower := self._followers.pop(sequence, None):
            self._drafter.drop(follower)

    def can_guess_for(self, sequence: Sequence) -> bool:
        return sequence not in self._unreadable and self._can_hold(sequence.length)

    def ready(self, proposal: Proposal, streams: list[Sequence], saving: float) -> list[Sequence]:
        ready = []
        for sequence in streams:
            if not (follower := self._follower(sequence)):
                continue
            if follower.uncomputed > NEAR:
                self._missed[sequence] += saving
                self._catch_up(proposal, follower, self._expected_saving(sequence))
            end = follower.length + proposal.room(sequence)
            if follower.uncomputed <= NEAR and self._drafter.reserve(follower, end):
                ready.append(sequence)
        return ready

    def next_guesses(
        self, proposal: Proposal, made: dict[Sequence, list[Guess]]
    ) -> list[Guess | None]:
        chunks = [self._chunk(self._followers[sequence], made[sequence]) for sequence in made]
        outputs, seconds = self._drafter.run(chunks)
        proposal.spent += seconds
        return [guess_of(each) if 0 <= each.token < self._vocab_size else None for each in outputs]

    def _follower(self, sequence: Sequence) -> Sequence | None:
        follower = self._followers.get(sequence)
        if sequence in self._unreadable:
            return None
        new = sequence.tokens(follower.length if follower else 0, sequence.length)
        if max(new, default=0) >= self._drafter.vocab_size:
            self._unreadable.add(sequence)
            return None
        if follower:
            follower.extend(new.tolist())
        else:
            follower = self._followers[sequence] = self._drafter.follow(sequence)
        # A step that was planned and never run has left it with nothing new to draw from.
        return follower if follower.uncomputed else None

    def _can_hold(self, tokens: int) -> bool:
        limits = self._drafter.limits
        fits_pool = limits.costs.of(tokens, limits.block_size) <= limits.pages
        return fits_pool and tokens < limits.max_model_len

    def _expected_saving(self, sequence: Sequence) -> float:
        """The average is over the whole reply, since tokens that lookup guesses save nothing."""
        written = max(1, len(sequence.reply))
        left = min(written + _HORIZON, sequence.request.max_length - sequence.length)
        return self._missed[sequence] / written * left

    def _catch_up(self, proposal: Proposal, follower: Sequence, worth: float) -> None:
        """Reads as much as the latency budget allows, if reading it all is worth its time."""
        drafter, start, end = self._drafter, follower.computed, follower.length - 1
        if not self._can_hold(end):
            return
        if drafter.cost.predict(Work().plus_chunk(start, end, 0)) > worth:
            return
        budget = proposal.budget
        seconds = budget.limit - budget.plain_seconds - proposal.invested
        end = start + drafter.budget.tokens_that_fit(Work(), seconds, start, end - start, end)
        if end > start and drafter.reserve(follower, end):
            chunk = DraftChunk(follower, start, follower.tokens(start, end).tolist(), draws=False)
            proposal.invested += drafter.run([chunk])[1]

    def _chunk(self, follower: Sequence, guesses: list[Guess]) -> DraftChunk:
        if not guesses:
            tokens = follower.tokens(follower.computed, follower.length).tolist()
            return DraftChunk(follower, follower.computed, tokens, draws=True)
        # Guesses leave recurrent state as it was, so such a model takes them all again.
        first = 0 if self._drafter.cache.recurs else len(guesses) - 1
        tokens = [guess.token for guess in guesses[first:]]
        return DraftChunk(follower, follower.length + first, tokens, draws=True)
