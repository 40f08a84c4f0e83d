"""Runs an engine for a caller who waits, and who may be interrupted at any moment.

Python raises KeyboardInterrupt in the main thread, between any two instructions. The engine could
not survive that, so each call steps it in a thread of its own. The two threads share only a lock
and a queue that are written in C, which an interrupt cannot leave half changed.
"""

import _thread
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

from headway.core.sequence import Sequence
from headway.engine.engine import Engine
from headway.engine.events import Update
from headway.frontend.replies import Replies
from headway.loader.load import progress_bar
from headway.text.reply import Piece

Pieces = list[list[Piece]]

# An interrupt that is not a signal, as a notebook's may be, does not wake a waiting thread.
_WAKE_SECONDS = 0.05


class _Call:
    def __init__(self, requests: list[list[Sequence]], replies: Replies, progress: bool) -> None:
        self.requests, self.replies, self.shows_progress = requests, replies, progress
        self.abandoned = False
        self.outcome: SimpleQueue[Pieces | BaseException] = SimpleQueue()

    def wait(self) -> Pieces | BaseException:
        while True:
            with suppress(Empty):
                return self.outcome.get(timeout=_WAKE_SECONDS)


class BlockingEngine:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turn = threading.Lock()

    def run(self, requests: list[list[Sequence]], replies: Replies, show_progress: bool) -> Pieces:
        """Gives each reply's pieces. However it ends, the engine is left with none of its work."""
        call = _Call(requests, replies, show_progress)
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

    def _serve(self, call: _Call) -> None:
        with self._turn:
            if call.abandoned:
                return
            try:
                call.outcome.put(self._generate(call))
            except BaseException as error:
                call.outcome.put(error)

    def _generate(self, call: _Call) -> Pieces:
        engine, replies = self._engine, call.replies
        pieces: Pieces = [[] for _ in replies.all]
        updates: list[Update] = []
        engine.deliver = updates.extend
        try:
            for request in call.requests:
                engine.submit(request)
            with progress_bar(call.shows_progress) as bar:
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
