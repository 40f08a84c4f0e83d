"""The routes."""

import asyncio
import logging
import time
from functools import cache
from types import SimpleNamespace
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Lifespan

from headway.core.errors import HeadwayError, InvalidRequest
from headway.server.bodies import Body, DetokenizeBody, ModelBody, TokenizeBody
from headway.server.errors import HttpError, error_response
from headway.server.guard import KeyGuard, Refuse, read_json
from headway.server.keys import Keys
from headway.server.openapi import describe_api
from headway.server.protocols.chat import Chat
from headway.server.protocols.chat_body import ConversationBody
from headway.server.protocols.completions import Completion
from headway.server.protocols.exchange import Exchange, Json
from headway.server.protocols.messages import Messages
from headway.server.protocols.messages_body import CountBody
from headway.server.protocols.responses import Responses
from headway.server.response import ExchangeResponse
from headway.server.service import Service

logger = logging.getLogger(__name__)

EXCHANGES: dict[str, type[Exchange[Any]]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_BODIES: dict[str, tuple[type[Body], ...]] = {
    **{path: (kind.schema,) for path, kind in EXCHANGES.items()},
    "/v1/messages/count_tokens": (CountBody,),
    "/tokenize": (TokenizeBody, ConversationBody),
    "/detokenize": (DetokenizeBody,),
}
_ABSENT = {"/v1/embeddings": "Embeddings", "/v1/images/": "Images", "/v1/audio/": "Audio files"}


def create_bare_app(
    keys: Keys, refuse: Refuse = error_response, lifespan: Lifespan[FastAPI] | None = None
) -> FastAPI:
    """With the guard and the shape of errors, and no routes."""

    async def on_error(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {path[:100]}"
            if absent := [name for start, name in _ABSENT.items() if path.startswith(start)]:
                message += f". {absent[0]} are not supported; Headway generates text."
            code = "not_found" if error.status_code == 404 else "method_not_allowed"
            response = error_response(HttpError(error.status_code, code, message), path)
            response.headers.update(error.headers or {})
            return response
        known = error if isinstance(error, HeadwayError) else HeadwayError("Internal error.")
        return refuse(known, path)

    app = FastAPI(
        lifespan=lifespan,
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((HeadwayError, HTTPException, Exception), on_error),
    )
    app.add_middleware(KeyGuard, keys=keys, refuse=refuse)
    return app


def create_app(service: Service, keys: Keys) -> FastAPI:
    def refuse(error: HeadwayError, path: str) -> Response:
        # The engine records the rest. A message may quote the request, so it is not logged.
        if isinstance(error, InvalidRequest | HttpError):
            cause = error.code or "invalid_request"
            service.count_refusal(cause)
            logger.info("refused: %s", cause)
        return error_response(error, path)

    app = create_bare_app(keys, refuse, lambda app: service.running())
    for routes in (
        _generation_routes(service),
        _token_routes(service),
        _status_routes(service, keys),
    ):
        app.include_router(routes)
    return app


def _generation_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    def add(path: str, kind: type[Exchange[Any]]) -> None:
        @routes.post(path)
        async def generate(request: Request) -> Response:
            exchange = kind(service.models, await read_json(request), request.scope["request_id"])
            await exchange.prepare(request.scope["caller"])
            return ExchangeResponse(exchange, service.generator(exchange.name))

    for path, kind in EXCHANGES.items():
        add(path, kind)
    return routes


def _token_routes(service: Service) -> APIRouter:
    routes = APIRouter()
    # Counting a huge text is slow, and must not take every thread that prompts are read on.
    turn = asyncio.Lock()

    async def count(body: ConversationBody | TokenizeBody) -> Json:
        model = service.models[body.chosen_among(service.models)]

        def encode() -> list[int]:
            if isinstance(body, TokenizeBody):
                return model.tokenizer.encode(body.prompt, body.add_special_tokens)
            return model.tokenizer.encode(model.turn(body.conversation()).prompt, False)

        async with turn:
            tokens = await asyncio.to_thread(encode)
        return {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens}

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        given = await read_json(request)
        is_chat = isinstance(given, dict) and given.get("messages") is not None
        body = ConversationBody.read(given) if is_chat else TokenizeBody.read(given)
        return JSONResponse(await count(body))

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        counted = await count(CountBody.read(await read_json(request)).as_chat())
        return JSONResponse({"input_tokens": counted["count"]})

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = DetokenizeBody.read(await read_json(request))
        model = service.models[body.chosen_among(service.models)]
        model.check_token_ids(body.tokens, "tokens")
        async with turn:
            return JSONResponse(
                {"prompt": await asyncio.to_thread(model.tokenizer.decode, body.tokens)}
            )

    return routes


def _status_routes(service: Service, keys: Keys) -> APIRouter:
    routes, created = APIRouter(), int(time.time())

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "headway",
            "max_model_len": service.models[name].max_model_len,
        }

    @routes.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": list(map(card, service.models))}

    @routes.get("/v1/models/{wanted:path}")
    async def get_model(wanted: str) -> Json:
        return card(ModelBody.read({"model": wanted}).chosen_among(service.models))

    @routes.get("/health")
    async def health() -> Response:
        failure = service.failure
        return error_response(failure) if failure else JSONResponse({"status": "ok"})

    @routes.get("/metrics")
    async def read_metrics() -> Response:
        families = await service.collect_metrics()
        collected: Any = SimpleNamespace(collect=lambda: families)
        return Response(generate_latest(collected), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/openapi.json")
    @cache
    def describe() -> Json:
        return describe_api(_BODIES, keys.required)

    return routes
