"""The steps on which kernels are compared: prompts, decoding and guesses, over three texts."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from headway.check.expected import Text
from headway.core.request import Request, pack_tokens
from headway.core.sampling import MAX_LOGPROBS, SamplingParams
from headway.core.step import DRAW, SlotAssignment, StepInput
from headway.models.footprint import Kind
from headway.models.state import pages_for
from headway.scheduler.config import SchedulerConfig

MOST_TOKENS = 128
PARAMS = SamplingParams(temperature=0, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS)

_PROMPT_LENGTHS, _TEXT_LENGTHS = (141, 21, 5), (156, 25, 9)


class Chunk(NamedTuple):
    slot: int
    start: int
    end: int
    outputs: int = 1
    """Its last rows. The very last draws, as does each before a guess, and the others score."""
    guesses: int = 0
    wrong: int = 0
    """Its last guesses, which differ from the text."""


class Case(NamedTuple):
    name: str
    steps: list[list[Chunk]]


def cases(with_guesses: bool) -> list[Case]:
    def decode(offset: int) -> list[Chunk]:
        starts = [length + offset for length in _PROMPT_LENGTHS]
        return [Chunk(slot, start, start + 1) for slot, start in enumerate(starts)]

    prompts = [[Chunk(0, 0, 99, 35)], [Chunk(0, 99, 141), Chunk(1, 0, 21, 21), Chunk(2, 0, 5, 5)]]
    guesses = [
        [Chunk(0, 148, 153, 5, guesses=4, wrong=2)],
        [Chunk(0, 151, 155, 4, guesses=3), Chunk(1, 24, 25)],
        [Chunk(0, 155, 156)],
    ]
    return [
        Case("prompts", prompts),
        Case("decoding in a batch", [decode(offset) for offset in range(3)]),
        Case("decoding alone", [[Chunk(0, start, start + 1)] for start in range(144, 148)]),
        *([Case("guesses", guesses)] if with_guesses else []),
    ]


def compared_positions(chunk: Chunk) -> range:
    return range(chunk.end - chunk.outputs, chunk.end - chunk.wrong)


def texts_for(chosen: list[Case], vocab_size: int) -> list[Text]:
    rng = random.Random(0)
    texts = [Text(rng.choices(range(vocab_size), k=length), []) for length in _TEXT_LENGTHS]
    for chunk in (chunk for case in chosen for step in case.steps for chunk in step):
        texts[chunk.slot].outputs.extend(compared_positions(chunk))
    return texts


def first_step(
    prompts: list[list[int]], params: SamplingParams, limits: SchedulerConfig
) -> StepInput:
    """Gives each slot a prompt, and pages of its own for the longest context. It has no rows."""
    slots, tables = len(prompts), []
    for group in limits.costs.groups:
        is_recurrent = group.kind is Kind.RECURRENT
        pages = 1 if is_recurrent else pages_for(limits.max_model_len, limits.block_size)
        # The slots take turns, so that no slot's pages lie side by side.
        changes = [(page % slots, page // slots, page) for page in range(slots * pages)]
        tables.append(tuple(number for change in changes for number in change))
    requests = [Request("", pack_tokens(each), limits.max_model_len, params) for each in prompts]
    return StepInput(
        assignments=tuple(SlotAssignment(*each) for each in enumerate(requests)),
        table_changes=tuple(tables),
        snapshots=((),) * len(tables),
    )


def prompts_of(texts: list[Text]) -> list[list[int]]:
    return [text.tokens[:length] for text, length in zip(texts, _PROMPT_LENGTHS, strict=True)]


def step_input(chunks: list[Chunk], texts: list[list[int]], groups: int, listed: int) -> StepInput:
    """Each output lists this many alternatives."""
    tokens: list[int] = []
    rows: list[int] = []
    targets: list[int] = []
    for chunk in chunks:
        tokens += _tokens(chunk, texts[chunk.slot])
        rows += range(len(tokens) - chunk.outputs, len(tokens))
        draws, following = 1 + chunk.guesses, chunk.end - chunk.outputs + 1
        targets += [*texts[chunk.slot][following : chunk.end + 1 - draws], *[DRAW] * draws]
    guesses = tuple(chunk.guesses for chunk in chunks)
    return StepInput(
        table_changes=((),) * groups,
        slots=tuple(chunk.slot for chunk in chunks),
        starts=tuple(chunk.start for chunk in chunks),
        ends=tuple(chunk.end for chunk in chunks),
        tokens=tuple(tokens),
        snapshots=((),) * groups,
        output_rows=tuple(rows),
        targets=tuple(targets),
        top_logprobs=(listed,) * len(rows),
        guesses=guesses if any(guesses) else (),
    )


def _tokens(chunk: Chunk, text: list[int]) -> Iterator[int]:
    right_end = chunk.end - chunk.wrong
    yield from text[chunk.start : right_end]
    yield from (abs(token - 1) for token in text[right_end : chunk.end])
