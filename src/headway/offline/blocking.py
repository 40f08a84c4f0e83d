"""Runs an engine for a caller who waits, and who may be interrupted at any moment.

Python raises KeyboardInterrupt in the main thread, between any two instructions. The engine could
not survive that, so each call steps it in a thread of its own. The two threads share only a lock
and a queue that are written in C, which an interrupt cannot leave half changed.
"""

import _thread
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from headway.core.cancellation import Cancelled
from headway.core.request import Vectors
from headway.core.sequence import Sequence
from headway.engine.engine import Engine
from headway.engine.events import Update
from headway.frontend.replies import Replies
from headway.loader.load import progress_bar
from headway.text.reply import Piece

Pieces = list[list[Piece]]
T = TypeVar("T")

# An interrupt that is not a signal, as a notebook's may be, does not wake a waiting thread.
_WAKE_SECONDS = 0.05


class _Call(Generic[T]):
    def __init__(self, work: "Callable[[_Call[T]], T]") -> None:
        self.work = work
        self.abandoned = False
        self.outcome: SimpleQueue[T | BaseException] = SimpleQueue()

    def wait(self) -> T | BaseException:
        while True:
            with suppress(Empty):
                return self.outcome.get(timeout=_WAKE_SECONDS)


class BlockingEngine:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turn = threading.Lock()

    def run(self, requests: list[list[Sequence]], replies: Replies, show_progress: bool) -> Pieces:
        """Gives each reply's pieces. However it ends, the engine is left with none of its work."""
        return self._wait_for(_Call(partial(self._generate, requests, replies, show_progress)))

    def encode(self, sequences: list[Sequence], show_progress: bool) -> list[Vectors]:
        return self._wait_for(_Call(partial(self._encode, sequences, show_progress)))

    def _wait_for(self, call: _Call[T]) -> T:
        try:
            # Thread.start waits on a lock that is written in Python.
            _thread.start_new_thread(self._serve, (call,))
            outcome = call.wait()
        except BaseException:
            call.abandoned = True
            with self._turn:
                raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _serve(self, call: _Call[T]) -> None:
        with self._turn:
            if call.abandoned:
                return
            try:
                call.outcome.put(call.work(call))
            except BaseException as error:
                call.outcome.put(error)

    def _generate(
        self, requests: list[list[Sequence]], replies: Replies, shown: bool, call: _Call[Pieces]
    ) -> Pieces:
        engine = self._engine
        pieces: Pieces = [[] for _ in replies.all]
        updates: list[Update] = []
        engine.deliver = updates.extend
        try:
            for request in requests:
                engine.submit(request)
            with progress_bar(shown) as bar:
                task = bar.add_task("Generating", total=len(pieces))
                while replies.open and not call.abandoned:
                    engine.step()
                    for index, piece in filter(None, map(replies.take, updates)):
                        pieces[index].append(piece)
                    updates.clear()
                    bar.update(task, completed=len(pieces) - len(replies.open))
        finally:
            replies.cancel()
            # This frees what was cancelled, after any step that the device still has.
            if engine.current_step:
                engine.step()
            engine.step()
        return pieces

    def _encode(
        self, sequences: list[Sequence], shown: bool, call: _Call[list[Vectors]]
    ) -> list[Vectors]:
        engine, results = self._engine, []
        with progress_bar(shown) as bar:
            task = bar.add_task("Encoding", total=sum(each.length for each in sequences))
            for sequence in sequences:
                engine.submit([sequence])
                try:
                    while not sequence.finish and not call.abandoned:
                        engine.step()
                finally:
                    engine.cancel(sequence)
                    engine.step()
                if sequence.vectors is None or sequence.error:
                    raise sequence.error or Cancelled()
                results.append(sequence.vectors)
                bar.advance(task, sequence.length)
        return results
