"""Measures what slots, continuous batching, paging and block size buy, and each peer's capacity."""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks import servers
from benchmarks.footprint import peak_resident
from benchmarks.report import DOCS, figure, publish, save_chart, table
from headway.planning.bench import measure_capacity
from headway.planning.load_test import Endpoint, Measurement, load_test
from headway.planning.report import Outcome, Targets, Timing
from headway.planning.workloads.options import WorkloadOptions, make_workload
from headway.planning.workloads.workload import Request, Workload

TARGETS = Targets(ttft_ms=2000, itl_ms=200)
MIXED = make_workload(WorkloadOptions(requests=64))
SLOTS = {
    "1 slot": ["--max-num-seqs", 1, "--policy", "fcfs"],
    "2 slots": ["--max-num-seqs", 2],
    "2 slots, no queue": ["--max-num-seqs", 2, "--max-queue", 0],
    "64 slots": [],
}


class Run(NamedTuple):
    measurement: Measurement
    peak_mb: float
    steps: list[dict]


def run(model: str, workload: Workload, *flags: object) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        with servers.headway(model, "--quantization", "int8", "--trace", trace, *flags) as server:
            measurement = load_test(Endpoint(server.url), workload)
            records = map(json.loads, trace.read_text().split("\n")[:-1])
            steps = [record for record in records if record["type"] == "step"]
            return Run(measurement, peak_resident(server) / 1e6, steps)


def describe_user(timing: Timing) -> str:
    if timing.outcome is Outcome.REJECTED:
        return timing.cause
    times = timing.token_times
    return f"{times[0] - timing.sent:.2f} s, {(len(times) - 1) / (times[-1] - times[0]):.0f}/s"


def slots(args: argparse.Namespace, chart: Figure) -> str:
    rows, plots = [], iter(chart.subplots(2, len(SLOTS), sharex="row", sharey=True).flat)
    for prompt in (64, 1500):
        users = [Request(0, prompt, 200), Request(0.05, prompt, 200), Request(0.5, prompt, 200)]
        leaving = [users[0]._replace(leaves_after=60), *users[1:]]
        for name, flags in SLOTS.items():
            result = run(args.model, Workload(users), *flags)
            timings, report = result.measurement.timings, result.measurement.report(TARGETS)
            third = run(args.model, Workload(leaving), *flags).measurement.timings[2]
            totals = figure(report.output_tok_s), figure(result.peak_mb), describe_user(third)
            rows.append([f"{prompt:,}", name, *map(describe_user, timings), *totals])
            axes = next(plots)
            for user, timing in zip("ABC", timings, strict=True):
                axes.plot(timing.token_times, range(len(timing.token_times)), label=user)
            axes.set_title(f"{name}; {prompt:,} tokens", fontsize=9)
    axes.legend()
    chart.supxlabel("seconds")
    chart.supylabel("tokens received")
    header = ["prompt", "server", "A", "B", "C", "tokens/s in all", "peak MB", "C, if A leaves"]
    return table(header, rows)


def batching(args: argparse.Namespace, chart: Figure) -> str:
    rows, axes = [], chart.subplots()
    for kind in ("static", "continuous"):
        result = run(args.model, MIXED, "--batching", kind, "--max-num-seqs", 16)
        report, running = result.measurement.report(TARGETS), [s["running"] for s in result.steps]
        figures = report.output_tok_s, report.ttft_ms.mean, report.e2e_ms.mean, len(running)
        rows.append([kind, *map(figure, figures), f"{1 - sum(running) / 16 / len(running):.0%}"])
        origin = result.steps[0]["started_at"]
        axes.plot([step["started_at"] - origin for step in result.steps], running, label=kind)
    axes.set(xlabel="seconds", ylabel="slots in use")
    axes.legend()
    header = ["batching", "tokens/s", "mean first token, ms", "mean request, ms", "steps", "idle"]
    return table(header, rows)


