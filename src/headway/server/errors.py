"""Errors as HTTP statuses, in OpenAI's shape."""

import math
from typing import Any

from starlette.responses import JSONResponse

from headway.core.errors import (
    EngineError,
    HeadwayError,
    InvalidRequest,
    Overloaded,
    QueueTimeout,
    RequestTimeout,
)

_LONGEST_RETRY_AFTER = 60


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


def error_response(error: HeadwayError) -> JSONResponse:
    status, body = describe(error)
    response = JSONResponse(body, status)
    if isinstance(error, Overloaded):
        seconds = min(max(1, math.ceil(error.retry_after)), _LONGEST_RETRY_AFTER)
        response.headers["Retry-After"] = str(seconds)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
