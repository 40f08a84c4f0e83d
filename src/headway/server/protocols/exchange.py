"""One generation request and its answer, whole or as events. Each protocol is a subclass."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from headway.core.errors import HeadwayError, RequestTimeout
from headway.core.request import Image
from headway.core.sampling import SamplingParams
from headway.frontend.frontend import Frontend, Scheduling
from headway.server.bodies import Body, Catalogue, GenerationBody, ScheduledBody
from headway.server.gateway import Generator
from headway.server.json_lists import JsonLists
from headway.server.json_lists import to_json as to_json
from headway.server.keys import Caller
from headway.server.response import EVENT_STREAM, Answer
from headway.text.chat.turn import Turn
from headway.text.grammars.grammar import Grammar
from headway.text.grammars.guide import MatcherGuide
from headway.text.reply import Piece, Reply

Json = dict[str, Any]
BodyType = TypeVar("BodyType", bound=GenerationBody)

# What is of no more use once the prompts and the grammar have been made from it.
_SPENT_FIELDS = {
    *("prompt", "suffix", "messages", "tools", "tool_choice", "chat_template_kwargs"),
    *("response_format", "structured_outputs", "prediction"),
}
_SHORTEST_TIMEOUT = 1e-6


class Prepared(NamedTuple):
    prompts: list[Sequence[int]]
    """They have passed `Frontend.check_prompt`."""
    params: SamplingParams
    grammar: Grammar | None


class Usage(NamedTuple):
    prompt: int
    cached: int
    reply: int


def scheduling_of(
    body: ScheduledBody, caller: Caller, timeout: float | None, elapsed: float
) -> Scheduling:
    """`elapsed` is the part of the timeout that preparing the request took."""
    left = timeout and max(timeout - elapsed, _SHORTEST_TIMEOUT)
    return Scheduling(caller.tenant(body.user), caller.priority(body.priority), timeout=left)


@contextmanager
def naming_timeout(timeout: float | None) -> Iterator[None]:
    """The engine was told only what was left of it."""
    try:
        yield
    except RequestTimeout:
        if timeout is None:
            raise
        raise RequestTimeout(f"The request ran past its timeout of {timeout:g} s.") from None


class Exchange(ABC, Generic[BodyType]):
    """Made and prepared on a worker's thread, and then used on the event loop."""

    id_prefix: ClassVar[str]
    schema: ClassVar[type[Body]]
    """What its clients send."""
    stream_type: ClassVar[bytes] = EVENT_STREAM

    def __init__(self, models: Catalogue, given: object, request_id: str) -> None:
        self.body = self.translate(given)
        self.name, self.model = self.choose(models)
        self.id = self.id_prefix + request_id
        self.created = int(time.time())
        self.replies: list[Reply] = []
        self.turn_with_images: Turn | None = None
        """If `read` sets this, it gives no prompt, and `take_images` must follow."""
        self._images: tuple[Image, ...] = ()

    @abstractmethod
    def translate(self, given: object) -> BodyType: ...

    def choose(self, models: Catalogue) -> tuple[str, Frontend]:
        return self.body.decoder_among(models)

    @abstractmethod
    def read(self) -> Prepared: ...

    def record(self, index: int, piece: Piece | None) -> None:
        """Is told of each update to a reply, and may add to `lists`."""

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Iterator[str]:
        """The answer's JSON, in parts. Each piece holds all of one reply's text."""

    @abstractmethod
    def events(self, index: int, piece: Piece) -> str:
        """What a stream says for one token."""

    @abstractmethod
    def last_events(self, error: HeadwayError | None) -> str: ...

    def prepare(self) -> Self:
        self._prompts, self.params, self.grammar = self.read()
        self.model.check_params(self.params, self.grammar)
        predicted = self.body.prediction and self.body.prediction.text
        self._prediction = self.model.encode_prediction(predicted) if predicted else None
        spent = _SPENT_FIELDS & type(self.body).model_fields.keys()
        self.body = self.body.model_copy(update=dict.fromkeys(spent))
        return self

    def take_images(self, files: list[bytes]) -> None:
        assert self.turn_with_images
        prompt, images = self.model.encode_with_images(self.turn_with_images, files)
        self.model.check_prompt(prompt, self.params)
        self._prompts, self._images = [prompt], images

    def make_sequences(
        self, caller: Caller, guide: MatcherGuide | None, timeout: float | None, elapsed: float
    ) -> None:
        body = self.body
        timeout = timeout or body.timeout
        self._guide, self._timeout = guide, timeout
        scheduling = scheduling_of(body, caller, timeout, elapsed)
        scheduling = replace(scheduling, cache_salt=body.cache_salt)
        self.sequences = self.model.sequences(
            self.id, self._prompts, self.params, scheduling, guide, self._prediction, self._images
        )
        self._prompts, self.grammar, self.turn_with_images, self._images = [], None, None, ()

    async def write_whole(self, generator: Generator, answer: Answer) -> None:
        self.lists = JsonLists(answer.spool)
        texts = [bytearray() for _ in self.sequences]
        async with aclosing(self._pieces(generator)) as pieces:
            async for index, piece in pieces:
                texts[index] += piece.text.encode()
        ends = [
            Piece(text.decode(), None, 0, reply.finish)
            for text, reply in zip(texts, self.replies, strict=True)
        ]
        for part in self.whole(ends):
            self.lists.write(part, answer.body)
            await asyncio.sleep(0)

    async def write_events(self, generator: Generator, answer: Answer) -> HeadwayError | None:
        """Gives any error that ended the stream. One before the first event is raised instead."""
        self.lists = JsonLists(answer.spool)
        answer.stream_type, failure = self.stream_type, None
        try:
            async with aclosing(self._pieces(generator)) as pieces:
                async for index, piece in pieces:
                    if events := self.events(index, piece):
                        self.lists.write(events, answer.body)
                        answer.send_events()
        except HeadwayError as error:
            if not answer.is_stream:
                raise
            failure = error
        answer.body.write(self.last_events(failure))
        answer.send_events()
        return failure

    @property
    def usage(self) -> Usage:
        firsts = self.sequences[:: self.params.n]
        return Usage(
            sum(sequence.prompt_length for sequence in firsts),
            sum(sequence.cached_tokens for sequence in firsts),
            sum(reply.tokens for reply in self.replies),
        )

    @property
    def guess_details(self) -> Json:
        """Under OpenAI's names for a prediction's tokens. Rejected ones are not charged here."""
        guessed = sum(sequence.guesses.guessed for sequence in self.sequences)
        kept = sum(sequence.guesses.kept for sequence in self.sequences)
        return {"accepted_prediction_tokens": kept, "rejected_prediction_tokens": guessed - kept}

    async def _pieces(self, generator: Generator) -> AsyncGenerator[tuple[int, Piece], None]:
        try:
            with naming_timeout(self._timeout), generator.generate(self.sequences) as generation:
                replies, self.replies = generation.replies, generation.replies.all
                while replies.open:
                    for update in await generation.updates():
                        if (index := replies.open.get(update.sequence)) is None:
                            continue
                        taken = replies.take(update)
                        self.record(index, taken and taken[1])
                        if taken:
                            yield taken
        finally:
            if self._guide:
                self._guide.close()
