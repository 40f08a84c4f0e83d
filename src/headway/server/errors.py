"""Errors as HTTP statuses, in OpenAI's shape, Anthropic's or Ollama's."""

import json
import math
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse, Response

from headway.core.errors import (
    ContextOverflow,
    EngineError,
    HeadwayError,
    InvalidRequest,
    KeyLimitReached,
    Overloaded,
    QueueTimeout,
    RequestTimeout,
)

KEY_LIMIT = "max_concurrent"

_LONGEST_RETRY_AFTER = 60
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class HttpError(HeadwayError):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def describe(error: HeadwayError) -> tuple[int, dict[str, Any]]:
    code: str | None
    match error:
        case InvalidRequest():
            status, kind, code = 400, "invalid_request_error", error.code
        case HttpError():
            status, kind, code = error.status, "invalid_request_error", error.code
        case QueueTimeout():
            status, kind, code = 503, "overloaded_error", error.limit
        case Overloaded():
            status, kind, code = 429, "rate_limit_error", error.limit
        case RequestTimeout():
            status, kind, code = 504, "timeout_error", "timeout"
        case EngineError():
            status, kind, code = 503, "server_error", "engine_failed"
        case _:
            status, kind, code = 500, "server_error", None
    param = error.param if isinstance(error, InvalidRequest) else None
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def cause_of(error: HeadwayError) -> str:
    """The error's code, except that a key's own limit is told from the server's slots."""
    if isinstance(error, KeyLimitReached):
        return KEY_LIMIT
    status, body = describe(error)
    return str(body["error"]["code"] or ("invalid_request" if status == 400 else "internal_error"))


def describe_for_anthropic(error: HeadwayError) -> tuple[int, dict[str, Any]]:
    status, _ = describe(error)
    message = str(error)
    if isinstance(error, ContextOverflow):
        # Claude Code recognises these words, and shortens its history by the difference.
        most = min(error.limit, error.tokens - 1)
        message = f"prompt is too long: {error.tokens} tokens > {most} maximum. {message}"
    kind = _ANTHROPIC_KINDS.get(status, "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def is_from_codex(headers: Mapping[str, str]) -> bool:
    return "originator" in headers or "codex" in headers.get("user-agent", "").lower()


def overflow_as_event(error: HeadwayError) -> Response:
    """Codex shortens its history for this event, but many of its versions give up on a 400."""
    failure = {"code": "context_length_exceeded", "message": str(error)}
    response = {"object": "response", "status": "failed", "output": [], "error": failure}
    event = {"type": "response.failed", "sequence_number": 0, "response": response}
    text = f"event: response.failed\ndata: {json.dumps(event)}\n\n"
    return Response(text, media_type="text/event-stream")


def error_response(error: HeadwayError, path: str = "") -> JSONResponse:
    status, body = (describe_for_anthropic if path.startswith("/v1/messages") else describe)(error)
    if path.startswith("/api/"):
        body = {"error": str(error)}
    response = JSONResponse(body, status)
    if isinstance(error, Overloaded):
        seconds = min(max(1, math.ceil(error.retry_after)), _LONGEST_RETRY_AFTER)
        response.headers["Retry-After"] = str(seconds)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
