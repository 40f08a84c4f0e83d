"""A step's work, critical path and joins, and from them the least time that N cores could take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Stage(NamedTuple):
    name: str
    serial: float
    """The seconds that one thread spends while the others wait."""
    jobs: list[list[float]]
    """The seconds of each task of each job. All the threads join after a job."""

    @property
    def work(self) -> float:
        return self.serial + sum(map(sum, self.jobs))

    @property
    def critical_path(self) -> float:
        return self.serial + sum(map(max, self.jobs))

    def least_seconds(self, cores: int) -> float:
        """A bound: it has cores that share no bandwidth, and joins that cost nothing."""
        return self.serial + sum(_least_seconds(tasks, cores) for tasks in self.jobs)


def median_stages(traces: Sequence[list[Stage]]) -> list[Stage]:
    """Of several traces of one step, task by task, so that no interruption counts as a task."""
    return [
        Stage(
            same[0].name,
            float(np.median([stage.serial for stage in same])),
            list(map(_median_job, zip(*(stage.jobs for stage in same), strict=True))),
        )
        for same in zip(*traces, strict=True)
    ]


def _median_job(jobs: Sequence[list[float]]) -> list[float]:
    if len(set(map(len, jobs))) == 1:
        return list(map(float, np.median(jobs, 0)))
    # Recurrent state moves on with each step, and so may the experts that rows choose.
    return sorted(jobs, key=sum)[len(jobs) // 2]


def _least_seconds(tasks: list[float], cores: int) -> float:
    """Among the k × cores + 1 longest tasks, some core must do k + 1."""
    longest = sorted(tasks, reverse=True)
    crowded = (
        sum(longest[last - k : last + 1]) for k, last in enumerate(range(0, len(longest), cores))
    )
    return max(sum(tasks) / cores, *crowded)
