"""Everything that the dashboard shows, worked out and worded, so that the page only draws."""

from collections import Counter
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any

from headway.assembly.model import Model
from headway.core.errors import Limit
from headway.core.sequence import Tenant
from headway.core.sizes import format_size
from headway.scheduler.budget import DEFAULT_BUDGET
from headway.server.service import LocalService
from headway.web.dashboard.history import OTHERS, SECONDS, History, Second, Tally
from headway.web.dashboard.timeline import name_of, timeline
from headway.web.sheet import number

Json = dict[str, Any]
Reading = Callable[[Second], float | None]
Watch = Callable[[str], Awaitable[Json]]
"""Gives the snapshot of a replica by its name. A lone server has only itself to show."""

_RECENT_SECONDS = 3
_MOST_TENANTS = 8
_KINDS = ("full", "sliding", "recurrent")


def watch_local(service: LocalService) -> Watch:
    model = service.model
    model.engine.observers.append(history := History(model.engine))

    async def watch(replica: str) -> Json:
        return {"model": service.name} | snapshot(model, history, service.metrics.refusals())

    return watch


def snapshot(model: Model, history: History, refusals: dict[str, int]) -> Json:
    now = model.engine.clock()
    known = {second.number: second for second in list(history.seconds)}
    # The second in progress would show as a fall in every rate.
    window = [known.get(each) for each in range(int(now) - SECONDS, int(now))]
    seconds = [second for second in known.values() if second.number >= now - SECONDS]
    served: Counter[Tenant] = Counter()
    for second in seconds:
        served.update(dict(second.served))
    return {
        "failure": model.engine.failure and str(model.engine.failure),
        "limits": _limits(model, history, seconds, now),
        "throughput": number(window[-1].tokens if window[-1] else 0, "tokens/s"),
        "timeline": timeline(model.engine.scheduler, history, now),
        "charts": _charts(model, window),
        "tenants": _tenants(served),
        "refusals": [
            {"name": cause, "share": count / max(refusals.values()), "text": f"{count:,}"}
            for cause, count in Counter(refusals).most_common()
            if count
        ],
    }


def _limits(model: Model, history: History, seconds: list[Second], now: float) -> list[Json]:
    scheduler = model.engine.scheduler
    config, pool = scheduler.config, scheduler.cache.pool
    unit, running = model.footprint.unit(config.block_size), len(scheduler.running)
    waiting = len(scheduler.waiting) + len(scheduler.preempted)
    recent = [second for second in seconds if second.number >= now - _RECENT_SECONDS]
    gap = max((second.gap.worst for second in recent), default=0)
    budget = recent[-1].gap_budget if recent else config.itl_budget or DEFAULT_BUDGET
    binding = scheduler.binding
    if binding and 0 < config.max_queue <= waiting:
        binding = Limit.QUEUE
    elif history.last_refusal and history.last_refusal[0] >= now - _RECENT_SECONDS:
        binding = history.last_refusal[1]
    readings = {
        Limit.MEMORY: (
            pool.held / pool.size,
            format_size(pool.held * unit),
            f"of {format_size(pool.size * unit)} held",
        ),
        Limit.SLOTS: (running / config.slots, f"{running:,}", f"of {config.slots:,} in use"),
        Limit.QUEUE: (
            waiting / max(1, config.max_queue),
            f"{waiting:,}",
            f"of {config.max_queue:,} waiting",
        ),
        Limit.LATENCY: (
            gap / budget,
            number(1000 * gap, "ms"),
            f"worst gap, of {number(1000 * budget, 'ms')}",
        ),
    }
    return [
        {"name": name, "share": min(1, share), "value": value, "of": of, "binds": name is binding}
        for name, (share, value, of) in readings.items()
    ]


def _charts(model: Model, window: list[Second | None]) -> list[Json]:
    config = model.engine.scheduler.config
    seconds = list(filter(None, window))

    def line(name: str, colour: str, style: str, read: Reading, idle: float | None = None) -> Json:
        values = (read(second) if second else idle for second in window)
        points = [value and round(value, 2) for value in values]
        return {"name": name, "colour": colour, "style": style, "points": points}

    def budget(limit: float | None) -> list[Json]:
        return [line("budget", "limit", "dashes", lambda _: limit, limit)] if limit else []

    def latency(title: str, colour: str, name: str, budgets: list[Json]) -> Json:
        tally: Callable[[Second], Tally] = attrgetter(name)
        count = sum(tally(second).count for second in seconds)
        mean = 1000 * sum(tally(second).total for second in seconds) / count if count else None
        lines = [
            line("worst", "muted", "line", lambda s: 1000 * tally(s).worst or None),
            line("mean", colour, "line", lambda s: _mean(tally(s), 1000)),
        ]
        note = "mean" if budgets else "mean; no budget is set"
        return chart(title, number(mean, "ms"), note, lines + budgets)

    def chart(title: str, value: str, note: str, lines: list[Json]) -> Json:
        top = max((point or 0 for each in lines for point in each["points"]), default=0)
        return {"title": title, "value": value, "note": note, "lines": lines, "top": _ceiling(top)}

    def held(kind: int) -> Json:
        def stacked(second: Second) -> float:
            return 100 * sum(second.held[: kind + 1]) / config.pages

        return line(_KINDS[kind], _KINDS[kind], "area", stacked, 0)

    def hits(among: list[Second]) -> float | None:
        asked = sum(second.prompt_tokens for second in among)
        return 100 * sum(second.cached_tokens for second in among) / asked if asked else None

    last, usual_gap = window[-1] or Second(0, 0), 1000 * (config.itl_budget or DEFAULT_BUDGET)
    gap_budget = line("budget", "limit", "dashes", lambda s: 1000 * s.gap_budget, usual_gap)
    batch = line("requests in a step", "decode", "area", lambda s: _mean(s.batch), 0)
    return [
        latency("Queue time", "waiting", "queue", budget(1000 * (config.queue_timeout or 0))),
        latency("First token", "prefill", "first_token", budget(1000 * (config.ttft_budget or 0))),
        latency("Between tokens", "decode", "gap", [gap_budget]),
        chart(
            "Throughput",
            number(last.tokens, "tokens/s"),
            "now",
            [line("generated", "decode", "area", attrgetter("tokens"), 0)],
        ),
        chart("Batch size", number(_mean(last.batch) or 0), "now", [batch]),
        chart(
            "Pool in use",
            number(100 * sum(last.held) / config.pages, "%"),
            "now",
            [held(kind) for kind in (2, 1, 0) if config.costs[kind]],
        ),
        chart(
            "Cache hits",
            number(hits(seconds), "%"),
            "of prompt tokens",
            [line("found cached", "done", "line", lambda s: hits([s]))],
        ),
    ]


def _mean(tally: Tally, scale: float = 1) -> float | None:
    return scale * tally.total / tally.count if tally.count else None


def _ceiling(value: float) -> int:
    """A round number for the top of an axis, which halves to a whole one."""
    tops = (step * 10**power for power in range(12) for step in (2, 4, 6, 8, 10, 12, 16))
    return int(next(top for top in tops if top >= value))


def _tenants(served: Counter[Tenant]) -> list[Json]:
    total = served.total()
    served.pop(OTHERS, None)
    shown = dict(served.most_common(_MOST_TENANTS))
    shown[OTHERS] = total - sum(shown.values())
    return [
        {"name": name_of(tenant), "share": tokens / total, "text": f"{tokens / total:.0%}"}
        for tenant, tokens in shown.items()
        if tokens
    ]
