"""A step as the scheduler sees it, and as the data that an executor is given."""

from headway.cache.manager import CacheManager
from headway.core.sequence import Sequence
from headway.core.step import DRAW, PENDING, SlotAssignment, StepInput

Chunk = tuple[Sequence, int, int]
"""A sequence's positions from a start to an end. Those past its length hold its draft.

One that starts at its length holds the token that the step before is still drawing.

Each position from the sequence's `next_output` on yields one output: it scores the token that
follows it, or else draws one. It is a plain tuple because every step makes one for each stream.
"""

StepPlan = list[Chunk]


def step_input(plan: StepPlan, started: list[Sequence], cache: CacheManager) -> StepInput:
    """`started` are the sequences that have taken a slot since the last step."""
    tokens: list[int] = []
    rows: list[int] = []
    targets: list[int] = []
    top_logprobs: list[int] = []
    masks: list[tuple[int, bytes]] = []
    has_guesses = False
    for sequence, start, end in plan:
        if start + 1 == end == sequence.length > sequence.prompt_length:
            rows.append(len(tokens))
            tokens.append(sequence.reply[-1])
            targets.append(DRAW)
            top_logprobs.append(sequence.top_logprobs)
        elif start == sequence.length:
            rows.append(len(tokens))
            tokens.append(PENDING)
            targets.append(DRAW)
            top_logprobs.append(sequence.top_logprobs)
        else:
            tokens += sequence.tokens(start, end)
            if end > sequence.length:
                has_guesses = True
                tokens += sequence.draft.tokens[: end - sequence.length]
            first_output = max(start, sequence.next_output)
            outputs = max(0, end - first_output)
            scored = sequence.tokens(first_output + 1, end + 1)
            rows += range(len(tokens) - outputs, len(tokens))
            targets += scored
            targets += [DRAW] * (outputs - len(scored))
            top_logprobs += [_top_logprobs(sequence)] * outputs
        if sequence.guide and sequence.guide.mask and end >= sequence.length:
            own = (sequence.guide.mask, *sequence.draft.masks[: end - sequence.length])
            masks += enumerate(own, len(rows) - len(own))

    sequences, starts, ends = zip(*plan, strict=True) if plan else ((), (), ())
    return StepInput(
        page_ops=cache.take_page_ops(),
        assignments=tuple([SlotAssignment(s.slot, s.request, tuple(s.reply)) for s in started]),
        table_changes=tuple([group.take_changes() for group in cache.groups]),
        slots=tuple([sequence.slot for sequence in sequences]),
        starts=starts,
        ends=ends,
        tokens=tuple(tokens),
        snapshots=tuple([group.planned_snapshots() for group in cache.groups]),
        output_rows=tuple(rows),
        targets=tuple(targets),
        top_logprobs=tuple(top_logprobs),
        masks=tuple(masks),
        guesses=tuple([max(0, end - s.length) for s, _, end in plan]) if has_guesses else (),
    )


def _top_logprobs(sequence: Sequence) -> int:
    params = sequence.params
    if params.prompt_logprobs is not None and not sequence.reply:
        return max(params.prompt_logprobs, params.logprobs or 0)
    return sequence.top_logprobs
