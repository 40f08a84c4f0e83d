"""The steps that a device has been given and whose results are unread, and when it ran each."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from statistics import median

from headway.core.step import AsyncExecutor, Clock, StepResult
from headway.engine.events import ScheduledStep

# A wait that is a smaller share of a step than this may be only the time to copy its result.
_LEAST_WAIT = 0.1
_PAUSES_KEPT = 9


class Launches:
    def __init__(self, executor: AsyncExecutor, clock: Clock) -> None:
        self._executor, self._clock = executor, clock
        self._unread: deque[tuple[ScheduledStep, Callable[[], StepResult]]] = deque()
        self._pauses = deque([1e-4], _PAUSES_KEPT)
        self._read_at: float | None = None
        # The oldest step counts as running at least until this moment.
        self._earliest_end = 0.0

    @property
    def oldest(self) -> ScheduledStep | None:
        return self._unread[0][0] if self._unread else None

    @property
    def pause(self) -> float:
        """The engine's own seconds between two steps, for which a device idles without overlap."""
        return median(self._pauses)

    def launch(self, step: ScheduledStep) -> None:
        if self._read_at is not None:
            self._pauses.append(step.started_at - step.drafting - self._read_at)
            self._read_at = None
        self._unread.append((step, self._executor.launch(step.input)))
        if len(self._unread) == 1:
            self._earliest_end = self._clock()

    def read(self) -> tuple[ScheduledStep, StepResult, float]:
        """Waits for the oldest step, and returns it with its result and the moment of its end."""
        step, wait = self._unread.popleft()
        asked_at = self._clock()
        result = wait()
        ended_at = now = self._clock()
        if now - asked_at < _LEAST_WAIT * (now - step.started_at):
            # It ended while the engine was busy, perhaps with a slow launch that is not its cost.
            ended_at = min(now, max(self._earliest_end, step.started_at + step.predicted))
        self._read_at = self._earliest_end = now
        if self._unread:
            following, wait = self._unread[0]
            queued = max(0.0, ended_at - following.started_at)
            started_at = following.started_at + queued
            self._unread[0] = following._replace(started_at=started_at, queued=queued), wait
        return step, result, ended_at

    def discard(self) -> None:
        """After a failure, which is the one to report."""
        while self._unread:
            with suppress(Exception):
                self._unread.popleft()[1]()
