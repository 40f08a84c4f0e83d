"""Seeds the cost model by timing a few made-up steps."""

import time

from headway.core.sampling import SamplingParams
from headway.core.sequence import Sequence
from headway.core.step import Chunk, Executor, StepPlan
from headway.models.state import pages_for
from headway.scheduler.cost import FittedCost, Work

# Sequences, and each one's new tokens and whole context.
_SHAPES = [
    (1, 1, 1),
    (1, 1, 1),
    (1, 1, 1),
    (1, 8, 8),
    (24, 1, 1),
    (1, 48, 48),
    (4, 1, 2048),
    (1, 24, 2048),
]


def made_up_step(
    sequences: int, tokens: int, context: int, block_size: int, params: SamplingParams
) -> StepPlan:
    # Every position maps to the first page, so that no other costs memory yet.
    pages = [0] * pages_for(context, block_size)
    sequence = Sequence(
        "", [0] * context, context + 1, params, pages=pages, window_pages=pages, slot=0
    )
    return [Chunk(sequence, context - tokens, context)] * sequences


def seed_cost_model(executor: Executor, block_size: int) -> FittedCost:
    samples = []
    for shape in _SHAPES:
        plan = made_up_step(*shape, block_size, SamplingParams())
        started = time.perf_counter()
        executor.run(plan)
        samples.append((Work.of(plan), time.perf_counter() - started))
    return FittedCost(samples)
