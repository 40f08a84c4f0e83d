"""Measures a machine's limits, and a model's speed on it as a share of what they allow."""

import math
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from headway.backends.cpu import host
from headway.check.shortened import CONTEXT
from headway.check.steps import Chunk, first_step, step_input
from headway.config.options import Options
from headway.core.sampling import SamplingParams
from headway.core.step import NO_LOGPROBS, AsyncExecutor, Executor, StepInput
from headway.loader.check import Started, start_alone
from headway.models.program import Program
from headway.scheduler.cost import Work
from headway.sizing.describe import Holding, spec_of
from headway.sizing.hardware import PRESETS
from headway.sizing.model_spec import ModelSpec
from headway.weights.checkpoint import Checkpoint

PROMPT_TOKENS = 128

_GPU_BATCHES, _GPU_PROMPTS = (1, 8, 32), 4
_SECONDS_A_STEP, _MOST_ROUNDS, _STEPS_A_ROUND = 0.4, 12, 4
# By the names that the driver gives them.
_CARDS = {
    "NVIDIA A10": "a10",
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA GeForce RTX 3090": "rtx-3090",
    "NVIDIA GeForce RTX 4090": "rtx-4090",
    "NVIDIA GeForce RTX 5090": "rtx-5090",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200": "h200",
    "NVIDIA L4": "l4",
    "NVIDIA L40S": "l40s",
    "Tesla T4": "t4",
}


class Limits(NamedTuple):
    """The shares are of one thread's figure times the threads, or of a card's published figure."""

    threads: int | None
    bytes_per_second: float
    bandwidth_share: float | None
    operations_per_second: float
    """In int8 for quantised weights on a CPU, and otherwise in 16 bits."""
    arithmetic_share: float | None


class Speed(NamedTuple):
    threads: int | None
    work: str
    sequences: int
    tokens_per_second: float
    share: float
    """Of the speed at which the step would take only as long as its reading or its arithmetic."""
    limit: str


def thread_counts(most: int) -> list[int]:
    return [2**power for power in range((most - 1).bit_length())] + [most]


def measure_cpu(
    options: Options, program: Program, checkpoint: Checkpoint
) -> Iterator[tuple[Limits, list[Speed]]]:
    """A model's threads are fixed when it loads, so it is loaded again for each count."""
    one: Limits | None = None
    for threads in thread_counts(options.threads or host.default_threads()):
        bandwidth, int8, floats = host.measure_limits(threads)
        started = _start(replace(options, threads=threads), program, checkpoint, 1, 1)
        peak = int8 if started.is_quantised else floats
        one = one or Limits(1, bandwidth, 1, peak, 1)
        limits = Limits(
            threads,
            bandwidth,
            bandwidth / (threads * one.bytes_per_second),
            peak,
            peak / (threads * one.operations_per_second),
        )
        yield limits, _speeds(started, limits, options, program, checkpoint, (1,))
        del started  # Two copies of the weights may not fit.


def measure_gpu(
    options: Options, program: Program, checkpoint: Checkpoint, card: str
) -> Iterator[tuple[Limits, list[Speed]]]:
    from headway.check import gpu

    bandwidth, peak = gpu.measure_limits()
    gpu.release_memory()
    limits = Limits(None, bandwidth, None, peak, None)
    if card in _CARDS:
        published = PRESETS[_CARDS[card]]
        limits = limits._replace(
            bandwidth_share=published.bandwidth and bandwidth / published.bandwidth,
            arithmetic_share=published.operations and peak / published.operations,
        )
    batches = tuple(sorted({min(size, options.max_num_seqs) for size in _GPU_BATCHES}))
    started = _start(options, program, checkpoint, batches[-1], min(_GPU_PROMPTS, batches[-1]))
    yield limits, _speeds(started, limits, options, program, checkpoint, batches)


def _start(
    options: Options, program: Program, checkpoint: Checkpoint, slots: int, prompts: int
) -> Started:
    """`prompts` is how many of them one step reads."""
    sized = replace(
        options,
        max_model_len=CONTEXT,
        max_num_seqs=slots,
        max_num_batched_tokens=prompts * PROMPT_TOKENS,
    )
    return start_alone(sized, program, checkpoint)


def _speeds(
    started: Started,
    limits: Limits,
    options: Options,
    program: Program,
    checkpoint: Checkpoint,
    batches: tuple[int, ...],
) -> list[Speed]:
    backend, executor, config = started
    spec = _spec_as_held(options, checkpoint, backend.weight_bytes)
    rng = random.Random(0)
    # Tokens differ, so that they choose different experts.
    texts = [rng.choices(range(program.vocab_size), k=CONTEXT) for _ in range(config.slots)]

    def step_of(slots: range, start: int, end: int) -> StepInput:
        chunks = [Chunk(slot, start, end) for slot in slots]
        return step_input(chunks, texts, len(config.costs.groups), NO_LOGPROBS)

    def speed(name: str, step: StepInput) -> Speed:
        work, seconds = Work.of(step), _least_seconds(executor, step)
        floor, limit = max(
            (spec.bytes_read(work) / limits.bytes_per_second, "bandwidth"),
            ((spec.operations(work) or 0) / limits.operations_per_second, "arithmetic"),
        )
        rate = work.tokens / seconds
        return Speed(limits.threads, name, len(step.slots), rate, floor / seconds, limit)

    executor.run(first_step([text[:PROMPT_TOKENS] for text in texts], SamplingParams(), config))
    at_once = config.max_num_batched_tokens // PROMPT_TOKENS
    first, *others = (
        step_of(range(slot, min(slot + at_once, config.slots)), 0, PROMPT_TOKENS)
        for slot in range(0, config.slots, at_once)
    )
    for step in others:
        executor.run(step)
    prompt = speed("prompt", first)
    decodes = [step_of(range(size), PROMPT_TOKENS, PROMPT_TOKENS + 1) for size in batches]
    return [prompt, *(speed("decode", step) for step in decodes)]


def _spec_as_held(options: Options, checkpoint: Checkpoint, weight_bytes: int) -> ModelSpec:
    holding = Holding(quantization=options.quantization, kv_dtype=options.kv_cache_dtype)
    spec = spec_of("", checkpoint.config, holding)
    scale = weight_bytes / spec.weight_bytes
    return replace(
        spec,
        weight_bytes=weight_bytes,
        expert_bytes=spec.expert_bytes * scale,
        unread_bytes=spec.unread_bytes * scale,
    )


def _least_seconds(executor: Executor, step: StepInput) -> float:
    """The first round may compile kernels or touch new pages, so there are at least two."""
    least, spent = math.inf, 0.0
    for rounds in range(_MOST_ROUNDS):
        if rounds >= 2 and spent > _SECONDS_A_STEP:
            break
        started = time.perf_counter()
        count = _run_a_round(executor, step)
        seconds = time.perf_counter() - started
        least, spent = min(least, seconds / count), spent + seconds
    return least


def _run_a_round(executor: Executor, step: StepInput) -> int:
    """With overlap where the engine would have it. Returns the number of steps."""
    if not isinstance(executor, AsyncExecutor):
        executor.run(step)
        return 1
    wait = executor.launch(step)
    for _ in range(_STEPS_A_ROUND - 1):
        wait_for_next = executor.launch(step)
        wait()
        wait = wait_for_next
    wait()
    return _STEPS_A_ROUND
