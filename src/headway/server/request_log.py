"""One log line for each request. It holds no prompt, reply or secret."""

import logging
import time
from collections.abc import Sequence as Listed
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.core.errors import HeadwayError, InvalidRequest
from headway.core.logs import Event
from headway.core.sequence import Sequence
from headway.server.errors import cause_of

logger = logging.getLogger(__name__)

# The status that nginx logs for a client that left before its answer began.
_CLIENT_LEFT = 499
_LONGEST_PATH, _LONGEST_CAUSE = 100, 400
# Monitors and pages ask for these all day.
_ROUTINE_PATHS = ("/health", "/metrics", "/dashboard/state", "/static/")


@dataclass
class Outcome:
    """What the routes have learnt of a request. It is in the scope, as `outcome`."""

    model: str = ""
    sequences: Listed[Sequence] = ()
    error: HeadwayError | None = None


def sequence_fields(sequences: Listed[Sequence]) -> dict[str, object]:
    """The counts are totals. The times are the first sequence's, where its engine is at hand."""
    first = sequences[0]
    # The choices of a prompt share it.
    prompts = {id(each.request.prompt): each for each in reversed(sequences)}.values()
    moments = {"queue_ms": first.started_at, "ttft_ms": first.first_token_at}
    return {
        **({"user": first.tenant.user} if first.tenant.user else {}),
        "prompt": sum(each.prompt_length for each in prompts),
        "cached": sum(each.cached_tokens for each in prompts),
        "reply": sum(each.reply_length for each in sequences),
        **{name: round(1000 * (at - first.arrived_at)) for name, at in moments.items() if at},
    }


def error_fields(error: HeadwayError) -> dict[str, object]:
    param = error.param if isinstance(error, InvalidRequest) else None
    field = {"field": param} if param else {}
    return {"code": cause_of(error), **field, "cause": error.summary[:_LONGEST_CAUSE]}


def with_request_log(app: ASGIApp) -> ASGIApp:
    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        scope["outcome"] = Outcome()
        started, path, status, is_whole = time.monotonic(), scope["path"], _CLIENT_LEFT, False

        async def send_and_note(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = "status" not in message and not message.get("more_body")
            await send(message)

        try:
            await app(scope, receive, send_and_note)
        finally:
            _log(scope, path, status, is_whole, time.monotonic() - started)

    return logged


def _log(scope: Scope, path: str, status: int, is_whole: bool, seconds: float) -> None:
    outcome: Outcome = scope["outcome"]
    level = logging.WARNING if status >= 500 else logging.INFO
    if status < 400 and path.startswith(_ROUTINE_PATHS):
        level = logging.DEBUG
    if not logger.isEnabledFor(level):
        return
    caller, client = scope.get("caller"), scope.get("client")
    fields: dict[str, object] = {
        "id": scope["request_id"],
        "key": caller.name if caller else "",
        "client": client[0] if client else "",
        "route": f"{scope['method']} {path[:_LONGEST_PATH]}",
        "status": status,
        "ms": round(1000 * seconds),
    }
    if outcome.sequences:
        fields |= {"model": outcome.model, **sequence_fields(outcome.sequences)}
    if outcome.error:
        fields |= error_fields(outcome.error)
    elif not is_whole:
        fields["finish"] = "cancelled"
    elif outcome.sequences:
        # A stop string ends a reply before its engine knows.
        fields["finish"] = outcome.sequences[0].finish or "stop"
    logger.log(level, Event("request", fields))
