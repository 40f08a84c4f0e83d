"""The results of `headway simulate`, `bench` and `calibrate`."""

from collections.abc import Sequence
from dataclasses import asdict, astuple

import numpy as np

from headway.loadtest.client import Measurement
from headway.scheduler.capacity import ATTAINMENT
from headway.scheduler.cost import Work
from headway.simulator.machine import Machine
from headway.simulator.profile import Profile
from headway.simulator.simulator import Simulation
from headway.web.sharing_sheets import encoder_table, usual_lengths
from headway.web.sheet import Chart, Series, Sheet, Table, number
from headway.workloads.capacity import Sweep
from headway.workloads.report import Report, Targets, Timing, phase_ends, summarise, timeline

_CHARTED_REQUESTS = 64
_BOUNDS = {
    "memory": "Memory bound: the KV cache kept requests waiting.",
    "slots": "Slots bound: requests waited for one while memory was free.",
    "compute": "Compute bound: the engine was busy throughout, with memory to spare.",
    "nothing": "Neither memory nor compute bound: the server had room to spare.",
}


def report_tables(report: Report, basis: str) -> list[Table]:
    outcomes = ("completed", "rejected", "cancelled", "failed")
    rows = [(name, f"{count:,}") for name in outcomes if (count := getattr(report, name))]
    rows += [(f"  {cause}", f"{count:,}") for cause, count in report.causes.items()]
    rows += [
        ("duration", number(report.duration_s, "s")),
        ("output", number(report.output_tok_s, "tokens/s")),
        ("goodput", number(report.goodput_tok_s, "tokens/s")),
        ("met their targets", f"{report.slo_attainment:.1%}"),
        ("prompt tokens found cached", f"{report.cache_hit_rate:.1%}"),
    ]
    spreads = {
        "queue, ms": report.queue_ms,
        "first token, ms": report.ttft_ms,
        "between tokens, ms": report.itl_ms,
        "whole request, ms": report.e2e_ms,
        "decode, tokens/s": report.user_tok_s,
    }
    each = [(name, *map(number, astuple(spread))) for name, spread in spreads.items()]
    return [
        Table(f"All {report.sent:,} requests", basis, rows),
        Table("Each user", basis, each, ("", "mean", "p50", "p90", "p99")),
    ]


def _report_sheet(title: str, basis: str, report: Report, timings: Sequence[Timing]) -> Sheet:
    counts = timeline(timings)
    sheet = Sheet(title, {"basis": basis, **asdict(report), "timeline": counts})
    sheet.tables += report_tables(report, basis)
    phases = ("waiting", "prefill", "decode")
    live = [Series(phase, counts["time_s"], counts[phase]) for phase in phases]
    ends = list(map(phase_ends, timings[:_CHARTED_REQUESTS]))
    spans = [
        Series(
            phase,
            [x for each in ends for x in (each[at], each[at + 1], None)],
            [y for row in range(len(ends)) for y in (row + 1, row + 1, None)],
        )
        for at, phase in enumerate(phases)
    ]
    done = [Series("done", counts["time_s"], counts["done"])]
    sheet.charts += [
        Chart("Requests in each phase", basis, "seconds", "requests", live, "stacked"),
        Chart(f"The first {len(ends)} requests", basis, "seconds", "request", spans, "spans"),
        Chart("Requests done", basis, "seconds", "requests", done),
    ]
    if waits := [t.token_times[0] - t.sent for t in timings if t.token_times]:
        curve = Series("", list(range(101)), (1000 * np.percentile(waits, range(101))).tolist())
        sheet.charts.append(Chart("First token", basis, "percentile", "ms", [curve]))
    return sheet


def simulation_sheet(
    simulation: Simulation, machine: Machine, targets: Targets, list_steps: bool
) -> Sheet:
    timings, use = simulation
    sheet = _report_sheet(machine.name, machine.basis, summarise(timings, targets), timings)
    counts = {"steps": "steps", "idle_slot_steps": "idle slot-steps", "preemptions": "preemptions"}
    shares = {
        "wasted_fraction": f"idle share of the {use.peak_active} slots used",
        "reserved_waste": "cache reserved and unused",
        "rounding_waste": "cache lost to rounding to pages",
        "peak_usage": "peak use of the pool",
    }
    sheet.data |= {name: getattr(use, name) for name in counts | shares}
    if list_steps:
        sheet.data["active_per_step"] = use.active_per_step
    rows = [(label, f"{getattr(use, name):,}") for name, label in counts.items()]
    rows += [(label, f"{getattr(use, name):.1%}") for name, label in shares.items()]
    sheet.tables.append(Table("Slots and pages", machine.basis, rows))
    sheet.mark(machine.doubts, machine.obstacles)
    return sheet


