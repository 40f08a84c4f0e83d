"""A model as planning sees it: bytes to hold, bytes to read and arithmetic to do."""

from dataclasses import dataclass

from headway.models.footprint import Footprint
from headway.models.parameters import Parameters
from headway.models.pooling import Task
from headway.scheduler.cost import Work


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str
    footprint: Footprint
    max_context: int | None
    weight_bytes: int
    weights_from: str
    parameters: Parameters | None = None
    expert_bytes: float = 0
    unread_bytes: float = 0
    task: Task = "generate"
    layers: int = 0
    width: int = 0
    doubts: tuple[str, ...] = ()
    """Why the figures are a guess, if they are."""
    obstacles: tuple[str, ...] = ()
    """Why Headway could not serve it on the device that it was sized for."""

    def bytes_read(self, work: Work) -> float:
        weights = self.weight_bytes - self.unread_bytes
        if self.parameters:
            weights -= self.expert_bytes * (1 - self.parameters.experts_touched(work.tokens))
        requests = max(1, work.outputs)
        return weights + requests * self.footprint.held(work.context // requests).total

    def operations(self, work: Work) -> float | None:
        if not (counts := self.parameters):
            return None
        pairs = work.context + work.pairs
        return (
            2 * (work.tokens * counts.per_token + work.outputs * counts.head)
            + pairs * counts.full_pair_operations
            + min(pairs, work.tokens * self.footprint.window) * counts.sliding_pair_operations
        )
