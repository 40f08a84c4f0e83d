"""Steps a device's engines in the background, and notices when they die or hang."""

import logging
import threading
from collections.abc import Callable

from headway.core.errors import EngineError
from headway.engine.engine import Engine
from headway.engine.events import ScheduledStep

logger = logging.getLogger(__name__)

STUCK_SECONDS = 30.0
STUCK_MULTIPLE = 20


class EngineThread:
    def __init__(self, engines: list[Engine], step: Callable[[], bool]) -> None:
        """`step` does some of their work, and returns whether there was any."""
        self._engines, self._step = engines, step
        self._wake = threading.Event()
        self._stopping = False
        self._suspect: ScheduledStep | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        if not self._has_failed:
            self._thread.join(STUCK_SECONDS)

    def check_progress(self) -> None:
        """Fails the engines if one step is overdue at two checks in a row.

        One check is not enough: the whole process may just have been paused.
        """
        for engine in self._engines:
            step = engine.current_step
            if step is None or engine.failure:
                continue
            elapsed = engine.clock() - step.started_at
            if elapsed < max(STUCK_SECONDS, STUCK_MULTIPLE * step.predicted):
                continue
            if step is self._suspect:
                logger.error("The engine is stuck: a step has run for %.0f s", elapsed)
                self._fail("The engine is stuck. Restart the server.")
            self._suspect = step
            return

    @property
    def _has_failed(self) -> bool:
        return any(engine.failure for engine in self._engines)

    def _fail(self, message: str) -> None:
        for engine in self._engines:
            engine.fail(EngineError(message))

    def _run(self) -> None:
        try:
            while not self._has_failed:
                self._wake.clear()
                stopping = self._stopping
                busy = self._step()
                if stopping:
                    return
                if not busy:
                    self._wake.wait()
        except BaseException as error:
            logger.exception("The engine died")
            self._fail(f"The engine died with {type(error).__name__}. Restart the server.")
