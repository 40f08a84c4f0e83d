"""Takes a request from its body to its sequences, off the event loop and within its timeout."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from headway.core.errors import RequestTimeout
from headway.frontend.frontend import Frontend
from headway.images.sources import is_data_url
from headway.server.keys import Caller
from headway.server.protocols.encoding import Encoding
from headway.server.protocols.exchange import Exchange
from headway.server.upload import FieldFilter, Upload
from headway.server.workers import Level, Workers
from headway.text.chat.turn import Turn
from headway.text.grammars.check import GrammarChecker

MAX_PREPARING_SECONDS = 30

_SMALL_BYTES = 2**14

T = TypeVar("T")
Asked = Exchange[Any] | Encoding[Any]


class PreparationTimeout(RequestTimeout):
    """A request ran out of time before any engine knew of it."""


@dataclass(frozen=True)
class Arrival:
    """What is known of a request before it is parsed."""

    caller: Caller
    size: int
    user: str = ""
    timeout: float | None = None
    at: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.at


class Preparer:
    """Text, images and grammars have workers of their own, so that none waits for another."""

    def __init__(
        self, used_fields: Mapping[str, Iterable[str]], request_timeout: float | None = None
    ) -> None:
        """`used_fields` are those that the route at each path reads."""
        self._filters = {path: FieldFilter(names) for path, names in used_fields.items()}
        self._request_timeout = request_timeout
        self._bodies = Workers("bodies", Level(math.inf, math.inf))
        self._text = Workers(
            "text",
            Level(_SMALL_BYTES, 0.05),
            Level(2**19, 1.5),
            Level(math.inf, MAX_PREPARING_SECONDS),
        )
        self._images = Workers("images", Level(2**21, 2), Level(math.inf, MAX_PREPARING_SECONDS))
        # The checker has limits of its own.
        self._grammars = Workers("grammars", Level(_SMALL_BYTES, 0.1), Level(math.inf, math.inf))
        self._checker = GrammarChecker()

    def close(self) -> None:
        self._checker.close()

    async def open(self, upload: Upload, caller: Caller) -> Arrival:
        """Decompresses a body, and drops the fields that its route does not use."""
        arrived, used = time.monotonic(), self._filters[upload.path]
        if upload.size <= _SMALL_BYTES and not upload.encoding:
            upload.keep_only(used)
        else:
            await self._bodies.run(lambda: upload.keep_only(used), caller.tenant(""), upload.size)
        timeout = min(filter(None, (upload.timeout, self._request_timeout)), default=None)
        return Arrival(caller, upload.size, upload.user, timeout, arrived)

    async def run(self, job: Callable[[], T], arrival: Arrival) -> T:
        """For work on text. The job may be run more than once."""
        return await _run_in_time(self._text, job, arrival, arrival.size)

    async def run_on_images(
        self, model: Frontend, turn: Turn, job: Callable[[list[bytes]], T], arrival: Arrival
    ) -> T:
        """The job is given each image's file. No worker waits for the network."""
        if all(map(is_data_url, turn.images)):
            size = arrival.size
            return await _run_in_time(
                self._images, lambda: job(model.read_images(turn)), arrival, size
            )
        async with _in_time(arrival):
            files = await asyncio.to_thread(model.read_images, turn)
        return await _run_in_time(self._images, lambda: job(files), arrival, sum(map(len, files)))

    async def prepare(self, make: Callable[[], Asked], arrival: Arrival) -> Asked:
        """Gives a request that is ready for an engine."""
        exchange = await self.run(lambda: make().prepare(), arrival)
        if isinstance(exchange, Encoding):
            exchange.make_sequence(arrival.caller, arrival.timeout, arrival.elapsed)
            return exchange
        if turn := exchange.turn_with_images:
            await self.run_on_images(exchange.model, turn, exchange.take_images, arrival)
        guide = None
        if grammar := exchange.grammar:
            guide = await _run_in_time(
                self._grammars,
                lambda: exchange.model.guides.compile(self._checker.check(grammar)),
                arrival,
                len(grammar.source),
            )
        exchange.make_sequences(arrival.caller, guide, arrival.timeout, arrival.elapsed)
        return exchange


async def _run_in_time(workers: Workers, job: Callable[[], T], arrival: Arrival, size: int) -> T:
    async with _in_time(arrival):
        return await workers.run(job, arrival.caller.tenant(arrival.user), size)


@asynccontextmanager
async def _in_time(arrival: Arrival) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(arrival.timeout and arrival.timeout - arrival.elapsed):
            yield
    except TimeoutError:
        message = f"The request ran past its timeout of {arrival.timeout:g} s."
        raise PreparationTimeout(message) from None