def measurement_sheet(url: str, measurement: Measurement, targets: Targets) -> Sheet:
    sheet = _report_sheet(url, "measured", measurement.report(targets), measurement.timings)
    server = measurement.server
    sheet.data["bound_by"] = server and server.bound_by
    sheet.data |= {"model": measurement.model, "rate": measurement.rate}
    if not server:
        sheet.notes.append("The server has no /metrics that say what bound, or how long it queued.")
        return sheet
    rows = [
        ("peak use of the KV cache", f"{server.peak_cache_usage:.1%}"),
        ("most running", str(server.peak_running)),
        ("most waiting", str(server.peak_waiting)),
        ("preemptions", str(server.preemptions)),
    ]
    if server.busy_share is not None:
        rows.append(("time in steps", f"{server.busy_share:.0%}"))
    sheet.tables.append(Table("From the server's /metrics", "measured", rows))
    sheet.notes.append(_BOUNDS[server.bound_by])
    return sheet


def sweep_parts(found: Sweep, basis: str) -> tuple[Table, list[Chart]]:
    rates, reports = list(found.trials), list(found.trials.values())
    rows = [
        (
            number(rate),
            number(report.output_tok_s),
            number(report.goodput_tok_s),
            f"{report.attainment_of_stayers:.0%}",
            number(report.ttft_ms.p90),
            number(report.itl_ms.p99),
        )
        for rate, report in found.trials.items()
    ]
    header = ("requests/s", "tokens/s", "goodput", "met", "first token p90, ms", "gap p99, ms")
    throughput = [
        Series("output", rates, [report.output_tok_s for report in reports]),
        Series("goodput", rates, [report.goodput_tok_s for report in reports]),
    ]
    attainment = [
        Series("met both budgets", rates, [100 * r.attainment_of_stayers for r in reports]),
        Series("target", rates, [100 * ATTAINMENT] * len(rates)),
    ]
    return Table("By offered load", basis, rows, header), [
        Chart("Throughput", basis, "requests/s", "tokens/s", throughput, "points"),
        Chart("Requests within budget", basis, "requests/s", "%", attainment, "points"),
    ]


def sweep_sheet(url: str, found: Sweep, model: str | None = None) -> Sheet:
    table, charts = sweep_parts(found, "measured")
    shown = found.trials[found.capacity or min(found.trials)]
    data = {
        "basis": "measured",
        "model": model,
        **asdict(shown),
        "capacity_req_s": found.capacity,
        "at_least": found.at_least,
        "knee_req_s": found.knee,
        "sweep": [{"rate": rate, **asdict(report)} for rate, report in found.trials.items()],
    }
    capacity = f"Capacity: {'at least ' * found.at_least}{number(found.capacity)} requests/s."
    if found.at_least:
        capacity += " Nothing broke; more --requests or a higher --max-rate would find the limit."
    elif not found.capacity:
        capacity = f"Even at {number(min(found.trials))} requests/s, too few met the budgets."
    notes = [capacity, f"Throughput levels off from {number(found.knee)} requests/s."]
    return Sheet(url, data, [table, *report_tables(shown, "measured")], notes, charts)


def profile_sheet(profile: Profile, machine: Machine) -> Sheet:
    cost = machine.make_cost()
    shapes = {f"decoding {n} at a context of 512": Work(n, n, 512 * n) for n in (1, 8, 32)}
    shapes["a prompt of 512 tokens"] = Work().plus_chunk(0, 512, 1)
    steps = [(name, number(1000 * cost.predict(work), "ms")) for name, work in shapes.items()]
    errors = [
        ("median error", f"{profile.error.median:.1%}"),
        ("90th percentile", f"{profile.error.p90:.1%}"),
        ("drift in the machine's speed", f"±{profile.speed_spread:.0%}"),
    ]
    noise = Series("", list(range(len(profile.noise))), profile.noise)
    tables = [
        Table("A step takes", "simulated", steps)
        if profile.task == "generate"
        else encoder_table(machine, usual_lengths(machine)),
        Table(f"On {profile.error.steps:,} steps left out of the fit", "measured", errors),
    ]
    if guesses := profile.guesses:
        rows = [
            ("acceptance rate", f"{guesses.acceptance:.0%}"),
            ("steps with a guess", f"{guesses.coverage:.0%}"),
            ("time to make one", number(1000 * guesses.seconds, "ms")),
        ]
        tables.append(Table("Guesses on real text", "measured", rows))
    return Sheet(
        machine.name,
        {"basis": "measured", **profile.model_dump(exclude={"noise", "longer_noise"})},
        tables,
        charts=[
            Chart("Short steps, measured against fitted", "measured", "step", "ratio", [noise])
        ],
    )
