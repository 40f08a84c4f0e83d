"""The fleet as the server's routes and the dashboard see it. All text is handled here."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from headway.assembly.frontend import Frontend
from headway.core.errors import EngineError, HeadwayError
from headway.fleet.dispatch import Dispatcher
from headway.fleet.file import Fleet
from headway.fleet.roster import Roster
from headway.server.keys import Keys
from headway.web.site import create_site

Handles = Mapping[str, DeploymentHandle[Any]]


def create_front(fleet: Fleet, handles: Handles, keys: Keys, origins: Sequence[str]) -> ASGIApp:
    front = Front(fleet, handles)
    return create_site(front, keys, origins, front.watch)


class Front:
    def __init__(self, fleet: Fleet, handles: Handles) -> None:
        self.models: dict[str, Frontend] = {}
        self._restart_wait = fleet.restart_wait
        self._rosters = {name: Roster(handle, fleet.routing) for name, handle in handles.items()}
        self._dispatchers: dict[str, Dispatcher] = {}
        self._registry = CollectorRegistry()
        self._replicas = Gauge(
            "headway:fleet_replicas",
            "Replicas that are up.",
            ["model_name"],
            registry=self._registry,
        )
        self._moves = self._counter("headway:fleet_moves", "Requests taken back from a replica.")
        self._refusals = self._counter("headway:fleet_refusals", "Refusals that reached a client.")

    @property
    def failure(self) -> HeadwayError | None:
        down = [name for name, roster in self._rosters.items() if not roster.router.replicas]
        return EngineError(f"No replica is up for {', '.join(down)}.") if down else None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for name, roster in self._rosters.items():
            # From a replica, since this machine need not have the model's files.
            model = self.models[name] = await roster.handle.frontend.remote()
            model.guides.prepare()
            counts = (partial(_count, each, name) for each in (self._moves, self._refusals))
            self._dispatchers[name] = Dispatcher(model, roster, self._restart_wait, *counts)
            await roster.refresh()
        polls = [asyncio.create_task(roster.keep_fresh()) for roster in self._rosters.values()]
        try:
            yield
        finally:
            for poll in polls:
                poll.cancel()

    def generator(self, name: str) -> Dispatcher:
        return self._dispatchers[name]

    def count_refusal(self, cause: str) -> None:
        _count(self._refusals, "", cause)

    async def collect_metrics(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for families in await self._ask_all("metrics"):
            for family in families:
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        for name, roster in self._rosters.items():
            self._replicas.labels(name).set(len(roster.router.replicas))
        return [*merged.values(), *self._registry.collect()]

    async def watch(self, replica: str) -> dict[str, Any]:
        """One replica's snapshot, with a line about each of the others."""
        up = [name for roster in self._rosters.values() for name in sorted(roster.router.replicas)]
        shown = replica if replica in up else next(iter(up), "")
        answers = await self._ask_all("snapshot", shown)
        whole = next((answer["whole"] for answer in answers if answer["whole"]), None)
        if whole is None:
            raise self.failure or EngineError(f"Replica {shown} does not answer.")
        order = list(self._rosters)
        rows = [answer["summary"] | {"shown": bool(answer["whole"])} for answer in answers]
        rows.sort(key=lambda row: (order.index(row["model"]), row["replica"]))
        return {**whole, "fleet": rows, "failure": whole["failure"] or str(self.failure or "")}

    async def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        asked = (roster.ask_all(method, *arguments) for roster in self._rosters.values())
        return [answer for answers in await asyncio.gather(*asked) for answer in answers]

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(name, text, ["model_name", "cause"], registry=self._registry)


def _count(counter: Counter, model: str, cause: str) -> None:
    counter.labels(model, cause).inc()
