"""What stands behind the routes: the models of this process, or a fleet."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from typing import Protocol

from prometheus_client import Metric

from headway.core.errors import HeadwayError
from headway.engine.headroom import HeadroomMeter
from headway.loader.model import Model
from headway.loader.together import Models
from headway.server.bodies import Catalogue, with_aliases
from headway.server.gateway import Bridge, Gateway, Generator
from headway.server.metrics import Metrics
from headway.server.process_metrics import ProcessMetrics, merged


class Service(Protocol):
    @property
    def models(self) -> Catalogue:
        """Each under its first name."""

    @property
    def catalogue(self) -> Catalogue:
        """Each under all its names."""

    @property
    def failure(self) -> HeadwayError | None: ...

    @property
    def request_timeout(self) -> float | None:
        """The longest that any of its models lets a request take."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """The rest is used inside this, on its event loop."""

    def generator(self, name: str) -> Generator: ...

    def is_loaded(self, name: str) -> bool: ...

    def count_refusal(self, cause: str) -> None: ...

    async def collect_metrics(self) -> list[Metric]: ...


class LocalService:
    def __init__(self, models: Models) -> None:
        self.all, self.models = models, models.by_name
        self.catalogue = with_aliases(self.models, models.aliases)
        timeouts = [each.engine.scheduler.config.request_timeout for each in self.models.values()]
        self.request_timeout = max(filter(None, timeouts)) if all(timeouts) else None
        self.headrooms = {name: HeadroomMeter(each.engine) for name, each in self.models.items()}
        self.metrics: dict[str, Metrics] = {}
        for name, model in self.models.items():
            self.metrics[name] = Metrics(model, name, self.headrooms[name])
            model.engine.observers += [self.metrics[name], self.headrooms[name]]
            if isinstance(model, Model):
                model.guides.prepare()
        self.process = ProcessMetrics(models, self.headrooms)
        self._gateways: dict[str, Gateway] = {}

    @property
    def failure(self) -> HeadwayError | None:
        return next(filter(None, (each.engine.failure for each in self.models.values())), None)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with ExitStack() as stack:
            for device in self.all.devices:
                bridge = stack.enter_context(closing(Bridge(*device)))
                for name, model in self.models.items():
                    if model.engine in device.engines:
                        self._gateways[name] = Gateway(model, bridge)
            yield

    def generator(self, name: str) -> Generator:
        return self._gateways[name]

    def is_loaded(self, name: str) -> bool:
        resident = self.all.resident(name)
        return not resident or resident.is_loaded

    def count_refusal(self, cause: str) -> None:
        """For one that no engine saw. Among several models, it is not known whose it is."""
        if len(self.metrics) > 1:
            self.process.refusals.add("", cause)
        else:
            next(iter(self.metrics.values())).count_refusal(cause)

    async def collect_metrics(self) -> list[Metric]:
        return merged([*(each.collect() for each in self.metrics.values()), self.process.collect()])
