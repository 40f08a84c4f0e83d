"""One generation request and its answer, whole or as events. Each protocol is a subclass."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from headway.assembly.frontend import Frontend, Terms
from headway.core.errors import HeadwayError
from headway.core.sampling import SamplingParams
from headway.server.bodies import Body, GenerationBody
from headway.server.gateway import Generator
from headway.server.keys import Caller
from headway.text.grammar import Grammar
from headway.text.reply import Piece, Reply

Json = dict[str, Any]
BodyType = TypeVar("BodyType", bound=GenerationBody)

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Prepared(NamedTuple):
    prompts: list[list[int]]
    params: SamplingParams
    grammar: Grammar | None


class Usage(NamedTuple):
    prompt: int
    cached: int
    reply: int


class Exchange(ABC, Generic[BodyType]):
    id_prefix: ClassVar[str]
    schema: ClassVar[type[Body]]
    """What its clients send."""

    def __init__(self, models: Mapping[str, Frontend], given: object, request_id: str) -> None:
        self.body = self.translate(given)
        self.name = self.body.chosen_among(models)
        self.model = models[self.name]
        self.id = self.id_prefix + request_id
        self.created = int(time.time())
        self.replies: list[Reply] = []

    @abstractmethod
    def translate(self, given: object) -> BodyType: ...

    @abstractmethod
    def read(self) -> Prepared:
        """Slow for long text, so it runs off the event loop."""

    @abstractmethod
    def whole(self, pieces: list[list[Piece]]) -> Json: ...

    @abstractmethod
    def events(self, index: int, piece: Piece) -> str:
        """What a stream says for one token."""

    @abstractmethod
    def last_events(self, error: HeadwayError | None) -> str: ...

    async def prepare(self, caller: Caller) -> None:
        body = self.body
        tenant, priority = caller.tenant(body.user), caller.priority(body.priority)
        terms = Terms(tenant, priority, body.cache_salt, body.timeout)

        def make_sequences() -> None:
            prompts, self.params, grammar = self.read()
            self._sequences = self.model.sequences(self.id, prompts, self.params, terms, grammar)

        await asyncio.to_thread(make_sequences)

    async def answer(self, generator: Generator) -> Json:
        with generator.generate(self._sequences) as generation:
            replies, self.replies = generation.replies, generation.replies.all
            pieces: list[list[Piece]] = [[] for _ in replies.all]
            while replies.open:
                for index, piece in filter(None, map(replies.take, await generation.updates())):
                    pieces[index].append(piece)
        return self.whole(pieces)

    async def stream(self, generator: Generator, write: Callable[[str], Awaitable[None]]) -> None:
        """Writes events for each token. An error before the first is raised instead."""
        begun, events, failure = False, "", None
        try:
            with generator.generate(self._sequences) as generation:
                replies, self.replies = generation.replies, generation.replies.all
                while replies.open:
                    for index, piece in filter(None, map(replies.take, await generation.updates())):
                        events += self.events(index, piece)
                    if events and replies.open:
                        await write(events)
                        begun, events = True, ""
        except HeadwayError as error:
            if not begun and not events:
                raise
            failure = error
        await write(events + self.last_events(failure))

    @property
    def usage(self) -> Usage:
        firsts = self._sequences[:: self.params.n]
        return Usage(
            sum(sequence.prompt_length for sequence in firsts),
            sum(sequence.cached_tokens for sequence in firsts),
            sum(reply.tokens for reply in self.replies),
        )
