"""How far the simulator and the planner are from the real server, on workloads not fitted to."""

import argparse
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.report import figure, publish, table
from benchmarks.servers import SMALL
from headway.assembly.options import Options
from headway.planning.bench import measure_capacity
from headway.planning.calibrate import calibrate
from headway.planning.launch import launch
from headway.planning.load_test import load_test
from headway.planning.machine import Machine, from_profile
from headway.planning.plan import make_plan, trial_workload
from headway.planning.report import Report, Targets, summarise
from headway.planning.simulator import simulate
from headway.planning.workloads.options import WorkloadOptions, make_workload
from headway.planning.workloads.workload import Workload

OPTIONS = Options(quantization="int8")
BUDGETS = Targets(ttft_ms=1000, itl_ms=150)
CHAT = WorkloadOptions(prompt_tokens="32-256", reply_tokens="16-64:3,128-192:1")
SHORT = WorkloadOptions(prompt_tokens="16-96", reply_tokens="8-48")

# Each one's shape, and its load as a share of its capacity.
WORKLOADS = {
    "chat": (CHAT, 0.4),
    "busy chat": (replace(CHAT, seed=1), 0.8),
    "summaries": (WorkloadOptions(prompt_tokens="300-900", reply_tokens="16-48"), 0.6),
    "stories": (WorkloadOptions(prompt_tokens="16-48", reply_tokens="150-250"), 0.6),
    "bursts": (replace(SHORT, burstiness=2.5), 0.7),
    "shared prefix, tenants, cancels": (
        replace(SHORT, shared_prefix=400, prefix_groups=2, tenants=4, cancel_fraction=0.15),
        0.6,
    ),
}
FIGURES = [("ttft_ms", "mean"), ("ttft_ms", "p90"), ("itl_ms", "mean"), ("itl_ms", "p90")]

Pairs = list[tuple[float, float]]
"""Simulated and measured, in each round."""


def simulated(machine: Machine, workload: Workload) -> Report:
    timings, _ = simulate(workload, machine, machine.limits(OPTIONS, workload))
    return summarise(timings, BUDGETS)


def budgeted() -> Options:
    return replace(OPTIONS, ttft_budget_ms=BUDGETS.ttft_ms, itl_budget_ms=BUDGETS.itl_ms)


def error(pairs: Pairs) -> float:
    predicted, measured = map(statistics.median, zip(*pairs, strict=True))
    return predicted / measured - 1


def spread(pairs: Pairs) -> float:
    measured = [value for _, value in pairs]
    return (max(measured) - min(measured)) / statistics.median(measured)


def cell(pairs: Pairs) -> str:
    predicted, measured = map(statistics.median, zip(*pairs, strict=True))
    return f"{figure(predicted)} / {figure(measured)}: {error(pairs):+.0%} ({spread(pairs):.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=20, help="of each run and calibration")
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()

    def calibrated() -> Machine:
        return from_profile(calibrate(args.model, OPTIONS, args.seconds, lambda _: None), OPTIONS)

    machine, loads = calibrated(), {}
    for name, (shape, share) in WORKLOADS.items():
        rate = share * make_plan(machine, make_workload(shape), budgeted()).rate.middle
        loads[name] = make_workload(replace(shape, rate=rate, requests=round(rate * args.seconds)))
    saturating = make_workload(replace(CHAT, concurrency=32, requests=96))

    results: defaultdict[object, Pairs] = defaultdict(list)
    for _ in range(args.rounds):
        with launch(args.model, OPTIONS) as endpoint:
            load_test(endpoint, saturating, seconds=3)
            for index, (name, workload) in enumerate([*loads.items(), ("saturated", saturating)]):
                if index in (0, 4):
                    machine = calibrated()
                both = simulated(machine, workload), load_test(endpoint, workload).report(BUDGETS)
                for latency, statistic in FIGURES:
                    pair = tuple(getattr(getattr(each, latency), statistic) for each in both)
                    results[name, latency, statistic].append(pair)
                    print(name, latency, statistic, *map(figure, pair), file=sys.stderr)
            results["saturated"].append((both[0].output_tok_s, both[1].output_tok_s))
        plan = make_plan(calibrated(), make_workload(SHORT), budgeted())
        sample = trial_workload(make_workload(SHORT), plan.batch.size, 99)
        with launch(args.model, plan.options) as endpoint:
            found = measure_capacity(partial(load_test, endpoint), sample, BUDGETS)
        results["capacity"].append((plan.rate.middle, found.capacity))
        print(results["saturated"], results["capacity"], file=sys.stderr)

    def medians(measure) -> list[str]:
        columns = [[abs(measure(results[name, *each])) for name in loads] for each in FIGURES]
        return [f"**{statistics.median(column):.0%}**" for column in columns]

    rows = [
        [f"{name}, at {share:.0%}", *(cell(results[name, *each]) for each in FIGURES)]
        for name, (_, share) in WORKLOADS.items()
    ]
    rows += [["median error", *medians(error)], ["median spread", *medians(spread)]]
    header = ["ms", "first token, mean", "first token, p90", "gap, mean", "gap, p90"]
    totals = [
        ["saturated throughput, tokens/s", cell(results["saturated"])],
        ["capacity from `plan`, requests/s", cell(results["capacity"])],
    ]
    publish(args.page, "error", f"{table(header, rows)}\n\n{table(['', ''], totals)}")


if __name__ == "__main__":
    main()
