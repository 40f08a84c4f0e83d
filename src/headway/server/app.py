"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import cache
from types import SimpleNamespace
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Lifespan, Scope

from headway.core.errors import ContextOverflow, HeadwayError, InvalidRequest
from headway.server.bodies import Body, DetokenizeBody, ModelBody, TokenizeBody, takes_images
from headway.server.errors import (
    HttpError,
    cause_of,
    error_response,
    is_from_codex,
    overflow_as_event,
)
from headway.server.guard import KeyGuard, Refuse
from headway.server.keys import Keys
from headway.server.ollama_routes import ollama_routes
from headway.server.openapi import describe_api
from headway.server.preparer import Asked, PreparationTimeout, Preparer
from headway.server.protocols.chat import Chat
from headway.server.protocols.chat_body import ConversationBody
from headway.server.protocols.completions import Completion
from headway.server.protocols.embeddings import Embeddings
from headway.server.protocols.exchange import Exchange, Json
from headway.server.protocols.messages import Messages
from headway.server.protocols.messages_body import CountBody
from headway.server.protocols.ollama import OllamaChat, OllamaGenerate
from headway.server.protocols.ollama_body import ShowBody
from headway.server.protocols.ollama_embed import Embed, OlderEmbed
from headway.server.protocols.rerank import Rerank
from headway.server.protocols.responses import Responses
from headway.server.protocols.responses_body import SHARED_FIELDS
from headway.server.reloading import RELOAD_FAILED
from headway.server.response import Answer, AnswerResponse
from headway.server.service import Service
from headway.server.token_routes import token_routes
from headway.server.upload import Upload

EXCHANGES: dict[str, type[Asked]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/embeddings": Embeddings,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), Rerank),
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
    "/api/embed": Embed,
    "/api/embeddings": OlderEmbed,
}
_BODIES: dict[str, tuple[type[Body], ...]] = {
    **{path: (kind.schema,) for path, kind in EXCHANGES.items()},
    "/v1/messages/count_tokens": (CountBody,),
    "/tokenize": (TokenizeBody, ConversationBody),
    "/detokenize": (DetokenizeBody,),
    "/api/show": (ShowBody,),
}
_ABSENT = {
    ("/v1/images/",): "Images are not supported as output; Headway generates text.",
    ("/v1/audio/",): "Audio files are not supported; Headway generates text.",
    ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"): "A client cannot change "
    "this server's models; its operator names them to `headway serve`.",
}


def _refuse(error: HeadwayError, scope: Scope) -> Response:
    scope["outcome"].error = error
    return error_response(error, scope["path"])


def create_bare_app(
    keys: Keys, refuse: Refuse = _refuse, lifespan: Lifespan[FastAPI] | None = None
) -> FastAPI:
    """With the guard and the shape of errors, and no routes."""

    async def on_error(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {path[:100]}"
            if absent := [why for starts, why in _ABSENT.items() if path.startswith(starts)]:
                message += f". {absent[0]}"
            code = "not_found" if error.status_code == 404 else "method_not_allowed"
            response = _refuse(HttpError(error.status_code, code, message), request.scope)
            response.headers.update(error.headers or {})
            return response
        known = error if isinstance(error, HeadwayError) else HeadwayError("Internal error.")
        refusal = refuse(known, request.scope)
        overflows = isinstance(error, ContextOverflow) and path == "/v1/responses"
        return overflow_as_event(known) if overflows and is_from_codex(request.headers) else refusal

    app = FastAPI(
        lifespan=lifespan,
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((HeadwayError, HTTPException, Exception), on_error),
    )
    app.add_middleware(KeyGuard, keys=keys, refuse=refuse)
    return app


def create_app(service: Service, keys: Keys) -> FastAPI:
    def refuse(error: HeadwayError, scope: Scope) -> Response:
        # The engine counts the rest.
        if isinstance(error, InvalidRequest | HttpError | PreparationTimeout):
            service.count_refusal(cause_of(error))
        return _refuse(error, scope)

    used_fields = {path: _fields_of(bodies) for path, bodies in _BODIES.items()}
    preparer = Preparer(used_fields, service.request_timeout)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(preparer):
            async with service.running(), keys.reloader.running():
                yield

    app = create_bare_app(keys, refuse, lifespan)
    for routes in (
        _generation_routes(service, preparer),
        token_routes(service.catalogue, preparer),
        ollama_routes(service, preparer),
        _status_routes(service, keys),
    ):
        app.include_router(routes)
    return app


def _fields_of(bodies: tuple[type[Body], ...]) -> set[str]:
    named = {name for body in bodies for name in (*body.model_fields, *body.unsupported)}
    return named | SHARED_FIELDS


def _generation_routes(service: Service, preparer: Preparer) -> APIRouter:
    routes = APIRouter()

    def add(path: str, kind: type[Asked]) -> None:
        @routes.post(path)
        async def generate(request: Request) -> Response:
            upload = await Upload.receive(request, takes_images(service.models))

            def make() -> Asked:
                return kind(service.catalogue, upload.parse(), request.scope["request_id"])

            async def write(answer: Answer) -> None:
                with closing(upload):
                    arrival = await preparer.open(upload, request.scope["caller"])
                    exchange = await preparer.prepare(make, arrival)
                generator, outcome = service.generator(exchange.name), request.scope["outcome"]
                outcome.model, outcome.sequences = exchange.name, exchange.sequences
                if isinstance(exchange, Exchange) and exchange.body.stream:
                    outcome.error = await exchange.write_events(generator, answer)
                else:
                    await exchange.write_whole(generator, answer)

            return AnswerResponse(write)

    for path, kind in EXCHANGES.items():
        add(path, kind)
    return routes


def _status_routes(service: Service, keys: Keys) -> APIRouter:
    routes, created = APIRouter(), int(time.time())

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "headway",
            "max_model_len": service.catalogue[name].max_model_len,
            "task": service.catalogue[name].task,
        }

    @routes.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": list(map(card, service.catalogue))}

    @routes.get("/v1/models/{wanted:path}")
    async def get_model(wanted: str) -> Json:
        name = ModelBody.read({"model": wanted}).chosen_among(service.catalogue)
        return card(wanted or name)

    @routes.get("/health")
    async def health(request: Request) -> Response:
        failure = service.failure
        return _refuse(failure, request.scope) if failure else JSONResponse({"status": "ok"})

    @routes.get("/metrics")
    async def read_metrics() -> Response:
        families = [*await service.collect_metrics(), *RELOAD_FAILED.collect()]
        collected: Any = SimpleNamespace(collect=lambda: families)
        return Response(generate_latest(collected), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/openapi.json")
    @cache
    def description() -> Json:
        return describe_api(_BODIES, keys.required)

    return routes
