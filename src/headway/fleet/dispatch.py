"""Sees one model's requests through, on whichever replicas it takes."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import cast

from headway.core.errors import (
    EngineError,
    HeadwayError,
    InvalidRequest,
    KeyLimitReached,
    Limit,
    Overloaded,
    QueueTimeout,
    RequestTimeout,
)
from headway.core.request import Vectors
from headway.core.sequence import Finish, Sequence
from headway.engine.events import Update
from headway.fleet.link import Lapsed, Misdelivered, detached
from headway.fleet.roster import Roster
from headway.fleet.wire import EngineLost, Progress, RemoteUpdate, Submission
from headway.frontend.encoder import EncoderFrontend
from headway.frontend.frontend import Frontend
from headway.frontend.replies import Replies
from headway.routing.router import Prompt
from headway.server.gateway import Generation, Inbox, vectors_of
from headway.server.keys import PRIORITY_RANGE
from headway.text.grammars.guide import MatcherGuide

logger = logging.getLogger(__name__)

# A request that has seen this many replicas die may be what kills them.
MOST_DEATHS = 3
_MOST_STRANDED = 1024
_RETRY_SECONDS = 0.25


class _InFlight:
    """The front's copy of some sequences, which is all that another replica needs to go on."""

    def __init__(self, sequences: list[Sequence], inbox: Inbox) -> None:
        first = sequences[0]
        self.sequences, self.inbox = sequences, inbox
        # An encoder caches nothing, so only the length of its inputs bears on the route.
        cached = [] if first.request.inputs else first.request.prompt.tolist()
        self.prompt = Prompt(cached, first.request.cache_salt)
        self.prompt.length = first.prompt_length
        self.grammar = cast(MatcherGuide, first.guide).grammar if first.guide else None
        self.deaths = 0
        self._timeout, self._arrived = first.request.timeout, time.monotonic()
        for sequence in sequences:
            sequence.guide = None

    def unfinished(self) -> list[Sequence]:
        left = self._time_left()
        if left is not None and left <= 0:
            raise RequestTimeout(f"The request ran past its timeout of {self._timeout:g} s.")
        return [sequence for sequence in self.sequences if not sequence.finish]

    def progress(self, sequence: Sequence) -> Progress:
        left = self._time_left()
        timeout = None if left is None else max(0, round(left, 3)) + 0.001
        request = replace(sequence.request, timeout=timeout)
        if sequence.reply:
            # Someone is watching this reply, so it does not queue again.
            request = replace(request, priority=-PRIORITY_RANGE)
        return Progress(request, tuple(sequence.reply), sequence.next_output)

    def _time_left(self) -> float | None:
        return self._timeout and self._timeout - (time.monotonic() - self._arrived)

    def take(self, sequence: Sequence, update: RemoteUpdate) -> None:
        if not sequence.reply_length:
            sequence.cached_tokens = update.cached_tokens
        sequence.guesses, sequence.vectors = update.guesses, update.vectors
        sequence.next_output += len(update.scored)
        if update.drawn:
            sequence.append(update.drawn.token)
        if update.over:
            sequence.finish = update.finish or Finish.STOP
        self.inbox.put(Update(sequence, update.scored, update.drawn, update.finish))

    def fail(self, error: HeadwayError) -> None:
        for sequence in self.sequences:
            if not sequence.finish:
                sequence.error = error
                self.inbox.put(Update(sequence, [], None, Finish.ERROR))


