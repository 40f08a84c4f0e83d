"""Adds a step's outputs to their sequences."""

from bisect import bisect_left

from headway.core.sequence import Finish, Sequence
from headway.core.step import NO_TOKEN, Output, StepResult
from headway.engine.events import ScheduledStep, Update
from headway.scheduler.plan import StepPlan


def without_ended(step: ScheduledStep, result: StepResult) -> tuple[StepPlan, StepResult]:
    """Throws away the chunks and outputs of sequences that have ended since it was planned."""
    if not any(sequence.finish for sequence, _, _ in step.plan):
        return step.plan, result
    plan: StepPlan = []
    kept: StepResult = []
    rows = first = 0
    for sequence, start, end in step.plan:
        rows += end - start
        last = bisect_left(step.input.output_rows, rows)
        if not sequence.finish:
            plan.append((sequence, start, end))
            kept += result[first:last]
        first = last
    return plan, kept


def take_draw(sequence: Sequence, scored: list[Output], drawn: Output, now: float) -> Update:
    request = sequence.request
    token = drawn.token
    if token == NO_TOKEN:
        return Update(sequence, [], None, Finish.ERROR)
    if sequence.length >= request.max_length:
        return Update(sequence, scored, None, Finish.LENGTH)  # It only wanted its prompt scored.
    sequence.append(token)
    sequence.last_token_at = now
    if sequence.first_token_at is None:
        sequence.first_token_at = now
    finish = None
    if token in request.stop_ids:
        finish = Finish.STOP
    elif sequence.length >= request.max_length:
        finish = Finish.LENGTH
    # This runs for every token, and takes half the time of the named tuple's own constructor.
    return tuple.__new__(Update, (sequence, scored, drawn, finish))


def take_outputs(
    sequence: Sequence, end: int, outputs: list[Output], now: float, updates: list[Update]
) -> int:
    """Adds the updates for a chunk that stops at `end`. Returns how far its positions are right."""
    length = sequence.length
    draft = sequence.draft.tokens
    scored = outputs[: length - 1 - sequence.next_output]
    draws = outputs[len(scored) :]
    if any(output.token == NO_TOKEN for output in scored):
        updates.append(Update(sequence, [], None, Finish.ERROR))
        return end
    if not draws:
        sequence.next_output = end
        updates.append(Update(sequence, scored, None, None))
        return end
    updates.append(take_draw(sequence, scored, draws[0], now))
    for guess, drawn in zip(draft, draws[1:], strict=False):
        # Each later draw was made on the assumption that the guess before it was right.
        if updates[-1].finish or guess != sequence.reply[-1]:
            break
        length += 1
        updates.append(take_draw(sequence, [], drawn, now))
    return length
