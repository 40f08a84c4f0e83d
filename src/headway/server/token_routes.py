"""The routes that turn text into tokens and back, and generate nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from headway.server.bodies import Catalogue, DetokenizeBody, TokenizeBody
from headway.server.json_lists import to_json
from headway.server.preparer import Preparer
from headway.server.protocols.chat_body import ConversationBody
from headway.server.protocols.messages_body import CountBody
from headway.server.response import Answer, AnswerResponse
from headway.server.spool import Buffer
from headway.server.upload import Upload

Route = Callable[[Catalogue, Any], Iterator[str]]
"""Gives the answer to a body as JSON, in parts, since it may be long."""


def _encode_chat(models: Catalogue, body: ConversationBody) -> tuple[Iterator[list[int]], int]:
    """Also the most tokens that the model takes."""
    _, model = body.decoder_among(models)
    prompt = model.turn(body.conversation()).prompt
    return model.tokenizer.encode_in_parts(prompt, False), model.max_model_len


def _encode_text(models: Catalogue, body: TokenizeBody) -> tuple[Iterator[list[int]], int]:
    generates = not body.model and any(each.task == "generate" for each in models.values())
    model = models[body.chosen_among(models, "generate" if generates else None)]
    parts = model.tokenizer.encode_in_parts(body.prompt, body.add_special_tokens)
    return parts, model.max_model_len


def _tokenize(models: Catalogue, given: Any) -> Iterator[str]:
    if isinstance(given, dict) and given.get("messages") is not None:
        parts, most = _encode_chat(models, ConversationBody.read(given))
    else:
        parts, most = _encode_text(models, TokenizeBody.read(given))
    count = 0
    yield '{"tokens":['
    for tokens in filter(None, parts):
        yield ("," if count else "") + to_json(tokens)[1:-1]
        count += len(tokens)
    yield f'],"count":{count},"max_model_len":{most}}}'


def _count_tokens(models: Catalogue, given: Any) -> Iterator[str]:
    parts, _ = _encode_chat(models, CountBody.read(given).as_chat())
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
            upload = await Upload.receive(request)

            async def write(answer: Answer) -> None:
                def job() -> Buffer:
                    written = answer.spool.buffer()
                    for part in route(models, upload.parse()):
                        written.write(part)
                    return written

                with closing(upload):
                    arrival = await preparer.open(upload, request.scope["caller"])
                    answer.body.take_all(await preparer.run(job, arrival))

            return AnswerResponse(write)

    add("/tokenize", _tokenize)
    add("/v1/messages/count_tokens", _count_tokens)
    add("/detokenize", _detokenize)
    return routes
