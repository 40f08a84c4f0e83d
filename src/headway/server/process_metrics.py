"""The metrics of a process as a whole: its memory, its capacity, and which models it has loaded."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain

from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from headway.engine.headroom import HeadroomMeter
from headway.loader.together import Models
from headway.server.metrics import RefusalCounter


def merged(collections: Iterable[list[Metric]]) -> list[Metric]:
    """A metric may be listed only once, with the samples of every model."""
    by_name: dict[str, Metric] = {}
    for family in chain.from_iterable(collections):
        if by_name.setdefault(family.name, family) is not family:
            by_name[family.name].samples += family.samples
    return list(by_name.values())


class ProcessMetrics:
    def __init__(self, models: Models, headrooms: Mapping[str, HeadroomMeter]) -> None:
        self._models, self._headrooms = models, headrooms
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.refusals = RefusalCounter(
            "headway:refusals", "Requests refused or timed out.", self._registry
        )
        if not (residents := models.residents):
            return
        gauge = partial(Gauge, registry=self._registry)
        gauge("headway:memory_budget_bytes", "For the models and their pool.").set(residents.budget)
        taken = gauge("headway:memory_taken_bytes", "By loaded models and the pool's pages.")
        taken.set_function(lambda: residents.taken)
        used = gauge("headway:machine_capacity_used_ratio", "All the models' recent traffic.")
        used.set_function(self.capacity_used)
        self._loaded = gauge("headway:model_loaded", "1 if it is in memory.", ["model_name"])

    def capacity_used(self) -> float:
        """Of the busiest device. Its models take turns, so their shares add up."""
        used = {
            model.engine: self._headrooms[name].read().used
            for name, model in self._models.by_name.items()
        }
        return max(sum(used[engine] for engine in each.engines) for each in self._models.devices)

    def collect(self) -> list[Metric]:
        loads = CounterMetricFamily("headway:model_loads", "Times loaded.", labels=["model_name"])
        for name in self._models.by_name:
            if resident := self._models.resident(name):
                self._loaded.labels(name).set(resident.is_loaded)
                loads.add_metric([name], resident.loads)
        return [*self._registry.collect(), *([loads] if loads.samples else [])]