def layout(args: argparse.Namespace, chart: Figure) -> str:
    pools, columns, axes = (80, 160, 320, 1280), [], chart.subplots()
    workload = Workload(MIXED.requests[:32])
    for kind in ("contiguous", "paged"):
        flags = ["--kv-layout", kind, "--max-model-len", 1024, "--kv-cache-size"]
        results = [run(args.model, workload, *flags, f"{pool}MiB") for pool in pools]
        rates = [result.measurement.report(TARGETS).output_tok_s for result in results]
        columns += [map(figure, rates), [max(s["running"] for s in r.steps) for r in results]]
        axes.plot(list(map(str, pools)), rates, marker="o", label=kind)
    axes.set(xlabel="pool, MiB", ylabel="tokens/s", ylim=0)
    axes.legend()
    header = [
        "pool, MiB",
        "contiguous, tokens/s",
        "most at once",
        "paged, tokens/s",
        "most at once",
    ]
    return table(header, zip(pools, *columns, strict=True))


def block_size(args: argparse.Namespace, chart: Figure) -> str:
    sizes, goodput, waste, preemptions = (16, 64, 256, 512), [], [], []
    for size in sizes:
        flags = ["--block-size", size, "--kv-cache-size", "160MiB"]
        result = run(args.model, Workload(MIXED.requests, concurrency=12), *flags)
        goodput.append(result.measurement.report(TARGETS).goodput_tok_s)
        # Only a step that runs every sequence says how many tokens they hold.
        whole = [step for step in result.steps if step["sequences"] == step["running"]]
        held = size * sum(step["held_pages"] for step in whole)
        waste.append(100 * (1 - sum(step["context"] for step in whole) / held))
        preemptions.append(result.measurement.server.preemptions)
    shown = {"goodput, tokens/s": goodput, "unused share of held pages, %": waste}
    for axes, (label, values) in zip(chart.subplots(1, 2), shown.items(), strict=True):
        axes.bar(list(map(str, sizes)), values)
        axes.set(xlabel="block size", ylabel=label)
    columns = sizes, map(figure, goodput), map(figure, waste), preemptions
    return table(["block size", *shown, "preemptions"], zip(*columns, strict=True))


def capacity(args: argparse.Namespace, chart: Figure) -> str:
    starts = {
        "Headway int8": partial(servers.headway, args.model, "--quantization", "int8"),
        "Headway bf16": partial(servers.headway, args.model),
        "transformers bf16": partial(
            servers.launch, sys.executable, "-m", "benchmarks.transformers_server", args.model
        ),
    }
    if args.vllm:
        starts["vLLM bf16"] = partial(servers.vllm, args.vllm, args.model)
    for width in ("Q8_0", "BF16") if args.llama_cpp else ():
        flags = [args.llama_cpp / f"{width}.gguf", "-np", 16, "-c", 10240]
        starts[f"llama.cpp {width}"] = partial(servers.llama_cpp, args.llama_cpp, *flags)
    workload = make_workload(
        WorkloadOptions(prompt_tokens="16-96", reply_tokens="8-48", requests=args.requests)
    )
    rows, axes = [], chart.subplots()
    for name, start in starts.items():
        with start() as server:
            found = measure_capacity(partial(load_test, Endpoint(server.url)), workload, TARGETS)
        best = max(report.output_tok_s for report in found.trials.values())
        rate = "at least " * found.at_least + figure(found.capacity)
        rows.append(
            [name, rate if found.capacity else f"under {min(found.trials):.2g}", figure(best)]
        )
        met = [100 * report.slo_attainment for report in found.trials.values()]
        axes.semilogx(list(found.trials), met, marker="o", label=name)
    axes.axhline(90, color="grey", linestyle=":")
    axes.set(xlabel="requests/s", ylabel="requests within both budgets, %")
    axes.legend()
    return table(["server", "capacity, requests/s", "best tokens/s"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (slots, batching, layout, block_size, capacity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--vllm", type=Path)
    parser.add_argument("--requests", type=int, default=50, help="at each rate of a sweep")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--page", type=Path, default=DOCS / "experiments.md")
    args = parser.parse_args()
    for name in args.only:
        chart = Figure(figsize=(10, 4), layout="constrained")
        text = parts[name](args, chart)
        save_chart(chart, args.page.parent / f"charts/{name}.svg")
        publish(args.page, name, f"{text}\n\n![The table as a chart](charts/{name}.svg)")


if __name__ == "__main__":
    main()