class Dispatcher:
    def __init__(
        self,
        model: Frontend | EncoderFrontend,
        roster: Roster,
        restart_wait: float,
        count_move: Callable[[str], None],
        count_refusal: Callable[[Sequence, HeadwayError], None],
    ) -> None:
        self.model, self._roster, self._restart_wait = model, roster, restart_wait
        self._count_move, self._count_refusal = count_move, count_refusal
        self._numbers = count()
        self._live: Counter[str] = Counter()
        self._stranded = 0

    @contextmanager
    def generate(self, sequences: list[Sequence]) -> Iterator[Generation]:
        """Leaving the block cancels whatever has not finished."""
        assert isinstance(self.model, Frontend)
        # A replica finds stop strings itself, so it needs no word of them.
        generation = Generation(Replies(sequences, self.model.tokenizer, lambda *_: None))
        with self._submitted(sequences, generation):
            yield generation

    async def encode(self, sequence: Sequence) -> Vectors:
        inbox = Inbox()
        with self._submitted([sequence], inbox):
            return await vectors_of(inbox)

    @contextmanager
    def _submitted(self, sequences: list[Sequence], inbox: Inbox) -> Iterator[None]:
        key, _, _, most = sequences[0].tenant
        # Each engine holds a key to its limit too, but sees only its own requests.
        if most and self._live[key] and self._live[key] + len(sequences) > most:
            refusal = KeyLimitReached(most, 1)
            self._count_refusal(sequences[0], refusal)
            raise refusal
        carrying = detached(self._carry(_InFlight(sequences, inbox)))
        self._live[key] += len(sequences)
        try:
            yield
        finally:
            self._live[key] -= len(sequences)
            carrying.cancel()

    async def _carry(self, request: _InFlight) -> None:
        try:
            await self._try_replicas(request)
        except HeadwayError as error:
            if not isinstance(error, InvalidRequest):
                self._count_refusal(request.sequences[0], error)
            request.fail(error)
        except Exception:
            logger.exception("A request could not be sent to a replica")
            request.fail(HeadwayError("Internal error."))

    async def _try_replicas(self, request: _InFlight) -> None:
        router, refusals = self._roster.router, dict[str, Overloaded]()
        deadline = time.monotonic() + self._restart_wait
        while sequences := request.unfinished():
            replica = router.choose(request.prompt, refusals)
            if replica is None:
                # Having been accepted once, a request is not refused for its replica's death.
                if refusals and not request.deaths:
                    raise min(refusals.values(), key=lambda refusal: refusal.retry_after)
                await self._pause(deadline)
                refusals.clear()
                continue
            try:
                await self._send(request, sequences, replica)
            except Lapsed:
                pass
            except Misdelivered:
                router.remove(replica)
            except Overloaded as refusal:
                if isinstance(refusal, QueueTimeout) and not request.deaths:
                    raise
                refusals[replica] = refusal
                self._count_move("refused")
            except EngineLost as loss:
                logger.warning("%s lost replica %s. %s", sequences[0].id, replica, loss)
                router.remove(replica)
                request.deaths += 1
                if request.deaths >= MOST_DEATHS:
                    raise EngineError(f"{MOST_DEATHS} replicas died with this request.") from loss
                deadline = time.monotonic() + self._restart_wait
                self._count_move("died")

    async def _pause(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise EngineError(f"No replica could take this request in {self._restart_wait:g} s.")
        if self._stranded >= _MOST_STRANDED:
            reason = f"{_MOST_STRANDED} requests are already waiting for a replica"
            raise Overloaded(Limit.QUEUE, reason, self._restart_wait)
        self._stranded += 1
        try:
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._stranded -= 1

    async def _send(self, request: _InFlight, sequences: list[Sequence], replica: str) -> None:
        left = [sequence.request.max_length - sequence.length for sequence in sequences]
        ticket = self._roster.router.send(replica, request.prompt, left)
        unfinished = len(sequences)

        def listen(update: RemoteUpdate) -> bool:
            nonlocal unfinished
            ticket.prompt_read()
            request.take(sequences[update.place], update)
            unfinished -= update.over
            return not unfinished

        try:
            requests = [request.progress(sequence) for sequence in sequences]
            submission = Submission(next(self._numbers), requests, request.grammar)
            await self._roster.link(replica).run(submission, listen)
        finally:
            ticket.close()
