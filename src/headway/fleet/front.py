"""The fleet as the server's routes and the dashboard see it. All text is handled here."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from headway.core.errors import EngineError, HeadwayError, KeyLimitReached
from headway.core.sequence import Sequence
from headway.fleet.dispatch import Dispatcher
from headway.fleet.file import Fleet
from headway.fleet.roster import Roster
from headway.fleet.view import FleetView
from headway.frontend.encoder import EncoderFrontend
from headway.frontend.frontend import Frontend
from headway.server.bodies import with_aliases
from headway.server.errors import cause_of
from headway.server.keys import Keys
from headway.server.metrics import RefusalCounter
from headway.server.process_metrics import merged
from headway.web.site import create_site

Handles = Mapping[str, DeploymentHandle[Any]]


def create_front(fleet: Fleet, handles: Handles, keys: Keys, origins: Iterable[str]) -> ASGIApp:
    front = Front(fleet, handles)
    return create_site(front, keys, list(origins), front.view)


class Front:
    def __init__(self, fleet: Fleet, handles: Handles) -> None:
        self.models: dict[str, Frontend | EncoderFrontend] = {}
        self.catalogue: dict[str, Frontend | EncoderFrontend] = {}
        self._aliases = {alias: each.name for each in fleet.models for alias in each.aliases}
        self._restart_wait = fleet.restart_wait
        timeouts = [entry.options.request_timeout for entry in fleet.models]
        self.request_timeout = max(filter(None, timeouts)) if all(timeouts) else None
        self._rosters = {name: Roster(handle, fleet.routing) for name, handle in handles.items()}
        self._dispatchers: dict[str, Dispatcher] = {}
        self._registry = CollectorRegistry()
        self._replicas = Gauge(
            "headway:fleet_replicas",
            "Replicas that are up.",
            ["model_name"],
            registry=self._registry,
        )
        self._moves = Counter(
            "headway:fleet_moves",
            "Requests taken back from a replica.",
            ["model_name", "cause"],
            registry=self._registry,
        )
        self._refusals = RefusalCounter(
            "headway:fleet_refusals", "Refusals that reached a client.", self._registry
        )
        self.view = FleetView(self._rosters, self.models, self._refusals.totals)

    @property
    def failure(self) -> HeadwayError | None:
        down = [name for name, roster in self._rosters.items() if not roster.router.replicas]
        return EngineError(f"No replica is up for {', '.join(down)}.") if down else None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for name, roster in self._rosters.items():
            # From a replica, since this machine need not have the model's files.
            model = self.models[name] = await roster.handle.frontend.remote()
            if isinstance(model, Frontend):
                model.guides.prepare()
            counts = partial(self._count_move, name), partial(self._count_refused, name)
            self._dispatchers[name] = Dispatcher(model, roster, self._restart_wait, *counts)
            await roster.refresh()
        self.catalogue.update(with_aliases(self.models, self._aliases))
        polls = [asyncio.create_task(roster.keep_fresh()) for roster in self._rosters.values()]
        try:
            yield
        finally:
            for poll in polls:
                poll.cancel()

    def generator(self, name: str) -> Dispatcher:
        return self._dispatchers[name]

    def is_loaded(self, name: str) -> bool:
        return bool(self._rosters[name].router.replicas)

    def count_refusal(self, cause: str) -> None:
        self._refusals.add("", cause)

    async def collect_metrics(self) -> list[Metric]:
        asked = (roster.ask_all("metrics") for roster in self._rosters.values())
        families = merged(chain.from_iterable(await asyncio.gather(*asked)))
        for name, roster in self._rosters.items():
            self._replicas.labels(name).set(len(roster.router.replicas))
        return [*families, *self._registry.collect()]

    def _count_move(self, model: str, cause: str) -> None:
        self._moves.labels(model, cause).inc()

    def _count_refused(self, model: str, sequence: Sequence, error: HeadwayError) -> None:
        self._refusals.add(model, cause_of(error))
        # Any other is on the timeline of the replica that gave it.
        if isinstance(error, KeyLimitReached | EngineError):
            self.view.refused.add(sequence.tenant, error, sequence.id, sequence.prompt_length)
