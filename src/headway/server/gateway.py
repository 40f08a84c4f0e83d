"""The bridge between the event loop and the engines' thread."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

from headway.core.request import Vectors
from headway.core.sequence import Sequence
from headway.engine.engine import Engine
from headway.engine.events import Update
from headway.engine.thread import EngineThread
from headway.frontend.replies import Replies
from headway.loader.model import AnyModel, Model

_WATCHDOG_SECONDS = 1.0
_MOST_STEPS_AHEAD = 2


class Inbox:
    """The updates that a request's task has yet to take."""

    def __init__(self) -> None:
        self._inbox: list[Update] = []
        self._waiter: asyncio.Future[None] | None = None

    def put(self, update: Update) -> None:
        self._inbox.append(update)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def updates(self) -> list[Update]:
        if not self._inbox:
            self._waiter = asyncio.Future()
            await self._waiter
        updates, self._inbox = self._inbox, []
        return updates


async def vectors_of(inbox: Inbox) -> Vectors:
    """An encoder's sequence has one update, at its end."""
    sequence = (await inbox.updates())[0].sequence
    if sequence.error:
        raise sequence.error
    assert sequence.vectors is not None
    return sequence.vectors


class Generation(Inbox):
    """A request for text, in flight."""

    def __init__(self, replies: Replies) -> None:
        super().__init__()
        self.replies = replies


class Generator(Protocol):
    """One model's engines, wherever they are."""

    def generate(self, sequences: list[Sequence]) -> AbstractContextManager[Generation]: ...

    async def encode(self, sequence: Sequence) -> Vectors: ...


class Bridge:
    """To the engines of one device. Made, used and closed on the event loop."""

    def __init__(self, engines: list[Engine], step: Callable[[], bool]) -> None:
        self._engines, self._step = engines, step
        self._loop = asyncio.get_running_loop()
        self._inboxes: dict[Sequence, Inbox] = {}
        self._watchdog: asyncio.TimerHandle | None = None
        self._deliveries: deque[threading.Event] = deque()
        for engine in engines:
            engine.deliver = self._hand_over
        self._thread = EngineThread(engines, self._step_after_loop)

    def close(self) -> None:
        self._thread.stop()

    @contextmanager
    def submitted(self, engine: Engine, sequences: list[Sequence], inbox: Inbox) -> Iterator[None]:
        """Leaving the block cancels whatever has not finished."""
        engine.submit(sequences)
        self._thread.wake()
        self._inboxes.update(dict.fromkeys(sequences, inbox))
        if not self._watchdog:
            self._watch()
        try:
            yield
        finally:
            for sequence in sequences:
                engine.cancel(sequence)
                del self._inboxes[sequence]

    def _hand_over(self, updates: list[Update]) -> None:
        if updates:
            with suppress(RuntimeError):  # The loop has closed.
                delivered = threading.Event()
                self._loop.call_soon_threadsafe(self._dispatch, updates, delivered)
                self._deliveries.append(delivered)

    def _step_after_loop(self) -> bool:
        """A fast model could otherwise make tokens faster than the loop can ever send them."""
        while len(self._deliveries) > _MOST_STEPS_AHEAD:
            self._deliveries.popleft().wait(_WATCHDOG_SECONDS)
        return self._step()

    def _dispatch(self, updates: list[Update], delivered: threading.Event) -> None:
        delivered.set()
        for update in updates:
            if inbox := self._inboxes.get(update.sequence):
                inbox.put(update)

    def _watch(self) -> None:
        self._thread.check_progress()
        busy = self._inboxes or any(engine.current_step for engine in self._engines)
        self._watchdog = self._loop.call_later(_WATCHDOG_SECONDS, self._watch) if busy else None


class Gateway:
    """To one model of this process."""

    def __init__(self, model: AnyModel, bridge: Bridge | None = None) -> None:
        self._model = model
        self._bridge = bridge or Bridge([model.engine], model.engine.step)

    def close(self) -> None:
        self._bridge.close()

    @contextmanager
    def generate(self, sequences: list[Sequence]) -> Iterator[Generation]:
        """Leaving the block cancels whatever has not finished."""
        model = self._model
        assert isinstance(model, Model)
        generation = Generation(Replies(sequences, model.tokenizer, model.engine.cancel))
        with self._bridge.submitted(model.engine, sequences, generation):
            yield generation

    async def encode(self, sequence: Sequence) -> Vectors:
        inbox = Inbox()
        with self._bridge.submitted(self._model.engine, [sequence], inbox):
            return await vectors_of(inbox)
