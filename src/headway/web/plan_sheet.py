"""The results of `headway plan`."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict

from headway.core.errors import Limit
from headway.core.options import as_flags
from headway.planner.plan import Interval, Plan
from headway.planner.sharing import Share
from headway.scheduler.capacity import ATTAINMENT, Batch
from headway.simulator.machine import Machine
from headway.web.run_sheets import report_tables, sweep_parts
from headway.web.sharing_sheets import add_shares
from headway.web.sheet import Chart, Series, Sheet, Table, number
from headway.workloads.capacity import Sweep
from headway.workloads.report import Report


def _batch_sheet(
    title: str,
    basis: str,
    batch: Batch,
    binding: Limit,
    latencies: dict[int, float],
    budget_ms: float,
) -> Sheet:
    sizes = list(latencies)
    series = [
        Series("a step", sizes, list(latencies.values())),
        Series("the budget", sizes, [budget_ms] * len(sizes)),
    ]
    verdict = f"The most requests to run at once is {batch.size}. The limit is {binding}."
    if not batch.size and binding is Limit.LATENCY:
        verdict = f"Even one stream is too slow for a budget of {budget_ms:g} ms."
    elif not batch.size:
        verdict = f"Not even one request fits. The limit is {binding}."
    return Sheet(
        title,
        {"basis": basis, "batch_size": batch.size, "binding": binding, "limits": batch._asdict()},
        notes=[verdict],
        charts=[Chart("Time between tokens", basis, "batch size", "ms", series, "points")],
    )


def table_sheet(title: str, batch: Batch, latencies: dict[int, float], budget_ms: float) -> Sheet:
    sheet = _batch_sheet(title, "measured", batch, batch.binding, latencies, budget_ms)
    rows = [(f"within {budget_ms:g} ms", str(batch.latency)), ("in memory", str(batch.memory))]
    sheet.tables.append(Table("Requests at once", "measured, as given", rows))
    return sheet


def _interval(label: str, interval: Interval) -> tuple[str, str, str]:
    return label, number(interval.middle), f"{number(interval.low)} to {number(interval.high)}"


def plan_sheet(
    model: str,
    machine: Machine,
    plan: Plan,
    price: float | None = None,
    shares: Sequence[Share] = (),
) -> Sheet:
    """`price` is that of one device for an hour."""
    batch, budget, deployment = plan.batch, plan.options.itl_budget_ms or 0, plan.deployment
    sheet = _batch_sheet(machine.name, machine.basis, batch, plan.binding, plan.latencies, budget)
    others = [each.model for each in shares]
    command = shlex.join(["headway", "serve", model, *others, *as_flags(plan.options)])
    sheet.data["limits"]["queue"] = plan.queue
    sheet.data |= {
        "rate_req_s": plan.rate.middle,
        "rate_interval": [plan.rate.low, plan.rate.high],
        "users": plan.users.middle,
        "users_interval": [plan.users.low, plan.users.high],
        "replicas": deployment and deployment.replicas,
        "replicas_interval": deployment and [deployment.fewest, deployment.most],
        "serve_command": command if batch.size else None,
        "report": None,
    }
    if batch.size and machine.obstacles:
        sheet.notes.append(f"The simulation had these flags: {shlex.join(as_flags(plan.options))}")
    elif batch.size:
        sheet.command = command
    if plan.typical:
        _add_load(sheet, machine, plan, plan.typical)
    _add_cost(sheet, machine, plan, price)
    sheet.tables.append(_limits_table(machine, plan))
    if shares:
        add_shares(sheet, model, shares, machine.basis)
    sheet.mark(machine.doubts, machine.obstacles)
    return sheet


def _limits_table(machine: Machine, plan: Plan) -> Table:
    batch, waiting = plan.batch, f"{plan.queue:,} may wait"
    if plan.queue_within_budget is not None:
        waiting += f"; about {plan.queue_within_budget:,} can within the first-token budget"
    streams = f"{batch.latency:,} streams within {plan.options.itl_budget_ms or 0:g} ms"
    if plan.binding is Limit.LATENCY and batch.binding is not Limit.LATENCY:
        streams += ", but prompts take the time first"
    limits = {
        Limit.LATENCY: (streams, "simulated"),
        Limit.MEMORY: (f"{batch.memory:,} requests of this workload", "bound"),
        Limit.SLOTS: (f"{batch.slots:,} at once", "bound"),
        Limit.QUEUE: (waiting, "simulated"),
    }
    rows = [
        (name + " (reached first)" * (name is plan.binding), *row) for name, row in limits.items()
    ]
    return Table("The four limits of a replica", machine.basis, rows, ("limit", "allows", "basis"))


def _add_load(sheet: Sheet, machine: Machine, plan: Plan, typical: Sweep) -> None:
    wanted, deployment = plan.wanted, plan.deployment
    load = [
        _interval("requests/s on one replica", plan.rate),
        _interval("users on one replica", plan.users),
    ]
    if wanted:
        amount = f"{wanted.users:,} users" if wanted.users else number(wanted.rate, "requests/s")
        verdict = f"No number of replicas meets the budgets for {amount}."
        if deployment:
            span = f"{deployment.fewest} to {deployment.most or 'any number'}"
            load.append((f"replicas for {amount}", str(deployment.replicas), span))
            verdict = f"The fewest replicas for {amount} is {deployment.replicas}."
        sheet.notes.insert(0, verdict)
    title = f"Load at which {ATTAINMENT:.0%} meet both budgets"
    sheet.tables.append(Table(title, machine.basis, load, ("", "expected", "interval")))
    if report := deployment.trial.report if deployment else typical.trials.get(typical.capacity):
        sheet.data["report"] = asdict(report)
        title = "Each user of those replicas" if deployment else "Each user at that load"
        sheet.tables.append(report_tables(report, machine.basis)[1]._replace(title=title))
    table, charts = sweep_parts(typical, machine.basis)
    sheet.tables.append(table._replace(title="One replica, by offered load"))
    sheet.charts += charts
    if not plan.rate.middle:
        sheet.notes.append("Even a light load misses the budgets: see the table by offered load.")
    if plan.were_trials_too_short:
        sheet.notes.append(
            "Some trials ended before the conversations reached their full length. Check this "
            "plan with a long `headway simulate`."
        )


def _add_cost(sheet: Sheet, machine: Machine, plan: Plan, price: float | None) -> None:
    sheet.data |= {"cost_per_million_tokens": None, "cost_per_hour": None}
    if price is None or not plan.rate.middle:
        return
    hourly = price * (machine.hardware.cards if machine.hardware else 1)
    cost = hourly / (3600 * plan.rate.middle * plan.reply_tokens) * 1e6
    sheet.data["cost_per_million_tokens"] = cost
    rows = [("a million tokens of replies, at capacity", number(cost))]
    if plan.deployment:
        sheet.data["cost_per_hour"] = hourly * plan.deployment.replicas
        rows.append(("an hour of all the replicas", number(sheet.data["cost_per_hour"])))
    sheet.tables.append(Table("Cost, in the currency of --price", machine.basis, rows))


def verification_sheet(rate: float, report: Report) -> Sheet:
    held = report.attainment_of_stayers >= ATTAINMENT
    verdict = (
        f"The plan {'held' if held else 'did not hold'}: on the real server at {number(rate)} "
        f"requests/s, the low end, {report.attainment_of_stayers:.0%} met both budgets."
    )
    data = {"verification": {"basis": "measured", "rate": rate, "held": held, **asdict(report)}}
    return Sheet("One replica, on this machine", data, report_tables(report, "measured"), [verdict])
