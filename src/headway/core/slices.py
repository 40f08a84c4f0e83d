"""Long work that runs a slice at a time, while the thread that asked for the slice waits."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from headway.core.cancellation import checked_by

T = TypeVar("T")


class Sliced(Generic[T]):
    """The work pauses at its checkpoints. Its thread only keeps its place between slices."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.outcome: Future[T] = Future()
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._deadline = 0.0
        threading.Thread(target=self._run, args=(work,), name="slices", daemon=True).start()

    def run_for(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._resumed.release()
        self._paused.acquire()

    def _run(self, work: Callable[[], T]) -> None:
        self._resumed.acquire()
        try:
            with checked_by(self._pause_if_due):
                self.outcome.set_result(work())
        except BaseException as error:
            self.outcome.set_exception(error)
        self._paused.release()

    def _pause_if_due(self, seconds_elsewhere: float) -> None:
        if time.monotonic() >= self._deadline:
            self._paused.release()
            self._resumed.acquire()
