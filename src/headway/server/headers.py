"""Headers that every response gets: its request's id, and leave for other sites' pages."""

import re
import uuid
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.core.errors import OptionError
from headway.server.request_log import with_request_log

_ID = re.compile(rb"[A-Za-z0-9_.:-]{1,64}")
# OpenAI's clients read the first, and Anthropic's the second.
_ID_HEADERS = ("x-request-id", "request-id")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/,\"*]+")


def check_origins(origins: Sequence[str]) -> None:
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise OptionError(
                f"--allowed-origins: {origin!r} is not * or an origin such as "
                "https://chat.example.org, with no path; repeat the flag for several"
            )


def with_headers(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Goes around the whole application, so that refusals and crashes get them too."""
    if origins:
        exposed = [*_ID_HEADERS, "retry-after"]
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=exposed)
    app = with_request_log(app)

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(b"x-request-id", b"")
        name = scope["request_id"] = given.decode() if _ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = [(header.encode(), name.encode()) for header in _ID_HEADERS]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            await send(message)

        await app(scope, receive, send_with_id)

    return identified
