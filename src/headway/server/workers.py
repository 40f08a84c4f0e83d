"""Threads for slow work outside the step, such as reading a prompt or compiling a grammar.

Each level has one thread and a limit on the time of a job. A job that passes the limit starts again
on the next level, so short jobs never wait for long ones, and the longest run one at a time, which
bounds their memory. Within a level, keys take turns, and so do the users of each key.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from headway.core.cancellation import Cancelled, checked_by
from headway.core.errors import InvalidRequest
from headway.core.request import Tenant

T = TypeVar("T")


class Level(NamedTuple):
    size: float
    """The largest input that starts here, in bytes."""
    seconds: float
    """Of processor time."""


class _OutOfTime(Cancelled):
    pass


class _RoundRobin:
    """A lock that goes to each waiting key in turn, and within that, to each of its users."""

    def __init__(self) -> None:
        self._locked = False
        self._waiting: dict[str, dict[str, deque[asyncio.Future[None]]]] = {}

    @asynccontextmanager
    async def turn(self, tenant: Tenant) -> AsyncIterator[None]:
        if self._locked:
            await self._wait(tenant)
        self._locked = True
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, tenant: Tenant) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant.key, {}).setdefault(tenant.user, deque()).append(granted)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        while self._waiting:
            users = self._waiting.pop(key := next(iter(self._waiting)))
            queue = users.pop(user := next(iter(users)))
            granted = queue.popleft()
            if queue:
                users[user] = queue
            if users:
                self._waiting[key] = users
            if not granted.cancelled():
                granted.set_result(None)
                return
        self._locked = False


class _Worker:
    def __init__(self, name: str, level: Level) -> None:
        self.level = level
        self._thread = ThreadPoolExecutor(1, name)
        self._turns = _RoundRobin()

    async def run(self, job: Callable[[], T], tenant: Tenant) -> T:
        abandoned = False

        def attempt() -> T:
            started, elsewhere = time.thread_time(), 0.0

            def check(seconds_elsewhere: float) -> None:
                nonlocal elsewhere
                elsewhere += seconds_elsewhere
                if abandoned:
                    raise Cancelled
                if time.thread_time() - started + elsewhere > self.level.seconds:
                    raise _OutOfTime

            with checked_by(check):
                return job()

        async with self._turns.turn(tenant):
            try:
                return await asyncio.wrap_future(self._thread.submit(attempt))
            finally:
                abandoned = True


class Workers:
    def __init__(self, name: str, *levels: Level) -> None:
        self._workers = [_Worker(name, level) for level in levels]

    async def run(self, job: Callable[[], T], tenant: Tenant, size: int) -> T:
        """The job may be run more than once. Cancelling the call ends it at its next checkpoint."""
        for worker in self._workers:
            if size <= worker.level.size:
                try:
                    return await worker.run(job, tenant)
                except _OutOfTime:
                    continue
        seconds = self._workers[-1].level.seconds
        raise InvalidRequest(f"The request is too complex: preparing it took over {seconds:g} s.")
