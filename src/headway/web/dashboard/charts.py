"""The last two minutes, by the second, as lines to draw."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from headway.models.footprint import Kind
from headway.scheduler.budget import DEFAULT_BUDGET
from headway.scheduler.config import SchedulerConfig
from headway.web.dashboard.history import Second, Tally
from headway.web.sheet import number

Json = dict[str, Any]
Reading = Callable[[Second], float | None]

_KINDS = ("full", "sliding", "recurrent")
_KIND_NAMES = ("full KV", "sliding KV", "recurrent")


def charts(config: SchedulerConfig, window: list[Second | None], is_encoder: bool) -> list[Json]:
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
        if name == "first_token" and (unserved := sum(s.no_token.count for s in seconds)):
            note = f"mean; {unserved:,} got none"
            lines.append(line("got none", "ink", "line", lambda s: 1000 * s.no_token.worst or None))
        return chart(title, number(mean, "ms"), note, lines + budgets)

    def chart(title: str, value: str, note: str, lines: list[Json]) -> Json:
        top = max((point or 0 for each in lines for point in each["points"]), default=0)
        return {"title": title, "value": value, "note": note, "lines": lines, "top": _ceiling(top)}

    def held(kind: int) -> Json:
        def stacked(second: Second) -> float:
            return 100 * sum(second.held[: kind + 1]) / config.pages

        return line(_KIND_NAMES[kind], _KINDS[kind], "area", stacked, 0)

    def hits(among: list[Second]) -> float | None:
        asked = sum(second.prompt_tokens for second in among)
        return 100 * sum(second.cached_tokens for second in among) / asked if asked else None

    last, usual_gap = window[-1] or Second(0, 0), 1000 * (config.itl_budget or DEFAULT_BUDGET)
    gap_budget = line("budget", "limit", "dashes", lambda s: 1000 * s.gap_budget, usual_gap)
    guessed = sum(second.guessed for second in seconds)
    batch = line("requests in a step", "decode", "area", lambda s: _mean(s.batch), 0)
    first, counted = ("Answer", "read") if is_encoder else ("First token", "generated")
    queue = latency("Queue time", "waiting", "queue", budget(1000 * (config.queue_timeout or 0)))
    wait = latency(first, "prefill", "first_token", budget(1000 * (config.ttft_budget or 0)))
    tokens = line(counted, "decode", "area", attrgetter("tokens"), 0)
    load = [
        chart("Throughput", number(last.tokens, "tokens/s"), "now", [tokens]),
        chart("Batch size", number(_mean(last.batch) or 0), "now", [batch]),
    ]
    if is_encoder:
        return [queue, wait, *load]
    return [
        queue,
        wait,
        latency("Between tokens", "decode", "gap", [gap_budget]),
        *load,
        chart(
            "Pool in use",
            number(100 * sum(last.held) / config.pages, "%"),
            "now",
            [held(kind) for kind in reversed(Kind) if config.costs.units(kind)],
        ),
        chart(
            "Cache hits",
            number(hits(seconds), "%"),
            "of prompt tokens",
            [line("found cached", "done", "line", lambda s: hits([s]))],
        ),
        chart(
            "Guesses",
            number(100 * sum(s.kept for s in seconds) / guessed if guessed else None, "%"),
            "kept",
            [
                line("guessed a second", "muted", "line", attrgetter("guessed"), 0),
                line("kept", "done", "line", attrgetter("kept"), 0),
            ],
        ),
    ]


def _mean(tally: Tally, scale: float = 1) -> float | None:
    return scale * tally.total / tally.count if tally.count else None


def _ceiling(value: float) -> int:
    """A round number for the top of an axis, which halves to a whole one."""
    tops = (step * 10**power for power in range(12) for step in (2, 4, 6, 8, 10, 12, 16))
    return int(next(top for top in tops if top >= value))
