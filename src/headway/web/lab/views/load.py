"""Throughput and latency against load."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import PurePosixPath

from headway.config.options import Options
from headway.planner.plan import Plan, Planner
from headway.planner.traffic import Load, Traffic
from headway.planner.trials import Candidate
from headway.simulator.machine import from_profile
from headway.simulator.profile import check_profile
from headway.web.lab.bench_result import LoadPoint, read_bench_result
from headway.web.lab.controls import FieldError, Paste, Slider, blaming
from headway.web.lab.figures import axis, curve, dots, figure, level, log_axis, upright
from headway.web.lab.measured import calibrated_machine, shipped
from headway.web.lab.view import Basis, Headline, Json, Plot, Result, View
from headway.web.sheet import number
from headway.workloads.capacity import Sweep
from headway.workloads.options import WorkloadOptions
from headway.workloads.report import Targets

# Of the capacity. The search itself only tries rates near it.
_SHARES = (0.25, 0.55, 0.8, 1, 1.3, 1.8)
# Trials are shorter than those of `headway plan`, so that a slider can be followed.
_EFFORT = 0.35
_CURVE_LENGTH = 0.3
_MEASURED_LENGTHS = 16, 96, 8, 48


def _against_load(
    found: Sweep | None, measured: list[LoadPoint], targets: Targets, caution: str = ""
) -> list[Plot]:
    tags: list[Basis] = ["simulated"] if found else []
    tags += ["measured"] if measured else []
    offered = [point.offered for point in measured]
    overlay = f" Dots are a real server's, at the rate offered.{caution}" * bool(measured)

    def plot(title: str, reading: str, name: str, y: Json, budget: float | None = None) -> Plot:
        read: Callable[[object], float | None] = attrgetter(name)
        data, rates, marks = [], [0, *offered], []
        if found:
            values = map(read, found.trials.values())
            data.append(curve("simulated", found.trials, values, "--decode"))
            rates += found.trials
            marks.append(upright("knee", found.knee, "right"))
        data += [dots("measured", offered, map(read, measured), "--done")] if measured else []
        data += [level("budget", rates, budget)] if budget else []
        drawn = figure(data, axis("requests a second"), y, shapes=marks)
        return Plot(title, tags, reading + overlay, drawn)

    return [
        plot(
            "Throughput",
            "Past the knee, more load brings hardly any more tokens.",
            "output_tok_s",
            axis("tokens a second"),
        ),
        plot(
            "First token",
            "Nine in ten wait less than this. It climbs as a queue forms.",
            "ttft_ms.p90",
            log_axis("ms"),
            targets.ttft_ms,
        ),
        plot(
            "Between tokens",
            "99 gaps in 100 are shorter than this. The scheduler holds it down.",
            "itl_ms.p99",
            axis("ms"),
            targets.itl_ms,
        ),
    ]


def _against_batch(plan: Plan, budget: int) -> Plot:
    batch, latencies = plan.batch, plan.latencies
    data = [curve("a decode step", latencies, latencies.values(), "--decode")]
    data.append(level("budget", latencies, budget))
    side = "left" if batch.size < max(latencies) / 2 else "right"
    marks = [upright(f"limit: {batch.binding}", batch.size, side)]
    top = 1.2 * max(budget, *latencies.values())
    return Plot(
        "The most requests to run at once",
        ["simulated"],
        "The largest that stays under the budget, fits in memory and has a slot.",
        figure(data, axis("batch size"), axis("ms", range=[0, top]), shapes=marks),
    )


def _is_same_model(bench: Json, model: str) -> bool:
    return PurePosixPath(str(bench.get("model"))).name.lower() == PurePosixPath(model).name.lower()


def draw(
    prompt_from: int,
    prompt_to: int,
    reply_from: int,
    reply_to: int,
    gap: int,
    first_token: int,
    profile: Json | None,
    bench: Json | None,
) -> Result:
    machine, lengths = calibrated_machine(), (prompt_from, prompt_to, reply_from, reply_to)
    if profile is not None:
        with blaming("profile"):
            machine = from_profile(check_profile(profile, "This text"), Options())
    elif bench is None and lengths == _MEASURED_LENGTHS and gap == VIEW.controls["gap"].default:
        bench = shipped("sweep")
    with blaming("bench"):
        measured = [] if bench is None else read_bench_result(bench)

    shape = WorkloadOptions(
        prompt_tokens="{}-{}".format(*sorted(lengths[:2])),
        reply_tokens="{}-{}".format(*sorted(lengths[2:])),
    )
    options = Options(itl_budget_ms=gap, ttft_budget_ms=first_token)
    planner = Planner(machine, Traffic(shape), _EFFORT)
    with blaming("profile"):
        found = planner.capacity(options)
        plan = planner.explain(options, found)
    if not found.trials:
        field = "gap" if not plan.batch.latency else "profile"
        raise FieldError(field, f"Not even one request fits: the {plan.binding} limit binds.")
    rates = [share * (found.good or found.bad) for share in _SHARES]
    run = partial(planner.trials.run, Candidate(options), length=_CURVE_LENGTH, to_the_end=True)
    curves = Sweep(found.good, False, {rate: run(Load(rate)).report for rate in rates})

    targets = Targets(first_token, gap)
    assert machine.profile
    if not bench or bench is shipped("sweep") or _is_same_model(bench, machine.profile.model):
        plots = _against_load(curves, measured, targets)
    elif profile:
        caution = " Nothing shows that it served the profile's model."
        plots = _against_load(curves, measured, targets, caution)
    else:
        caution = " The simulation is of another model, so it is left out. Give your profile too."
        plots = _against_load(None, measured, targets, caution)
    return Result(
        [
            Headline("Capacity", number(found.good), "requests/s with 90% in budget, simulated"),
            Headline("Knee", number(curves.knee), "requests/s, where throughput levels off"),
            Headline("Requests at once", f"{plan.batch.size:,}", f"the limit is {plan.binding}"),
        ],
        [*plots, _against_batch(plan, gap)],
    )


VIEW = View(
    "Load",
    "Throughput and latency against load",
    "Requests arrive at random. The machine is two cores serving SmolLM2-360M, unless you give a "
    "profile of your own. The search is the planner's, with shorter trials, so an overload's queue "
    "has less time to grow than in a real one.",
    {
        "prompt_from": Slider("Prompts from, tokens", 1, 2048, _MEASURED_LENGTHS[0]),
        "prompt_to": Slider("Prompts up to", 1, 2048, _MEASURED_LENGTHS[1]),
        "reply_from": Slider("Replies from, tokens", 2, 256, _MEASURED_LENGTHS[2]),
        "reply_to": Slider("Replies up to", 2, 256, _MEASURED_LENGTHS[3]),
        "gap": Slider("Budget for a gap, ms", 5, 1024, 200),
        "first_token": Slider("For a first token, ms", 32, 16384, 2000),
        "profile": Paste("Your machine", "A profile from: headway calibrate"),
        "bench": Paste("Your measurement", "The output of: headway bench --json"),
    },
    draw,
)
