"""Where a workload's wall time goes, served over HTTP: by op, and by the size of the step."""

import argparse
import asyncio
import multiprocessing
import secrets
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import servers
from benchmarks.hardware import Limits, bytes_read, measure_limits, weights_multiplied
from benchmarks.report import publish, table
from benchmarks.workloads import NAMES, score
from headway.config.options import Options
from headway.engine.events import Observer, Step
from headway.loader.load import load_model
from headway.loader.model import Model
from headway.loader.together import Models
from headway.scheduler.cost import Work
from headway.server import listener
from headway.server.keys import Keys
from headway.web.site import create_local_site


class TimedStep(NamedTuple):
    work: Work
    products: float
    attention: float
    other_ops: float


class StepTimer(Observer):
    def __init__(self, model: Model) -> None:
        self._take_profile = model.engine.executor.take_profile
        self._take_profile()
        self.steps: list[TimedStep] = []

    def on_step(self, step: Step) -> None:
        stages = self._take_profile()
        products = sum(seconds for name, seconds in stages.items() if name.startswith("linear"))
        attention = stages.get("attention", 0) + stages.get("store kv", 0)
        other_ops = sum(stages.values()) - products - attention
        self.steps.append(TimedStep(step.work, products, attention, other_ops))


def send(url: str, workload: str) -> float:
    """Returns the seconds that it took."""

    async def run() -> float:
        async with servers.over_http(url) as generate:
            started = time.perf_counter()
            await score(generate, workload, secrets.randbits(32))
            return time.perf_counter() - started

    return asyncio.run(run())


def shares(
    model: Model, width: str, limits: Limits, steps: list[TimedStep], wall: float
) -> dict[str, float]:
    """A step's products can be no quicker than reading its weights, or than its arithmetic."""
    body, head = weights_multiplied(model.program)
    reading = bytes_read(model.program, width)[0] / limits.bytes_per_second
    seconds: dict[str, float] = defaultdict(float)
    for work, products, attention, other_ops in steps:
        arithmetic = 2 * (work.tokens * body + work.outputs * head) / limits.peak(width)
        seconds["products: their arithmetic at the peak rate"] += arithmetic
        seconds["products: reading weights, in steps too small to hide it"] += max(
            0, reading - arithmetic
        )
        seconds["products: beyond those limits"] += products - max(reading, arithmetic)
        seconds["attention"] += attention
        seconds["norms, preparing inputs, sampling"] += other_ops
    seconds["outside the native step"] = wall - sum(seconds.values())
    return {name: spent / wall for name, spent in seconds.items()}


def profile(name: str, width: str, workloads: list[str]) -> dict[str, dict[str, float]]:
    model = load_model(
        name, Options(quantization="int8" if width == "int8" else "none", speculation=False)
    )
    timer, columns = StepTimer(model), {}
    model.engine.observers.append(timer)
    server = listener.Server(create_local_site(Models.alone(name, model), Keys()))
    with (
        listener.bind("127.0.0.1", 0) as socket,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        socket.listen()
        url = f"http://127.0.0.1:{socket.getsockname()[1]}"
        serving = threading.Thread(target=server.run, args=([socket],), daemon=True)
        serving.start()
        client.submit(send, url, "warmup").result()
        for workload in workloads:
            timer.steps, before = [], measure_limits()
            wall = client.submit(send, url, workload).result()
            limits = Limits.best_of([before, measure_limits()])
            columns[f"`{workload}`, {width}"] = shares(model, width, limits, timer.steps, wall)
        server.should_exit = True
        serving.join()
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=servers.MODEL)
    add("--widths", nargs="+", choices=["int8", "bf16"], default=["int8", "bf16"])
    add("--only", nargs="+", choices=NAMES, default=["chat", "decode32", "prefill", "long"])
    add("--page", type=Path)
    args = parser.parse_args()
    columns: dict[str, dict[str, float]] = {}
    for width in args.widths:
        columns |= profile(args.model, width, args.only)
    names = next(iter(columns.values()))
    rows = [[name, *(f"{column[name]:.0%}" for column in columns.values())] for name in names]
    publish(args.page, "workloads", table(["share of wall time", *columns], rows))


if __name__ == "__main__":
    main()
