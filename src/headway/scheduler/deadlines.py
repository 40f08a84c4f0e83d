"""When each sequence runs out of time."""

import heapq
from collections.abc import Iterator
from itertools import count

from headway.core.sequence import Sequence


class Deadlines:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Sequence]] = []
        self._ties = count()
        self._sweep_at = 64

    def add(self, sequence: Sequence, seconds: float | None) -> None:
        if seconds is None:
            return
        heapq.heappush(self._heap, (sequence.arrived_at + seconds, next(self._ties), sequence))
        if len(self._heap) > self._sweep_at:
            # A distant deadline would otherwise keep a finished sequence in memory.
            self._heap = sorted(entry for entry in self._heap if not entry[2].finish)
            self._sweep_at = 2 * len(self._heap) + 64

    def overdue(self, now: float) -> Iterator[Sequence]:
        while self._heap and self._heap[0][0] <= now:
            sequence = heapq.heappop(self._heap)[2]
            if not sequence.finish:
                yield sequence
