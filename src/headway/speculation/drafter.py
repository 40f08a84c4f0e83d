"""A small model that guesses, with the sequences that it follows and a cache of its own."""

import time
from dataclasses import replace
from typing import NamedTuple

from headway.cache.manager import CacheManager
from headway.cache.pool import PagePool
from headway.core.request import pack_tokens
from headway.core.sampling import shifted_key
from headway.core.sequence import Sequence
from headway.core.step import DRAW, Executor, Output, SlotAssignment, StepInput
from headway.scheduler.budget import StepBudget
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import CostModel, Work


class DraftChunk(NamedTuple):
    """Positions of a follower from `start`. Those past its length are guesses."""

    follower: Sequence
    start: int
    tokens: list[int]
    draws: bool

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Drafter:
    def __init__(
        self, executor: Executor, cost: CostModel, limits: SchedulerConfig, vocab_size: int
    ) -> None:
        self.cost, self.limits, self.vocab_size = cost, limits, vocab_size
        self.budget = StepBudget(limits, cost)
        pool = PagePool(limits.pages)
        self.cache = CacheManager(pool, limits.costs, limits.block_size, limits.prefix_caching)
        self._executor = executor
        self._unassigned: dict[Sequence, None] = {}

    def follow(self, sequence: Sequence, offset: int = 0) -> Sequence:
        """A copy of a sequence from `offset` on, which draws with the same random numbers."""
        request, size = sequence.request, self.vocab_size
        biases = {token: bias for token, bias in request.params.logit_bias.items() if token < size}
        boundary = max(offset + 1, sequence.prompt_length)
        copied = replace(
            request,
            prompt=pack_tokens(sequence.tokens(offset, boundary).tolist()),
            params=replace(request.params, logit_bias=biases, logprobs=0, prompt_logprobs=None),
            stop_ids=frozenset(token for token in request.stop_ids if token < size),
            random_key=shifted_key(request.random_key, offset),
            images=(),
        )
        follower = Sequence(copied, sequence.tokens(boundary, sequence.length).tolist())
        follower.slot = sequence.slot
        self._unassigned[follower] = None
        self.cache.skip_cached(follower)
        return follower

    def drop(self, follower: Sequence) -> None:
        self._unassigned.pop(follower, None)
        self.cache.release(follower)

    def reserve(self, follower: Sequence, end: int) -> bool:
        """Gives it pages up to `end`, if there are that many."""
        fits = self.cache.shortfall(follower, end) <= self.cache.pool.available
        if fits := fits and end <= self.limits.max_model_len:
            self.cache.grow(follower, end)
        return fits

    def run(self, chunks: list[DraftChunk]) -> tuple[list[Output], float]:
        """Returns a draw for each chunk that asks for one, and the seconds taken."""
        step = self._step_input(chunks)
        started = time.perf_counter()
        outputs = self._executor.run(step)
        seconds = time.perf_counter() - started
        self.cost.observe(Work.of(step), seconds)
        for chunk in chunks:
            self.cache.commit(chunk.follower, min(chunk.end, chunk.follower.length))
        return outputs, seconds

    def _step_input(self, chunks: list[DraftChunk]) -> StepInput:
        tokens: list[int] = []
        rows = []
        for chunk in chunks:
            tokens += chunk.tokens
            rows += [len(tokens) - 1] * chunk.draws
        assignments = [SlotAssignment(s.slot, s.request, tuple(s.reply)) for s in self._unassigned]
        self._unassigned.clear()
        return StepInput(
            page_ops=self.cache.take_page_ops(),
            assignments=tuple(assignments),
            table_changes=tuple(group.take_changes() for group in self.cache.groups),
            slots=tuple(chunk.follower.slot for chunk in chunks),
            starts=tuple(chunk.start for chunk in chunks),
            ends=tuple(chunk.end for chunk in chunks),
            tokens=tuple(tokens),
            snapshots=((),) * len(self.cache.groups),
            output_rows=tuple(rows),
            targets=(DRAW,) * len(rows),
            top_logprobs=(0,) * len(rows),
            guesses=tuple(max(0, c.end - max(c.start, c.follower.length)) for c in chunks),
        )
