"""Ollama's /api/chat and /api/generate, whose streams are one JSON object a line."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import ClassVar

from headway.core.errors import HeadwayError
from headway.core.sampling import SamplingParams
from headway.core.sequence import Finish
from headway.frontend.frontend import Frontend
from headway.server.bodies import Catalogue
from headway.server.protocols.blocks import Block, arguments_of
from headway.server.protocols.chat_body import ChatBody
from headway.server.protocols.dialogue import Dialogue
from headway.server.protocols.exchange import Json, Prepared, to_json
from headway.server.protocols.ollama_body import GenerateBody, OllamaChatBody, Tagged, TextBody
from headway.text.reply import Piece

_LOGPROBS = "logprobs"


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


def nanoseconds(start: float, end: float) -> int:
    return max(1, round(1e9 * (end - start)))


class _Lines(Dialogue):
    stream_type = b"application/x-ndjson"
    schema: ClassVar[type[TextBody]]

    @abstractmethod
    def content(self, text: str, thinking: str, calls: list[Json]) -> Json: ...

    def translate(self, given: object) -> ChatBody:
        self._arrived_at = time.monotonic()
        self._first_token_at: float | None = None
        self._calls: dict[int, Block] = {}
        self._given: TextBody | None = self.schema.read(given)
        self._only_loads = self._given.only_loads
        return self._given.as_chat()

    def choose(self, models: Catalogue) -> tuple[str, Frontend]:
        return Tagged(model=self.body.model).decoder_among(models)

    def read(self) -> Prepared:
        given, self._given, self.splitters = self._given, None, []
        if self._only_loads:
            # Reading one token is the least work that needs the model.
            return Prepared([[0]], SamplingParams(max_tokens=0), None)
        if isinstance(given, GenerateBody) and (given.raw or given.suffix):
            return self._without_template(given)
        return super().read()

    def record(self, index: int, piece: Piece | None) -> None:
        self._first_token_at = self._first_token_at or time.monotonic()
        if self.params.logprobs is not None and piece and piece.output:
            self.lists.append(_LOGPROBS, self.logprobs_of(piece.output))

    def whole(self, pieces: list[Piece]) -> Iterator[str]:
        yield to_json(self._line(pieces[0]) | self._ending())

    def events(self, index: int, piece: Piece) -> str:
        return f"{to_json(self._line(piece))}\n"

    def last_events(self, error: HeadwayError | None) -> str:
        last = {"error": str(error)} if error else self._envelope("", "", []) | self._ending()
        return f"{to_json(last)}\n"

    def _without_template(self, given: GenerateBody) -> Prepared:
        body, model = self.body, self.model
        logprobs = body.top_logprobs if body.logprobs else None
        params = body.sampling({"max_tokens": None, **model.defaults.sampling}, logprobs=logprobs)
        if given.suffix:
            prompt = model.encode_infill(given.prompt, given.suffix)
            params = model.infill_params(params)
        else:
            prompt = model.encode_prompt(given.prompt)
        model.check_prompt(prompt, params)
        shape = body.shape()
        return Prepared([prompt], params, shape.grammar(model.tokenizer) if shape else None)

    def _line(self, piece: Piece) -> Json:
        """A call is sent whole, so it waits for the end of the reply."""
        texts = {"text": "", "reasoning": ""}
        for kind, text, call in self.parts(0, piece):
            if call:
                self._calls.setdefault(call.number, Block(call.number, kind, call)).text += text
            else:
                texts[kind] += text
        calls = [_call(block) for block in self._calls.values()] if piece.finish else []
        line = self._envelope(texts["text"], texts["reasoning"], calls)
        if self.params.logprobs is not None:
            line["logprobs"] = self.lists.placeholder(_LOGPROBS)
        return line

    def _envelope(self, text: str, thinking: str, calls: list[Json]) -> Json:
        content = self.content(text, thinking, calls)
        return {"model": self.name, "created_at": timestamp(), **content, "done": False}

    def _ending(self) -> Json:
        if self._only_loads:
            return {"done": True, "done_reason": "load"}
        now, usage = time.monotonic(), self.usage
        first_token_at = self._first_token_at or now
        return {
            "done": True,
            "done_reason": "length" if self.replies[0].finish is Finish.LENGTH else "stop",
            "total_duration": nanoseconds(self._arrived_at, now),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": nanoseconds(self._arrived_at, first_token_at),
            "eval_count": usage.reply,
            "eval_duration": nanoseconds(first_token_at, now),
        }


class OllamaChat(_Lines):
    id_prefix, schema = "chat-", OllamaChatBody

    def content(self, text: str, thinking: str, calls: list[Json]) -> Json:
        optional = {"thinking": thinking, "tool_calls": calls}
        message = {name: value for name, value in optional.items() if value}
        return {"message": {"role": "assistant", "content": text, **message}}


class OllamaGenerate(_Lines):
    id_prefix, schema = "generate-", GenerateBody

    def content(self, text: str, thinking: str, calls: list[Json]) -> Json:
        return {"response": text, "thinking": thinking} if thinking else {"response": text}


def _call(block: Block) -> Json:
    assert block.call
    function = {"index": block.number, "name": block.call.name, "arguments": arguments_of(block)}
    return {"id": block.call.id, "function": function}
