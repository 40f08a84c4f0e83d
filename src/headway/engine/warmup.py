"""Seeds the cost model by timing a few made-up steps."""

import time
from collections.abc import Callable

import numpy as np

from headway.core.cancellation import checkpoint
from headway.core.request import Image, Request, pack_tokens
from headway.core.sampling import SamplingParams
from headway.core.step import (
    DRAW,
    NO_LOGPROBS,
    Executor,
    ImageEncoder,
    ImagePiece,
    SlotAssignment,
    StepInput,
)
from headway.models.program import Program
from headway.models.state import pages_for
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import FittedCost, Work
from headway.scheduler.images import TowerCost

# Sequences, and each one's new tokens and whole context. These tell the model's terms apart.
_SHAPES = [(1, 1, 1), (1, 1, 1), (1, 8, 8), (8, 1, 1), (1, 24, 24), (2, 1, 2048), (1, 8, 2048)]
# Where steps are so quick that noise would hide the differences, there is time for larger ones.
_FURTHER_SHAPES = [(1, 1, 1), (24, 1, 1), (1, 48, 48), (4, 1, 2048), (1, 24, 2048)]
_QUICK_SECONDS = 0.15


def made_up_step(
    sequences: int,
    tokens: int,
    context: int,
    block_size: int,
    groups: int,
    params: SamplingParams,
    vocab_size: int = 1,
) -> StepInput:
    """Each sequence computes the last `tokens` of a prompt. `groups` counts the cache groups.

    Tokens differ as far as `vocab_size` allows, so that they choose different experts.
    """
    request = Request("", pack_tokens([0] * context), context + 1, params)
    slots = tuple(range(sequences))
    changes: list[int] = []
    for slot in slots:
        for index in range(pages_for(context, block_size)):
            # Every position maps to the first page, so that no other costs memory yet.
            changes += slot, index, 0
    scored = 0 if params.prompt_logprobs is None else tokens - 1
    rows = [(slot + 1) * tokens - back for slot in slots for back in range(scored + 1, 0, -1)]
    listed = params.prompt_logprobs if params.logprobs is None else params.logprobs
    return StepInput(
        assignments=tuple(SlotAssignment(slot, request) for slot in slots),
        table_changes=(tuple(changes),) * groups,
        slots=slots,
        starts=(context - tokens,) * sequences,
        ends=(context,) * sequences,
        tokens=tuple(row % vocab_size for row in range(tokens * sequences)),
        snapshots=((),) * groups,
        output_rows=tuple(rows),
        targets=((0,) * scored + (DRAW,)) * sequences,
        top_logprobs=(NO_LOGPROBS if listed is None else listed,) * len(rows),
    )


def time_tower(encoder: ImageEncoder, cost: TowerCost, pixels_per_token: int) -> float:
    """The seconds for each operation, on an image so small that this errs on the slow side."""
    image = Image(0, 2, 2, np.zeros(4 * pixels_per_token, np.uint8), b"")
    checkpoint()
    started = time.perf_counter()
    encoder.encode(ImagePiece(image, 0, cost.units(image)))
    return (time.perf_counter() - started) / cost.operations(image, cost.units(image))


def seed_cost_model(
    executor: Executor,
    config: SchedulerConfig,
    program: Program,
    prepare: Callable[[StepInput], None] = lambda step: None,
) -> FittedCost:
    """`prepare` gives the executor anything else that a step needs."""
    groups = len(config.costs.groups)

    def timed(shape: tuple[int, int, int]) -> tuple[Work, float]:
        step = made_up_step(*shape, config.block_size, groups, SamplingParams(), program.vocab_size)
        prepare(step)
        checkpoint()
        started = time.perf_counter()
        executor.run(step)
        return Work.of(step), time.perf_counter() - started

    samples = list(map(timed, _SHAPES))
    if sum(seconds for _, seconds in samples) < _QUICK_SECONDS:
        samples += map(timed, _FURTHER_SHAPES)
    return FittedCost(samples, program.routed_share)
