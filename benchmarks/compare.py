"""Runs the fixed workloads on Headway and its peers in turn, and writes the table and chart.

The first round tries each of a peer's settings. Later rounds repeat its best for each figure.
"""

import argparse
import asyncio
import json
import os
import secrets
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks import servers
from benchmarks.hardware import ROOT, Limits, ceilings, measure_limits
from benchmarks.report import DOCS, figure, publish, save_chart, table
from benchmarks.workloads import NAMES, score_all
from headway.backends.cpu import host
from headway.models.families import build_program
from headway.weights.safetensors import read_config
from headway.weights.source import find_model

Figures = dict[str, float]

RATES = {
    "chat": "`chat`",
    "decode32": "`decode32`",
    "solo": "`solo`",
    "prefill": "`prefill`",
    "long_prefill": "`long`: prefill",
    "long_decode": "`long`: decode",
}
LATENCIES = {
    "solo_ttft_ms": "`solo`: first token, ms",
    "solo_e2e_s": "`solo`: whole reply, s",
    "stall_gap_ms": "`stall`: longest gap, ms",
    "stall_ttft_s": "`stall`: first token, s",
}

# llama.cpp is fastest with slots and a cache shaped for the workload.
_LLAMA_CPP_SHAPES = {
    ("solo", "prefill", "long"): ["-np", 1, "-c", 8192],
    ("chat",): ["-np", 16, "-c", 10240],
    ("decode32", "stall"): ["-np", 32, "-c", 10240, "-kvu"],
}


class Contender(NamedTuple):
    column: str
    """A peer's settings share one."""
    setting: str
    run: Callable[[list[str]], Figures]


Runs = dict[Contender, dict[str, list[float]]]
"""For each contender, each figure's value in every round that it ran."""


def run_url(url: str, names: list[str]) -> Figures:
    async def run() -> Figures:
        async with servers.over_http(url) as generate:
            return await score_all(generate, names, secrets.randbits(32))

    return asyncio.run(run())


def run_server(start: Callable[[], AbstractContextManager], names: list[str]) -> Figures:
    with start() as server:
        return run_url(server.url, names)


def run_library(python: Path, library: str, model: object, names: list[str]) -> Figures:
    command = [python, "-m", "benchmarks.in_process", library, model, secrets.randbits(32), *names]
    printed = subprocess.check_output(map(str, command), cwd=ROOT, env=os.environ | servers.QUIET)
    return json.loads(printed.splitlines()[-1])


def run_llama_cpp(folder: Path, width: str, names: list[str]) -> Figures:
    figures: Figures = {}
    for suited, flags in _LLAMA_CPP_SHAPES.items():
        if chosen := [name for name in names if name in suited]:
            start = partial(servers.llama_cpp, folder, folder / f"{width}.gguf", *flags)
            figures |= run_server(start, chosen)
    return figures


def contenders(args: argparse.Namespace) -> list[Contender]:
    found = []
    for width in args.widths:
        quantization, export, gguf = (
            ("int8", "int8", "Q8_0") if width == "int8" else ("none", "fp16", "BF16")
        )
        start = partial(servers.headway, args.model, "--quantization", quantization)
        found.append(Contender(f"Headway {width}", width, partial(run_server, start)))
        if folder := args.openvino:
            run = partial(run_library, folder / "bin/python", "openvino", folder / export)
            found.append(Contender("OpenVINO", export, run))
        if folder := args.llama_cpp:
            found.append(Contender("llama.cpp", gguf, partial(run_llama_cpp, folder, gguf)))
    if args.vllm:
        start = partial(servers.vllm, args.vllm, args.model)
        found.append(Contender("vLLM", "bf16", partial(run_server, start)))
    if args.transformers:
        run = partial(run_library, Path(sys.executable), "transformers", args.model)
        found.append(Contender("transformers", "bf16", run))
    return found + [Contender(name, "as given", partial(run_url, url)) for name, url in args.url]


def is_headway(column: str) -> bool:
    return column.startswith("Headway")


def best(runs: Runs, key: str, columns: Collection[str]) -> Contender:
    """Of those in these columns that have run every round so far."""

    def rank(contender: Contender) -> tuple[int, float]:
        values = runs[contender][key]
        return len(values), statistics.median(values) * (1 if key in RATES else -1)

    return max((each for each in runs if each.column in columns), key=rank)


