"""How speed grows with threads, and how much of it is left when cores are shared."""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import servers
from benchmarks.footprint import rate
from benchmarks.hardware import Limits, bytes_read, weights_multiplied
from benchmarks.report import figure, publish, table
from benchmarks.steps import ready_step
from headway.backends.cpu import host
from headway.backends.cpu.topology import read_cores
from headway.config.options import Options
from headway.loader.load import load_model
from headway.loader.model import Model
from headway.models import ops
from headway.models.program import Program


class Shape(NamedTuple):
    sequences: int
    tokens: int
    context: int


SHAPES = {
    "one user": Shape(1, 1, 128),
    "32 users": Shape(32, 1, 128),
    "a prompt": Shape(1, 512, 512),
}


class Speed(NamedTuple):
    """In tokens a second."""

    measured: float
    limit: float


def measure(model: Model, shape: Shape, seconds: float) -> float:
    """Tokens a second in the median step."""
    step = ready_step(model.engine, *shape)
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        started = time.perf_counter()
        model.engine.executor.run(step)
        times.append(time.perf_counter() - started)
    return shape.sequences * shape.tokens / statistics.median(times)


def limit(program: Program, width: str, limits: Limits, shape: Shape) -> float:
    """Tokens a second in a dense model, if reading and arithmetic overlapped perfectly."""
    sequences, tokens, context = shape
    body, head = weights_multiplied(program)
    weight_bytes, token_bytes = bytes_read(program, width)
    query_width = sum(op.queries.width for op in program.ops if isinstance(op, ops.Attention))
    reading = (weight_bytes + sequences * context * token_bytes) / limits.bytes_per_second
    products = 2 * sequences * (tokens * body + head) / limits.peak(width)
    pairs = sequences * tokens * (context - tokens / 2)
    attention = 4 * pairs * query_width / limits.bf16_per_second
    return sequences * tokens / max(reading, products + attention)


def scaling(args: argparse.Namespace) -> str:
    quantization = "int8" if args.width == "int8" else "none"
    rows, speeds = [], {}
    for threads in args.threads:
        options = Options(
            device="cpu", threads=threads, quantization=quantization, speculation=False
        )
        limits = Limits(*host.measure_limits(threads))
        model = load_model(args.model, options)
        speeds[threads] = [
            Speed(
                measure(model, shape, args.seconds), limit(model.program, args.width, limits, shape)
            )
            for shape in SHAPES.values()
        ]
        del model
        gc.collect()
        hardware = (limits.bytes_per_second, limits.peak(args.width))
        cells = [f"{figure(got)} ({got / most:.0%})" for got, most in speeds[threads]]
        rows.append([threads, *(figure(each / 1e9) for each in hardware), *cells])
        print(*rows[-1], file=sys.stderr)
    rows.sort()
    few, many = 2, max(speeds)
    if few in speeds and many > few:
        for field, name in enumerate(("scaling", "the limit's scaling")):
            pairs = zip(speeds[few], speeds[many], strict=True)
            cells = [f"{high[field] / low[field] * few / many:.0%}" for low, high in pairs]
            rows.append([f"{name} from {few} to {many}", "", "", *cells])
    header = ["threads", "GB/s", "Gop/s", *SHAPES]
    return f"{host.describe()}, in {args.width}.\n\n{table(header, rows)}"


@contextmanager
def spinning_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def beside_spinner(server: servers.Server, workload: str) -> float:
    with spinning_process():
        return rate(server, workload)


def sharing(args: argparse.Namespace) -> str:
    """Over HTTP, with the server, its clients and its neighbour all on two cores."""
    os.sched_setaffinity(0, [core.cpus[0] for core in read_cores(Path("/"))[:2]])
    flags = ("--device", "cpu", "--quantization", "int8" if args.width == "int8" else "none")
    with (
        servers.headway(args.model, *flags, "--threads", 2) as two,
        servers.headway(args.model, *flags, "--threads", 16) as sixteen,
    ):
        cases: dict[str, Callable[[str], float]] = {
            "beside one spinning process": partial(beside_spinner, two),
            "with 16 threads": partial(rate, sixteen),
        }
        rows = [[name] for name in cases]
        for workload in args.workloads:
            rounds = []
            for _ in range(args.rounds):
                alone = rate(two, workload)
                rounds.append([case(workload) / alone for case in cases.values()])
            for row, kept in zip(rows, zip(*rounds, strict=True), strict=True):
                row.append(f"{statistics.median(kept):.0%} ({min(kept):.0%} to {max(kept):.0%})")
    header = [host.describe(2), *(f"`{workload}`" for workload in args.workloads)]
    return table(header, rows)


def main() -> None:
    parts = {part.__name__: part for part in (scaling, sharing)}
    counts = [2**power for power in range(11) if 2**power <= host.default_threads()]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=servers.MODEL)
    add("--width", choices=["int8", "bf16"], default="int8")
    add("--only", nargs="+", choices=parts, default=parts)
    add("--threads", nargs="+", type=int, default=counts)
    add("--seconds", type=float, default=2, help="for each figure of scaling")
    add("--workloads", nargs="+", default=["solo", "decode32"], help="for sharing")
    add("--rounds", type=int, default=3, help="of sharing")
    add("--page", type=Path)
    args = parser.parse_args()
    for name, part in parts.items():
        if name in args.only:
            publish(args.page, name, part(args))


if __name__ == "__main__":
    main()
