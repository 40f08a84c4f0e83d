"""Plans from a trace of agents' conversations, against replays of the very same requests."""

import argparse
import asyncio
import json
import random
import secrets
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import servers
from benchmarks.real_text import read_prompts
from benchmarks.report import figure, publish, table
from headway.backends.cpu import host
from headway.config.options import Options
from headway.core.options import as_flags
from headway.loadtest.fit import fit_profile, read_run
from headway.planner.plan import Planner
from headway.planner.traffic import Traffic
from headway.scheduler.capacity import ATTAINMENT
from headway.simulator.machine import Machine, from_profile
from headway.simulator.simulator import simulate
from headway.sizing.describe import read_spec
from headway.workloads.capacity import bracket
from headway.workloads.options import WorkloadOptions
from headway.workloads.report import Outcome, Report, Targets, Timing, summarise
from headway.workloads.workload import Request, Workload

AGENTS, TURNS, REQUESTS, THINK_SECONDS = 12, 4, 320, 2
# About half of what the conversations under way hold.
POOL_TOKENS = 2600
BUDGETS = Targets(ttft_ms=2000, itl_ms=300)
OPTIONS = Options(
    quantization="int8",
    max_model_len=1024,
    ttft_budget_ms=BUDGETS.ttft_ms,
    itl_budget_ms=BUDGETS.itl_ms,
)


async def ask(http, body: dict, timing: Timing) -> str:
    text, streamed = "", {"stream": True, "stream_options": {"include_usage": True}}
    async with http.post("/v1/chat/completions", json=body | streamed) as reply:
        timing.outcome = Outcome.COMPLETED if reply.ok else Outcome.REJECTED
        async for line in reply.content:
            event = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            if usage := event.get("usage"):
                timing.tokens = usage["completion_tokens"]
                timing.cached = usage["prompt_tokens_details"]["cached_tokens"]
            for choice in event.get("choices") or ():
                if (piece := choice["delta"].get("content")) or choice["finish_reason"]:
                    timing.token_times.append(time.perf_counter())
                    text += piece or ""
    timing.ended = time.perf_counter()
    return text


async def converse(url: str, articles: list[str], seed: int) -> list[dict]:
    """Each agent has one of two briefs, a task of its own, and a tool's result at each turn."""
    rng, bodies = random.Random(seed), []

    def passage(least: int, most: int) -> str:
        words = rng.choice(articles).split()
        start = rng.randrange(len(words) - most)
        return " ".join(words[start : start + rng.randint(least, most)])

    briefs = [f"You are a research agent. Your background notes: {passage(150, 151)}" for _ in "ab"]

    async def agent(http) -> None:
        messages: list[dict] = []
        while True:
            await asyncio.sleep(rng.expovariate(1 / THINK_SECONDS))
            if len(bodies) == REQUESTS:
                return
            if len(messages) in (0, 1 + 2 * TURNS):
                messages = [{"role": "system", "content": rng.choice(briefs)}]
            found = f"The search found this. Quote what matters.\n{passage(20, 80)}"
            messages = [*messages, {"role": "user", "content": found}]
            bodies.append(
                {"messages": messages, "temperature": 0, "max_tokens": rng.randint(16, 48)}
            )
            text = await ask(http, bodies[-1], Timing(Request(0, 0, 0), 0))
            messages = [*messages, {"role": "assistant", "content": text}]

    async with servers.session(url) as http:
        await asyncio.gather(*(agent(http) for _ in range(AGENTS)))
    return bodies


async def replay(url: str, bodies: list[dict], workload: Workload) -> Report:
    """Replies are greedy, so each is as it was, and the next turn finds it cached or not."""
    origin, salt = time.perf_counter(), {"cache_salt": secrets.token_hex()}
    timings = [Timing(request, origin + request.at) for request in workload.requests]
    async with servers.session(url) as http, asyncio.TaskGroup() as clients:
        for body, timing in zip(bodies, timings, strict=True):
            await asyncio.sleep(timing.sent - time.perf_counter())
            clients.create_task(ask(http, body | salt, timing))
    return summarise(timings, BUDGETS)


