"""Everything that the dashboard shows, worked out and worded, so that the page only draws."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

from headway.core.request import Tenant
from headway.core.sizes import format_size
from headway.loader.model import Running
from headway.server.bodies import Catalogue, takes_images
from headway.server.service import LocalService
from headway.web.dashboard.charts import charts
from headway.web.dashboard.history import OTHERS, SECONDS, History, Second
from headway.web.dashboard.limits import headroom, limits, machine_headroom, stall
from headway.web.dashboard.refusals import RecentRefusals
from headway.web.dashboard.timeline import empty_timeline, name_of, timeline, with_refusals
from headway.web.sheet import number

Json = dict[str, Any]

_MOST_TENANTS = 8


class Watch(Protocol):
    refused: RecentRefusals
    """Where to note a request that no engine saw."""

    async def __call__(self, replica: str, /) -> Json:
        """The snapshot of a replica, by its name. A lone server has only itself to show."""


class LocalWatch:
    """With several models, it shows one in full and a line about each."""

    def __init__(self, service: LocalService) -> None:
        self._service, self._names = service, list(service.models)
        self._histories = {name: History(each.engine) for name, each in service.models.items()}
        for name, model in service.models.items():
            model.engine.observers.append(self._histories[name])
        is_alone = len(self._names) == 1
        self.refused = self._histories[self._names[0]].refused if is_alone else RecentRefusals()

    async def __call__(self, replica: str, /) -> Json:
        service = self._service
        links = {str(number): name for number, name in enumerate(self._names, 1)}
        shown = links.get(replica, self._names[0])
        refusals = Counter(service.metrics[shown].refusals()) + service.process.refusals.totals
        whole = snapshot(service.models[shown], self._histories[shown], refusals)
        whole |= {"model": shown, "headroom": [headroom(service.headrooms[shown].read())]}
        whole |= chat_box(service.models, shown)
        if len(links) == 1:
            return whole
        whole["headroom"].append(machine_headroom(service.process.capacity_used(), service.all))
        return whole | {
            "models": [
                self._row(name, link) | {"shown": name == shown} for link, name in links.items()
            ],
            "timeline": with_refusals(whole["timeline"], self.refused, time.monotonic()),
        }

    def _row(self, name: str, link: str) -> Json:
        model, history = self._service.models[name], self._histories[name]
        now = model.engine.clock()
        place = "in memory" if self._service.is_loaded(name) else "on disk"
        return {
            "model": name,
            "link": link,
            "task": model.task,
            "place": f"{format_size(model.weight_bytes)} {place}",
            "limits": limits(model, history, now),
            "throughput": _throughput(history.window(now)),
        }


def chat_box(models: Catalogue, shown: str) -> Json:
    """The model that the page's chat box talks to, and whether that takes images."""
    able = [name for name, model in models.items() if model.task == "generate"]
    name = shown if shown in able else next(iter(able), None)
    return {"chat_model": name, "chat_sees": bool(name and takes_images({name: models[name]}))}


def _throughput(window: list[Second | None]) -> str:
    return number(window[-1].tokens if window[-1] else 0, "tokens/s")


def snapshot(model: Running, history: History, refusals: Mapping[str, int]) -> Json:
    engine, now = model.engine, model.engine.clock()
    window = history.window(now)
    served: Counter[Tenant] = Counter()
    for second in list(history.seconds):
        if second.number >= now - SECONDS:
            served.update(dict(second.served))
    return {
        "failure": engine.failure and str(engine.failure),
        "warning": stall(engine, history, now),
        "limits": limits(model, history, now),
        "throughput": _throughput(window),
        "timeline": timeline(engine.scheduler, history, now),
        "charts": charts(engine.scheduler.config, window, model.program.is_encoder),
        "tenants": _tenants(served),
        "refusals": refusal_shares(refusals),
    }


def no_snapshot(model: str, failure: str) -> Json:
    """Stands in for that of a replica that does not answer."""
    parts: Json = {name: [] for name in ("headroom", "limits", "charts", "tenants", "refusals")}
    return parts | {
        "model": model,
        "failure": failure,
        "warning": None,
        "timeline": empty_timeline(),
    }


def refusal_shares(refusals: Mapping[str, int]) -> list[Json]:
    return [
        {"name": cause, "share": count / max(refusals.values()), "text": f"{count:,}"}
        for cause, count in Counter(refusals).most_common()
    ]


def _tenants(served: Counter[Tenant]) -> list[Json]:
    total = served.total()
    served.pop(OTHERS, None)
    shown = dict(served.most_common(_MOST_TENANTS))
    shown[OTHERS] = total - sum(shown.values())
    return [
        {"name": name_of(tenant), "share": tokens / total, "text": _percent(tokens / total)}
        for tenant, tokens in shown.items()
        if tokens
    ]


def _percent(share: float) -> str:
    return "<1%" if share < 0.01 else f"{share:.0%}"
