"""Applies changes to files, such as keys and certificates, while the server runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from prometheus_client import Gauge

from headway.core.errors import OptionError

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5

RELOAD_FAILED = Gauge(
    "headway:reload_failed", "1 while a changed file cannot be used.", ["file"], registry=None
)


class Reloader:
    """It polls, since bind mounts, swapped links and network disks do not all send events."""

    def __init__(self, name: str, paths: Sequence[Path], load: Callable[[], None]) -> None:
        """`load` is called at once. If it raises, it must have changed nothing."""
        self._name, self._load = name, load
        # A pipe can be read only once.
        self._paths = paths if all(path.is_file() for path in paths) else ()
        self._loaded = self._read()
        # The loop's own threads may all be waiting for the network.
        self._thread = ThreadPoolExecutor(1, "reload")
        load()
        if paths and not self._paths:
            logger.info("The %s will not be reloaded, since that needs regular files", name)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        polling = asyncio.create_task(self._poll())
        try:
            yield
        finally:
            polling.cancel()

    async def _poll(self) -> None:
        if not self._paths:
            return
        loop = asyncio.get_running_loop()
        failed, seen = RELOAD_FAILED.labels(self._name), self._loaded
        while True:
            await asyncio.sleep(POLL_SECONDS)
            earlier, seen = seen, await loop.run_in_executor(self._thread, self._read)
            # Half of a file may be valid, so a change must first have settled.
            if seen == self._loaded or seen != earlier:
                continue
            self._loaded = seen
            try:
                await loop.run_in_executor(self._thread, self._load)
            except Exception as error:
                failed.set(1)
                # Another error's message might quote a key.
                cause = error if isinstance(error, OptionError) else type(error).__name__
                logger.error("Keeping the old %s: %s", self._name, cause)
            else:
                failed.set(0)
                logger.info("Reloaded the %s from %s", self._name, self._paths[0])

    def _read(self) -> list[bytes] | None:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError:
            return None
