"""The routes that turn text into tokens and back, and generate nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from fastapi import APIRouter, Request
from starlette.responses import Response

from headway.frontend.frontend import Frontend
from headway.server.bodies import Catalogue, DetokenizeBody, TokenizeBody, takes_images
from headway.server.json_lists import to_json
from headway.server.preparer import Preparer
from headway.server.protocols.chat_body import ConversationBody
from headway.server.protocols.messages_body import CountBody
from headway.server.response import Answer, AnswerResponse
from headway.server.spool import Buffer
from headway.server.upload import Upload
from headway.text.chat.turn import Turn

Parts = Iterator[list[int]]


class _AfterImages(NamedTuple):
    """An answer that can be written once a chat's images have been read."""

    model: Frontend
    turn: Turn
    write: Callable[[Parts, int], Iterator[str]]

    def answer(self, files: list[bytes]) -> Iterator[str]:
        model = self.model
        assert model.image_reader
        parts = model.image_reader.tokens(self.turn.prompt, files, model.tokenizer)
        return self.write(parts, model.max_model_len)


Route = Callable[[Catalogue, Any], Iterator[str] | _AfterImages]
"""Gives the answer to a body as JSON, in parts, since it may be long."""


def _encode_chat(
    models: Catalogue, body: ConversationBody, write: Callable[[Parts, int], Iterator[str]]
) -> Iterator[str] | _AfterImages:
    """`write` is also given the most tokens that the model takes."""
    _, model = body.decoder_among(models)
    turn = model.turn(body.conversation())
    if turn.images:
        return _AfterImages(model, turn, write)
    return write(model.tokenizer.encode_in_parts(turn.prompt, False), model.max_model_len)


def _encode_text(models: Catalogue, body: TokenizeBody) -> tuple[Iterator[list[int]], int]:
    generates = not body.model and any(each.task == "generate" for each in models.values())
    model = models[body.chosen_among(models, "generate" if generates else None)]
    parts = model.tokenizer.encode_in_parts(body.prompt, body.add_special_tokens)
    return parts, model.max_model_len


def _tokenize(models: Catalogue, given: Any) -> Iterator[str] | _AfterImages:
    if isinstance(given, dict) and given.get("messages") is not None:
        return _encode_chat(models, ConversationBody.read(given), _write_tokens)
    return _write_tokens(*_encode_text(models, TokenizeBody.read(given)))


def _write_tokens(parts: Parts, most: int) -> Iterator[str]:
    count = 0
    yield '{"tokens":['
    for tokens in filter(None, parts):
        yield ("," if count else "") + to_json(tokens)[1:-1]
        count += len(tokens)
    yield f'],"count":{count},"max_model_len":{most}}}'


def _count_tokens(models: Catalogue, given: Any) -> Iterator[str] | _AfterImages:
    return _encode_chat(models, CountBody.read(given).as_chat(), _write_count)


def _write_count(parts: Parts, most: int) -> Iterator[str]:
    yield to_json({"input_tokens": sum(map(len, parts))})


def _detokenize(models: Catalogue, given: Any) -> Iterator[str]:
    body = DetokenizeBody.read(given)
    _, model = body.decoder_among(models)
    model.check_token_ids(body.tokens, "tokens")
    yield '{"prompt":"'
    for text in model.tokenizer.decode_in_parts(body.tokens):
        yield to_json(text)[1:-1]
    yield '"}'


def token_routes(models: Catalogue, preparer: Preparer) -> APIRouter:
    routes = APIRouter()

    def add(path: str, route: Route) -> None:
        @routes.post(path)
        async def respond(request: Request) -> Response:
            upload = await Upload.receive(request, takes_images(models))

            async def write(answer: Answer) -> None:
                def buffered(parts: Iterator[str]) -> Buffer:
                    written = answer.spool.buffer()
                    for part in parts:
                        written.write(part)
                    return written

                def job() -> Buffer | _AfterImages:
                    result = route(models, upload.parse())
                    return result if isinstance(result, _AfterImages) else buffered(result)

                with closing(upload):
                    arrival = await preparer.open(upload, request.scope["caller"])
                    result = await preparer.run(job, arrival)
                if isinstance(later := result, _AfterImages):
                    result = await preparer.run_on_images(
                        later.model,
                        later.turn,
                        lambda files: buffered(later.answer(files)),
                        arrival,
                    )
                assert isinstance(result, Buffer)
                answer.body.take_all(result)

            return AnswerResponse(write)

    add("/tokenize", _tokenize)
    add("/v1/messages/count_tokens", _count_tokens)
    add("/detokenize", _detokenize)
    return routes
