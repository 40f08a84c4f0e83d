"""Schedules an encoder, whose requests are prompts made of many inputs and have no reply."""

from bisect import bisect_right

from headway.core.request import Inputs
from headway.core.sequence import Sequence
from headway.core.step import StepInput
from headway.scheduler.budget import MIN_PREFILL, StepBudget, much_shorter
from headway.scheduler.cost import Work
from headway.scheduler.plan import Chunk, StepPlan
from headway.scheduler.scheduler import Scheduler

# An input this short is never cut, so a query never waits for a long input that is under way.
ALWAYS_WHOLE = 64


def _inputs(sequence: Sequence) -> Inputs:
    assert sequence.request.inputs
    return sequence.request.inputs


def plus_inputs(work: Work, inputs: Inputs, start: int, end: int) -> Work:
    """Each token attends to the whole of its own input."""
    pairs = 0
    for index in range(inputs.index(start), inputs.index(end - 1) + 1):
        first, last = inputs.start(index), inputs.ends[index]
        pairs += (min(end, last) - max(start, first)) * (last - first)
    return Work(tokens=work.tokens + end - start, pairs=work.pairs + pairs)


class EncoderBudget(StepBudget):
    """Takes whole inputs while they fit. One that no step could hold goes through in pieces."""

    _shorter_went_first = False

    def sustains(self, streams: Work) -> bool:
        return True

    def prompt_chunks(self, streams: Work, prompts: list[Sequence]) -> StepPlan:
        """Much shorter requests go before the first in every other step."""
        shorter = [] if self._shorter_went_first else much_shorter(prompts)
        self._shorter_went_first = bool(shorter)
        under_way = [each for each in prompts if not _inputs(each).is_between(each.computed)]
        seconds, work = self.step_seconds(streams), Work()
        chunks: StepPlan = []
        for sequence in dict.fromkeys([*shorter, *under_way, *prompts]):
            chunk = None if sequence in under_way else self._whole(sequence, work, seconds)
            if not chunk and (sequence in under_way or not (under_way or chunks)):
                return [*chunks, self._piece(sequence, work, seconds)]
            if chunk:
                chunks.append(chunk)
                work = plus_inputs(work, _inputs(sequence), *chunk[1:])
        return chunks

    def _fits(self, work: Work, seconds: float) -> bool:
        is_small = work.tokens <= self._config.max_num_batched_tokens
        return is_small and self.cost.predict(work) <= seconds

    def _whole(self, sequence: Sequence, work: Work, seconds: float) -> Chunk | None:
        inputs, start = _inputs(sequence), sequence.computed
        end = start
        for index in range(inputs.index(start), len(inputs.ends)):
            is_forced = not work.tokens and inputs.ends[index] - end <= ALWAYS_WHOLE
            work = plus_inputs(work, inputs, end, inputs.ends[index])
            if not (is_forced or self._fits(work, seconds)):
                break
            end = inputs.ends[index]
        return (sequence, start, end) if end > start else None

    def _piece(self, sequence: Sequence, work: Work, seconds: float) -> Chunk:
        inputs, start = _inputs(sequence), sequence.computed
        ends = range(start + 1, inputs.ends[inputs.index(start)] + 1)

        def is_too_long(end: int) -> bool:
            return not self._fits(plus_inputs(work, inputs, start, end), seconds)

        fitting = bisect_right(ends, False, key=is_too_long)
        return sequence, start, start + min(max(fitting, MIN_PREFILL), len(ends))


class EncoderScheduler(Scheduler):
    budget_kind = EncoderBudget

    def work_of(self, plan: StepPlan, step: StepInput) -> Work:
        work = Work()
        for sequence, start, end in plan:
            work = plus_inputs(work, _inputs(sequence), start, end)
        return work
