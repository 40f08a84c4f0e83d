"""Sizes each step to the inter-token latency budget."""

import math
from bisect import bisect_right
from collections.abc import Collection

from headway.core.sequence import Sequence
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import CostModel, Work
from headway.scheduler.plan import StepPlan

DEFAULT_BUDGET = 0.1
DEFAULT_DECODE_MULTIPLE = 3

# Steps aim below the budget, which must also cover delivery and the prediction's error.
AIM = 0.85

# Prompts advance by this much even when the streams alone use up the budget.
MIN_PREFILL = 4

# With no stream to keep waiting, a step need only be short enough to notice arrivals and cancels.
UNWATCHED_MULTIPLE = 5


def decode_work(sequences: Collection[Sequence]) -> Work:
    context = sum([sequence.length for sequence in sequences])
    return Work(len(sequences), len(sequences), context)


def much_shorter(prompts: list[Sequence]) -> list[Sequence]:
    """Those with under half as much left to do as the first, shortest first."""

    def left(sequence: Sequence) -> float:
        return sequence.uncomputed * sequence.price

    return sorted((each for each in prompts if 2 * left(each) < left(prompts[0])), key=left)


class StepBudget:
    def __init__(self, config: SchedulerConfig, cost: CostModel) -> None:
        self._config = config
        self.cost = cost
        self.elsewhere = 0.0
        """The seconds that other models' streams take between two of this one's steps."""
        self.allowance = math.inf
        """The seconds that the next step may take before those streams are due."""

    def itl_budget(self, streams: Work) -> float:
        if self._config.itl_budget is not None:
            return self._config.itl_budget
        seconds = self.cost.predict(streams) + self.elsewhere
        return max(DEFAULT_BUDGET, DEFAULT_DECODE_MULTIPLE * seconds)

    def step_seconds(self, streams: Work) -> float:
        budget = self.itl_budget(streams)
        own = AIM * budget if streams.tokens else UNWATCHED_MULTIPLE * max(budget, DEFAULT_BUDGET)
        return min(own, self.allowance)

    def sustains(self, streams: Work) -> bool:
        """Whether these streams can all decode within the budget, with prompts still advancing."""
        budget = self._config.itl_budget
        if budget is None or streams.tokens <= 1:
            return True
        seconds = self.cost.predict(streams.plus_chunk(0, MIN_PREFILL, 0))
        return seconds + self.elsewhere <= AIM * budget

    def tokens_that_fit(
        self, work: Work, seconds: float, start: int, most: int, first_output: int
    ) -> int:
        """How many tokens from `start` can join `work` within `seconds`."""

        def cost_with(count: int) -> float:
            end = start + count
            return self.cost.predict(work.plus_chunk(start, end, max(0, end - first_output)))

        first_output = max(start, first_output)
        most = min(most, self._config.max_num_batched_tokens - work.tokens)
        if most <= 0 or cost_with(most) <= seconds:
            return max(0, most)
        return bisect_right(range(1, most), seconds, key=cost_with)

    def prompt_chunks(self, streams: Work, prompts: list[Sequence]) -> StepPlan:
        """Spends what the streams leave on prompts, which are in their order of precedence.

        When the first cannot finish in this step, much shorter ones may use up to half of it.
        """
        seconds, work = self.step_seconds(streams), streams
        room = self._config.max_num_batched_tokens - streams.tokens
        chunks: StepPlan = []

        def fit(sequence: Sequence, seconds: float, most: int) -> int:
            most = min(most, sequence.uncomputed)
            return self.tokens_that_fit(
                work, seconds, sequence.computed, most, sequence.next_output
            )

        def add(sequence: Sequence, count: int) -> bool:
            nonlocal work, room
            if count:
                end = sequence.computed + count
                chunks.append((sequence, sequence.computed, end))
                outputs = min(count, max(0, end - sequence.next_output))
                work = work.plus_chunk(sequence.computed, end, outputs)
                room -= count
            return count == sequence.uncomputed

        first, *rest = prompts
        short = much_shorter(prompts)
        if short and fit(first, seconds, room) < first.uncomputed:
            half_seconds, kept = (seconds + self.cost.predict(streams)) / 2, (room + 1) // 2
            for rank, sequence in enumerate(short):
                least = 0 if rank else min(MIN_PREFILL, sequence.uncomputed, room - kept)
                if not add(sequence, max(least, fit(sequence, half_seconds, room - kept))):
                    break
            rest = []
        least = min(MIN_PREFILL, first.uncomputed, room)
        if add(first, max(least, fit(first, seconds, room))):
            for sequence in rest:
                if not add(sequence, fit(sequence, seconds, room)):
                    break
        return chunks
