"""The routes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Lifespan

from headway.assembly.model import Model
from headway.core.errors import HeadwayError, InvalidRequest
from headway.engine.records import RequestLog
from headway.server.bodies import Conversation, DetokenizeBody, ModelBody, TokenizeBody
from headway.server.chat import Chat
from headway.server.completions import Completion
from headway.server.errors import HttpError, error_response
from headway.server.exchange import Json, check_model_name
from headway.server.gateway import Gateway
from headway.server.guard import KeyGuard, read_json
from headway.server.keys import Keys
from headway.server.metrics import Metrics
from headway.server.response import ExchangeResponse

logger = logging.getLogger(__name__)

EXCHANGES: dict[str, type[Completion | Chat]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
}


def create_bare_app(
    keys: Keys,
    refuse: Callable[[HeadwayError], Response] = error_response,
    lifespan: Lifespan[FastAPI] | None = None,
) -> FastAPI:
    """With the guard and the shape of errors, and no routes."""

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path[:100]}"
            code = "not_found" if error.status_code == 404 else "method_not_allowed"
            return error_response(HttpError(error.status_code, code, message))
        return refuse(error if isinstance(error, HeadwayError) else HeadwayError("Internal error."))

    app = FastAPI(
        title="Headway",
        version=version("headway"),
        lifespan=lifespan,
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((HeadwayError, HTTPException, Exception), on_error),
    )
    app.add_middleware(KeyGuard, keys=keys, refuse=refuse)
    return app


def create_app(model: Model, name: str, keys: Keys) -> FastAPI:
    metrics = Metrics(model, name)
    model.engine.observers += [metrics, RequestLog()]

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Gateway]]:
        with closing(Gateway(model)) as gateway:
            yield {"gateway": gateway}

    def refuse(error: HeadwayError) -> Response:
        # The engine records the rest. A message may quote the request, so it is not logged.
        if isinstance(error, InvalidRequest | HttpError):
            cause = error.code or "invalid_request"
            metrics.count_refusal(cause)
            logger.info("refused: %s", cause)
        return error_response(error)

    app = create_bare_app(keys, refuse, lifespan)
    app.state.refusals = metrics.refusals
    for routes in (
        _generation_routes(model, name),
        _token_routes(model, name),
        _status_routes(model, name, metrics),
    ):
        app.include_router(routes)
    return app


def _generation_routes(model: Model, name: str) -> APIRouter:
    routes = APIRouter()

    def add(path: str, kind: type[Completion | Chat]) -> None:
        @routes.post(path)
        async def generate(request: Request) -> Response:
            exchange = kind(model, name, await read_json(request))
            await exchange.prepare(request.scope["caller"])
            return ExchangeResponse(exchange, request.state.gateway)

    for path, kind in EXCHANGES.items():
        add(path, kind)
    return routes


def _token_routes(model: Model, name: str) -> APIRouter:
    routes = APIRouter()
    # Counting a huge text is slow, and must not take every thread that prompts are read on.
    turn = asyncio.Lock()

    def encode(body: Conversation | TokenizeBody) -> list[int]:
        if isinstance(body, TokenizeBody):
            return model.tokenizer.encode(body.prompt, body.add_special_tokens)
        text = model.template.render(
            body.plain_messages, body.add_generation_prompt, body.chat_template_kwargs
        )
        return model.tokenizer.encode(text, add_special_tokens=False)

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        given = await read_json(request)
        is_chat = isinstance(given, dict) and given.get("messages") is not None
        body = Conversation.read(given) if is_chat else TokenizeBody.read(given)
        check_model_name(body, name)
        async with turn:
            tokens = await asyncio.to_thread(encode, body)
        return JSONResponse(
            {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens}
        )

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = DetokenizeBody.read(await read_json(request))
        check_model_name(body, name)
        model.check_token_ids(body.tokens, "tokens")
        async with turn:
            return JSONResponse(
                {"prompt": await asyncio.to_thread(model.tokenizer.decode, body.tokens)}
            )

    return routes


def _status_routes(model: Model, name: str, metrics: Metrics) -> APIRouter:
    routes = APIRouter()
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "headway",
        "max_model_len": model.max_model_len,
    }

    @routes.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @routes.get("/v1/models/{wanted:path}")
    async def get_model(wanted: str) -> Json:
        check_model_name(ModelBody.read({"model": wanted}), name)
        return card

    @routes.get("/health")
    async def health() -> Response:
        failure = model.engine.failure
        return error_response(failure) if failure else JSONResponse({"status": "ok"})

    @routes.get("/metrics")
    async def read_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return routes