class Round(NamedTuple):
    hit_rates: list[tuple[float, float]]
    """Simulated and measured, at each rate that was tried."""
    measured: float
    simulated: float
    planned: float
    stated: float


def crossing(attainments: dict[float, float], good: float, bad: float) -> float:
    """The rate between these two at which a straight line meets the target."""
    if good not in attainments or bad not in attainments:
        return good
    share = (attainments[good] - ATTAINMENT) / (attainments[good] - attainments[bad])
    return good + share * (bad - good)


def sweep(trial, start: float) -> tuple[float, dict[float, Report]]:
    reports = {}

    def holds(rate: float) -> bool:
        reports[rate] = trial(rate)
        return reports[rate].slo_attainment >= ATTAINMENT

    ends = bracket(holds, start, 8 * start, precision=0.2, strides=[1.2] * 8)
    return crossing({rate: r.slo_attainment for rate, r in reports.items()}, *ends), reports


def simulated(machine: Machine, options: Options, workload: Workload) -> Report:
    timings = simulate(workload, machine, machine.limits(options, workload)).timings
    return summarise(timings, BUDGETS)


def run_round(model: str, speculation: bool, articles: list[str], seed: int) -> Round:
    pool = POOL_TOKENS * read_spec(model).footprint.full_per_token
    options = replace(OPTIONS, kv_cache_size=str(pool), speculation=speculation)
    with tempfile.TemporaryDirectory() as folder:
        trace, kept = Path(folder, "trace"), Path(folder, "kept")
        flags = as_flags(replace(options, trace=trace))
        with servers.headway(model, *flags, speculation=True) as server:
            bodies = asyncio.run(converse(server.url, articles, seed))
            stated = server.metrics()["headway:capacity_requests_per_second"]
            kept.write_text(trace.read_text())
            traffic = Traffic(WorkloadOptions(workload=kept))
            machine = from_profile(fit_profile(read_run(kept), model, options), options)
            planned = Planner(machine, traffic).capacity(options).good
            at_rate = traffic.trace.at_rate
            foreseen = sweep(lambda rate: simulated(machine, options, at_rate(rate)), planned)[0]
            measured, reports = sweep(
                lambda rate: asyncio.run(replay(server.url, bodies, at_rate(rate))), foreseen / 1.1
            )
    hit_rates = [
        (simulated(machine, options, at_rate(rate)).cache_hit_rate, report.cache_hit_rate)
        for rate, report in reports.items()
    ]
    return Round(hit_rates, measured, foreseen, planned, stated)


def row(name: str, rounds: list[Round]) -> list[str]:
    def error(field: str) -> str:
        errors = [getattr(each, field) / each.measured - 1 for each in rounds]
        return f"**{statistics.median(errors):+.0%}** ({min(errors):+.0%} to {max(errors):+.0%})"

    pairs = [pair for each in rounds for pair in each.hit_rates]
    ours, real = map(statistics.fmean, zip(*pairs, strict=True))
    worst = max(abs(a - b) for a, b in pairs)
    capacity = figure(statistics.median(each.measured for each in rounds))
    hits = f"{ours:.1%} / {real:.1%} ({100 * worst:.1f})"
    return [name, hits, capacity, error("simulated"), error("planned"), error("stated")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl, or a part of it")
    parser.add_argument("mixture", help="a folder from `random_checkpoint small-mixture`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    articles = [each for each in read_prompts(args.questions)["summary"] if len(each) > 1500]
    cases = {
        "SmolLM2-135M": (servers.SMALL, False),
        "the same, with speculation": (servers.SMALL, True),
        "a mixture of experts": (args.mixture, False),
    }
    rounds: dict[str, list[Round]] = {name: [] for name in cases}
    for seed in range(args.rounds):
        for name, case in cases.items():
            rounds[name].append(run_round(*case, articles, seed))
            print(name, rounds[name][-1], file=sys.stderr)
    header = [host.describe(), "hit rate", "requests/s", "`simulate`", "`plan`", "headroom"]
    publish(args.page, "replay", table(header, [row(*each) for each in rounds.items()]))


if __name__ == "__main__":
    main()
