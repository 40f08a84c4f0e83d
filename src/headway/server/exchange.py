"""One generation request and its answer, whole or as events. Each protocol is a subclass."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from headway.assembly.model import Model, Terms
from headway.core.errors import HeadwayError
from headway.core.sampling import SamplingParams
from headway.core.sequence import Sequence
from headway.server.bodies import GenerationBody, ModelBody
from headway.server.errors import HttpError, describe
from headway.server.gateway import Gateway
from headway.server.keys import Caller
from headway.text.reply import Piece, Reply

Json = dict[str, Any]

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def check_model_name(body: ModelBody, name: str) -> None:
    if body.model and body.model != name:
        message = f"The model {body.model!r} does not exist. This server has {name!r}."
        raise HttpError(404, "model_not_found", message)


class Exchange(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model: Model, name: str, body: GenerationBody, params: SamplingParams
    ) -> None:
        check_model_name(body, name)
        self.model = model
        self.params = params
        self.streams = body.stream
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._body = body
        self._envelope = {"id": self.id, "created": int(time.time()), "model": name}
        self._sequences: list[Sequence] = []

    @abstractmethod
    def prompts(self) -> list[list[int]]:
        """Slow for long text, so it runs off the event loop."""

    @abstractmethod
    def choice(self, index: int, reply: Reply, pieces: list[Piece], whole: bool) -> Json:
        """The part of a choice that holds these pieces: all of them, or one in a stream."""

    @abstractmethod
    def plain_chunk(self, text: str) -> str:
        """A choice's JSON fields for a piece that is only text, which nearly all are."""

    async def prepare(self, caller: Caller) -> None:
        body = self._body
        tenant, priority = caller.tenant(body.user), caller.priority(body.priority)
        terms = Terms(tenant, priority, body.cache_salt, body.timeout)
        self._sequences = await asyncio.to_thread(
            lambda: self.model.sequences(self.id, self.prompts(), self.params, terms)
        )

    async def answer(self, gateway: Gateway) -> Json:
        with gateway.generate(self._sequences) as generation:
            replies = generation.replies
            pieces: list[list[Piece]] = [[] for _ in replies.all]
            while replies.open:
                for index, piece in filter(None, map(replies.take, await generation.updates())):
                    pieces[index].append(piece)
        choices = [self._choice(i, reply, pieces[i], True) for i, reply in enumerate(replies.all)]
        usage = self._usage(replies.all)
        return {**self._envelope, "object": self.whole_object, "choices": choices, "usage": usage}

    async def stream(self, gateway: Gateway, write: Callable[[str], Awaitable[None]]) -> None:
        """Writes an event for each token. An error before the first is raised instead."""
        head = (
            "data: "
            + to_json({**self._envelope, "object": self.chunk_object})[:-1]
            + ',"choices":['
        )
        include_usage = self._body.stream_options.include_usage
        tail = '],"usage":null}\n\n' if include_usage else "]}\n\n"
        plain, begun, events = self.params.logprobs is None, False, ""
        try:
            with gateway.generate(self._sequences) as generation:
                replies = generation.replies
                while replies.open:
                    for index, piece in filter(None, map(replies.take, await generation.updates())):
                        reply = replies.all[index]
                        if plain and reply.tokens > 1 and not piece.finish:
                            fields = self.plain_chunk(piece.text)
                            choice = (
                                f'{{"index":{index},{fields},"logprobs":null,"finish_reason":null}}'
                            )
                        else:
                            choice = to_json(self._choice(index, reply, [piece], False))
                        events += head + choice + tail
                    if events and replies.open:
                        await write(events)
                        begun, events = True, ""
            if include_usage:
                events += f'{head}],"usage":{to_json(self._usage(replies.all))}}}\n\n'
        except HeadwayError as error:
            if not begun and not events:
                raise
            events += f"data: {to_json(describe(error)[1])}\n\n"
        await write(events + "data: [DONE]\n\n")

    def _choice(self, index: int, reply: Reply, pieces: list[Piece], whole: bool) -> Json:
        ending = {"finish_reason": reply.finish, "stop_reason": reply.stop_reason}
        return {"index": index, **self.choice(index, reply, pieces, whole), **ending}

    def _usage(self, replies: list[Reply]) -> Json:
        firsts = self._sequences[:: self.params.n]
        prompt = sum(sequence.prompt_length for sequence in firsts)
        completion = sum(reply.tokens for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in firsts)},
        }
