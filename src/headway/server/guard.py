"""What a request must pass before any work is done for it: its key."""

import re
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headway.core.errors import HeadwayError
from headway.server.errors import HttpError
from headway.server.keys import Keys

_OPEN_PATHS = re.compile(r"/|/health|/lab|/static/[a-z]+\.(js|css)")

Refuse = Callable[[HeadwayError, Scope], Response]
"""Answers an error that a request met."""


class KeyGuard:
    """Stands before the router, so that no route can be added unguarded by mistake."""

    def __init__(self, app: ASGIApp, keys: Keys, refuse: Refuse) -> None:
        self._app = app
        self._keys = keys
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and not _OPEN_PATHS.fullmatch(scope["path"])
        if is_guarded and (error := self._identify(scope)):
            await self._refuse(error, scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _identify(self, scope: Scope) -> HttpError | None:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        caller = scope["caller"] = self._keys.caller(keys[0].strip()) or self._keys.caller(keys[1])
        if caller is None:
            message = "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key`."
            return HttpError(401, "invalid_api_key", message)
        if caller.metrics_only and scope["path"] != "/metrics":
            return HttpError(403, "permission_denied", "This API key may only read /metrics.")
        return None
