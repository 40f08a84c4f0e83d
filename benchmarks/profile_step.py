"""Where a step's time goes, op by op, or with `--cores` the most that many cores could give."""

import argparse
import time
from collections import defaultdict

from benchmarks.report import table
from benchmarks.servers import MODEL
from benchmarks.steps import ready_step
from headway.backends.cpu.trace import Stage, median_stages
from headway.config.options import Options
from headway.core.step import StepInput
from headway.loader.load import load_model
from headway.loader.model import Model
from headway.models import ops

_TRACES = 7


def profile(model: Model, step: StepInput) -> dict[str, str]:
    """Milliseconds in each stage of the median step, over about a second of them."""
    executor = model.engine.executor
    steps, deadline = [], time.perf_counter() + 1
    while len(steps) < 3 or time.perf_counter() < deadline:
        executor.take_profile()
        started = time.perf_counter()
        executor.run(step)
        steps.append({"whole step": time.perf_counter() - started} | executor.take_profile(False))
    median = sorted(steps, key=lambda stages: stages["whole step"])[len(steps) // 2]
    return {stage: f"{1000 * seconds:.1f}" for stage, seconds in median.items()}


def joins_a_layer(model: Model, stages: list[Stage]) -> float:
    """Without the output head and sampling. Each layer has one attention or one recurrence."""
    program = model.program
    mixers = (ops.Attention, ops.LatentAttention, ops.SharedAttention, ops.DeltaRule)
    layers = sum(isinstance(op, (*mixers, ops.SelectiveScan)) for op in program.ops)
    last = ("sample", f"linear {program.head.inputs}x{program.head.outputs}")
    return sum(len(stage.jobs) for stage in stages if stage.name not in last) / layers


def bound(model: Model, step: StepInput, cores: int, by_stage: bool) -> dict[str, str]:
    """Efficiency is against the step as it is cut for one thread, so a finer cut's cost counts."""
    trace = model.engine.executor.trace
    traces = [(trace(step, 1), trace(step, cores)) for _ in range(_TRACES)]
    alone, stages = map(median_stages, zip(*traces, strict=True))
    one_core = sum(stage.work for stage in alone)
    least = sum(stage.least_seconds(cores) for stage in stages)
    rows = {
        "step on one core, ms": f"{1000 * one_core:.1f}",
        f"work when cut for {cores}, ms": f"{1000 * sum(stage.work for stage in stages):.1f}",
        "critical path, ms": f"{1000 * sum(stage.critical_path for stage in stages):.2f}",
        "joins": str(sum(len(stage.jobs) for stage in stages)),
        "joins a layer": f"{joins_a_layer(model, stages):.1f}",
        f"bound: least time on {cores} cores, ms": f"{1000 * least:.2f}",
        "bound: most efficiency": f"{one_core / cores / least:.0%}",
    }
    lost: dict[str, float] = defaultdict(float)
    for stage in stages if by_stage else []:
        lost[stage.name] += stage.least_seconds(cores) - stage.work / cores
    return rows | {f"idle in {name}": f"{seconds / least:.1%}" for name, seconds in lost.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes",
        nargs="*",
        default=["1x1@128", "32x1@128", "1x1@4096", "1x512@512", "1x512@2304"],
        help="SEQUENCESxTOKENS@CONTEXT",
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--cores", type=int, help="need not be this machine's")
    parser.add_argument("--by-stage", action="store_true", help="where those cores would idle")
    args = parser.parse_args()
    options = Options(quantization=args.quantization, kv_cache_dtype=args.kv_cache_dtype)
    model = load_model(args.model, options)
    columns = []
    for shape in args.shapes:
        step = ready_step(model.engine, *map(int, shape.replace("@", "x").split("x")))
        columns.append(
            bound(model, step, args.cores, args.by_stage) if args.cores else profile(model, step)
        )
    rows = [[name, *(column.get(name, "") for column in columns)] for name in columns[0]]
    print(table(["" if args.cores else "ms", *args.shapes], rows))


if __name__ == "__main__":
    main()