def workloads_won(runs: Runs, contender: Contender) -> list[str]:
    won = (key for key in runs[contender] if best(runs, key, [contender.column]) == contender)
    return list(dict.fromkeys(key.partition("_")[0] for key in won))


def write_report(args: argparse.Namespace, runs: Runs, limits: Limits) -> None:
    program = build_program(read_config(find_model(args.model)))
    columns = sorted(dict.fromkeys(each.column for each in runs), key=lambda c: not is_headway(c))
    peers = [column for column in columns if not is_headway(column)]
    labels = {
        key: text for key, text in (RATES | LATENCIES).items() if key in runs[next(iter(runs))]
    }

    def median(column: str, key: str) -> float:
        return statistics.median(runs[best(runs, key, [column])][key])

    def cell(column: str, key: str) -> str:
        value, setting = median(column, key), best(runs, key, [column]).setting
        if not is_headway(column):
            return f"{figure(value)} ({setting})"
        share = f" ({value / ceilings(program, setting, limits)[key]:.0%})" if key in RATES else ""
        return figure(value) + share

    def lead(key: str) -> str:
        ours, theirs = (runs[best(runs, key, among)][key] for among in (columns[:1], peers))
        each = [a / b if key in RATES else b / a for a, b in zip(ours, theirs, strict=True)]
        return f"**{statistics.median(each):.2f}** ({min(each):.2f} to {max(each):.2f})"

    header = ["", *columns]
    rows = [[label, *(cell(column, key) for column in columns)] for key, label in labels.items()]
    if peers:
        header.append(f"lead of {columns[0]}")
        rows = [[*row, lead(key)] for row, key in zip(rows, labels, strict=True)]
    machine = (
        f"These are {args.rounds} rounds on {host.describe()}, which measured "
        f"{limits.bytes_per_second / 1e9:.0f} GB/s, {limits.int8_per_second / 1e9:.0f} Gop/s in "
        f"int8 and {limits.bf16_per_second / 1e9:.0f} in bf16."
    )
    publish(args.page, args.block, f"{machine}\n\n{table(header, rows)}")
    if args.chart:
        rates = [key for key in labels if key in RATES]
        draw(
            {key: {column: median(column, key) for column in columns} for key in rates}, args.chart
        )


def draw(rates: dict[str, Figures], path: Path) -> None:
    chart = Figure(figsize=(11, 4), layout="constrained")
    plots = chart.subplots(2, 3, sharey=True).flat
    for axes, (key, values) in zip(plots, rates.items(), strict=False):
        colours = ["#1f6feb" if is_headway(column) else "#9aa4b0" for column in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, list(map(figure, values.values())), padding=3, fontsize=8)
        axes.set(title=RATES[key].replace("`", ""), xticks=[], xmargin=0.2)
        axes.set_ylim(len(values) - 0.4, -0.6)
    chart.supxlabel("Tokens a second, with each peer at its best setting")
    save_chart(chart, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=servers.MODEL)
    add("--openvino", type=Path, help="its environment, holding the exports int8/ and fp16/")
    add("--llama-cpp", type=Path, help="its source, holding build/, Q8_0.gguf and BF16.gguf")
    add("--vllm", type=Path, help="its environment")
    add("--transformers", action="store_true")
    add("--url", nargs=2, metavar=("NAME", "URL"), action="append", default=[], help="any server")
    add("--widths", nargs="+", choices=["int8", "bf16"], default=["int8", "bf16"])
    add("--only", nargs="+", choices=NAMES, default=NAMES)
    add("--rounds", type=int, default=3)
    add("--page", type=Path, help=f"the page to update, such as {DOCS.name}/performance.md")
    add("--block", default="peers", help="the name of the page's marks")
    add("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()

    runs: Runs = {contender: defaultdict(list) for contender in contenders(args)}
    limits = [measure_limits()]
    for round_number in range(args.rounds):
        chosen = {each: workloads_won(runs, each) if round_number else args.only for each in runs}
        for contender, names in chosen.items():
            figures = contender.run(names) if names else {}
            print(contender.column, contender.setting, json.dumps(figures), file=sys.stderr)
            for key, value in figures.items():
                runs[contender][key].append(value)
        limits.append(measure_limits())
    write_report(args, runs, Limits.best_of(limits))


if __name__ == "__main__":
    main()
