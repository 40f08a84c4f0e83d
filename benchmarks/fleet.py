"""What the fleet's front costs, and what routing by prefix gains: measured, then simulated."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import yaml

from benchmarks import servers
from benchmarks.footprint import INT8, rate
from benchmarks.report import figure, publish, table
from headway.routing.router import Routing
from headway.web.lab.models import SHAPES

HEADWAY = [sys.executable, "-m", "headway"]


@contextmanager
def fleet(model: str, routing: str = "prefix", **entry: object) -> Iterator[servers.Server]:
    models = [{"model": model, "options": {"quantization": "int8"}, **entry}]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.dump({"routing": routing, "models": models}, file)
        with servers.launch(*HEADWAY, "fleet", file.name) as server:
            yield server


def overhead(rounds: int) -> str:
    pairs = []
    for _ in range(rounds):
        with servers.headway(servers.MODEL, *INT8) as server:
            alone = rate(server, "chat")
        with fleet(servers.MODEL) as server:
            pairs.append((alone, rate(server, "chat")))
    ratios = [behind / alone for alone, behind in pairs]
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    medians = (figure(statistics.median(each)) for each in zip(*pairs, strict=True))
    return table(["`serve`, tokens/s", "one replica in a fleet", "ratio"], [[*medians, ratio]])


def report(*arguments: object) -> list[str]:
    result = json.loads(subprocess.check_output([*HEADWAY, *map(str, arguments), "--json"]))
    assert result["completed"] == result["sent"], result["causes"]
    figures = result["output_tok_s"], result["ttft_ms"]["mean"], result["ttft_ms"]["p90"]
    return [f"{result['cache_hit_rate']:.0%}", *map(figure, figures)]


def routing() -> str:
    rows = []
    load = ["--turns", 6, "--conversations", 16, "--concurrency", 8, "--requests", 160]
    load += ["--prompt-tokens", "32-128", "--reply-tokens", "16-48"]
    for policy in get_args(Routing):
        with fleet(servers.SMALL, policy, replicas=4, resources={"cores": 0.5}) as server:
            rows.append(["4, measured", policy, *report("bench", server.url, *load)])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES["Llama 3.1 8B"]))
        load = ["--turns", 6, "--conversations", 1024, "--rate", 400, "--requests", 8000]
        load += ["--prompt-tokens", "128-1024", "--reply-tokens", "64-256", "--replicas", 64]
        for policy in get_args(Routing):
            machine = ["--profile", "h100", "--model", folder, "--routing", policy]
            rows.append(["64, simulated", policy, *report("simulate", *machine, *load)])
    header = ["replicas", "routing", "cache hits", "tokens/s", "first token, mean ms", "p90"]
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["overhead", "routing"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    for name, measure in {"overhead": lambda: overhead(args.rounds), "routing": routing}.items():
        if name in (args.only or [name]):
            publish(args.page, name, measure())


if __name__ == "__main__":
    main()
