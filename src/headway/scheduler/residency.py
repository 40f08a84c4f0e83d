"""Which models are in memory together, within one budget. Sizes are in bytes."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Needs:
    """What a model takes while it is loaded."""

    weights: int
    working: int
    """Its steps' buffers, and the cache of any model that guesses for it."""
    least_pool: int = 0
    """The shared pool must hold at least this: one request of its longest context."""
    most_pool: int = 0
    """The most that its slots could use."""

    @property
    def fixed(self) -> int:
        return self.weights + self.working


def least_memory(models: Collection[Needs]) -> int:
    least_pool = max((each.least_pool for each in models), default=0)
    return sum(each.fixed for each in models) + least_pool


def pool_size(models: Collection[Needs], budget: int) -> int:
    left = budget - sum(each.fixed for each in models)
    return min(left, sum(each.most_pool for each in models))


def must_leave(wanted: Needs, loaded: list[Needs], budget: int) -> list[Needs]:
    """`loaded` starts with the model that is best spared. From its end, each stays if it fits."""
    staying = [wanted]
    for each in reversed(loaded):
        if least_memory([*staying, each]) <= budget:
            staying.append(each)
    return [each for each in loaded if each not in staying]
