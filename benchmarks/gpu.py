"""Checks the GPU back end against the reference, then times it beside transformers. No network."""

import argparse
import asyncio
import itertools
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from benchmarks import servers
from benchmarks.compare import run_server
from benchmarks.hardware import ROOT
from benchmarks.in_process import Transformers, score_library
from benchmarks.random_checkpoint import SHAPES
from benchmarks.random_tensors import write_q4_k_m, write_safetensors
from benchmarks.report import figure, publish, table
from headway import LLM, SamplingParams
from headway.backends.cuda.device import find_device
from headway.engine.events import Observer, Step
from headway.loader.model import Model
from headway.models import ops
from tests.support.checkpoints import byte_tokenizer, write_tokenizer

PROMPT, STEPS, LONG_PROMPT = 256, 48, 4096
MODELS = [
    "llama-3.1-8b",
    "llama-3.1-8b:Q4_K_M",
    "qwen3.6-35b-a3b",
    "gemma-4-26b-a4b",
    "gpt-oss-20b",
]


class Decode(NamedTuple):
    seconds: float
    bytes_read: float


class Figures(NamedTuple):
    weight_bytes: int
    decodes: dict[int, Decode]
    prompt_rate: float


class Recorder(Observer):
    def __init__(self) -> None:
        self.steps: list[Step] = []

    def on_step(self, step: Step) -> None:
        self.steps.append(step)


def describe_device() -> tuple[str, float]:
    device, times = find_device(), []
    values = torch.ones(2**30, device=device.place)
    for _ in range(15):
        started = time.perf_counter()
        values.sum()
        device.wait()
        times.append(time.perf_counter() - started)
    return device.name, values.nbytes / statistics.median(times)


def least_bytes(model: Model, batch: int, context: int) -> float:
    """What a decode step must move. Each row is taken to choose its experts evenly at random."""
    weights = model.engine.executor._weights
    total = weights.head.size
    for op, matrices in zip(weights.program.ops, weights.matrices, strict=True):
        size = sum(each.size for each in matrices)
        if isinstance(op, ops.Experts):
            total += size * (1 - (1 - op.choices.width / len(op.downs)) ** batch)
        elif not isinstance(op, ops.Embed | ops.Sample):
            total += size
    # Recurrent state is written as well as read.
    return total + batch * (model.footprint.allocated(context, 1) + model.footprint.recurrent)


def random_prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(300, 20_000), k=length) for _ in range(count)]


def time_decode(llm: LLM, batch: int) -> Decode:
    """The median time between steps of the whole engine, while every stream is decoding."""
    recorder, engine = Recorder(), llm._model.engine
    prompt_steps = batch * PROMPT // (engine.scheduler.config.max_num_batched_tokens - batch)
    params = SamplingParams(top_k=40, top_p=0.95, max_tokens=STEPS + prompt_steps, ignore_eos=True)
    engine.observers.append(recorder)
    llm.generate(random_prompts(batch, PROMPT), params)
    engine.observers.remove(recorder)
    steps = [s for s in recorder.steps if sum(b - a for _, a, b in s.plan) == len(s.plan) == batch]
    gaps = [later.ended_at - step.ended_at for step, later in itertools.pairwise(steps)]
    context = round(statistics.mean(end for step in steps for _, _, end in step.plan))
    return Decode(statistics.median(gaps), least_bytes(llm._model, batch, context))


def time_prompt(llm: LLM) -> float:
    times = []
    for prompt in random_prompts(3, LONG_PROMPT):
        started = time.perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=1))
        times.append(time.perf_counter() - started)
    return LONG_PROMPT / statistics.median(times)


def load(path: Path, batches: list[int], **options: object) -> LLM:
    limits = {"max_num_seqs": max(batches), "max_model_len": 2 * LONG_PROMPT}
    return LLM(path, device="cuda", speculation=False, **limits | options)


def time_headway(llm: LLM, batches: list[int]) -> Figures:
    time_decode(llm, 1)
    decodes = {batch: time_decode(llm, batch) for batch in batches}
    return Figures(llm._model.weight_bytes, decodes, time_prompt(llm))


def load_and_time(path: Path, batches: list[int], kv_cache_dtype: str) -> Figures:
    return time_headway(load(path, batches, kv_cache_dtype=kv_cache_dtype), batches)


def transformers_rate(folder: Path, workload: str) -> float:
    torch.set_default_device(find_device().place)
    return asyncio.run(score_library(Transformers(str(folder)), [workload], 0))[workload]


def write_model(name: str, folder: Path, **changes: object) -> Path:
    shape, _, gguf_type = name.partition(":")
    fields = SHAPES[shape] | {"bos_token_id": 0, "eos_token_id": 1} | changes
    config = transformers.AutoConfig.for_model(**fields)
    if gguf_type:
        write_q4_k_m(config, folder / "model.gguf")
        return folder / "model.gguf"
    write_safetensors(config, folder)
    write_tokenizer(folder, byte_tokenizer())
    return folder


def alone(work: Callable, *arguments: object):
    """In a process of its own, so that each contender has the whole GPU's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def row_of(name: str, figures: Figures, bandwidth: float) -> list[str]:
    cells = [
        f"{figure(1000 * seconds)} ms, {bytes_read / bandwidth / seconds:.0%}"
        for seconds, bytes_read in figures.decodes.values()
    ]
    return [name, f"{figures.weight_bytes / 1e9:.1f} GB", *cells, f"{figures.prompt_rate:,.0f}"]


def compare_over_http(name: str, folder: Path, workload: str) -> str:
    rate = run_server(partial(servers.headway, folder, "--device", "cuda"), [workload])[workload]
    theirs = alone(transformers_rate, folder, workload)
    return (
        f"On `{workload}`, {name} gives {rate:,.0f} tokens/s over HTTP, which is "
        f"{rate / theirs:.1f} times as many as transformers."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="shapes, or paths to checkpoints")
    add("--batches", nargs="+", type=int, default=[1, 8, 32, 128])
    add("--kv-cache-dtype", default="auto")
    add("--workload", help="also sends this to the first model, and to transformers")
    add("--no-check", action="store_true")
    add("--page", type=Path)
    args = parser.parse_args()
    if find_device() is None:
        raise SystemExit("torch sees no GPU")
    if not args.no_check:
        checks = ["tests/cuda", "-q", "--ignore", "tests/cuda/test_compile.py"]
        subprocess.run([sys.executable, "-m", "pytest", *checks], cwd=ROOT, check=True)
    card, bandwidth = alone(describe_device)
    rows, comparison = [], []
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(name) if Path(name).exists() else write_model(name, Path(scratch))
            figures = alone(load_and_time, path, args.batches, args.kv_cache_dtype)
            rows.append(row_of(Path(name).name, figures, bandwidth))
            print(*rows[-1], sep=" | ", file=sys.stderr)
            if args.workload and not comparison:
                comparison.append(compare_over_http(Path(name).name, path, args.workload))
    header = ["model", "weights", *(f"batch of {n}" for n in args.batches), "prompt, tokens/s"]
    parts = [f"{card}, measured at {bandwidth / 1e9:,.0f} GB/s.", table(header, rows), *comparison]
    publish(args.page, "gpu", "\n\n".join(parts))


if __name__ == "__main__":
    main()
