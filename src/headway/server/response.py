"""Sends an exchange's answer, and gives it up the moment that its client leaves."""

import asyncio
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headway.server.gateway import Generator
from headway.server.protocols.exchange import Exchange, to_json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ExchangeResponse(Response):
    """The status line waits for the first token, so a request that fails in the queue gets one."""

    def __init__(self, exchange: Exchange[Any], generator: Generator) -> None:
        super().__init__()
        self._exchange = exchange
        self._generator = generator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(until_disconnect())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._exchange.body.stream:
            body = to_json(await self._exchange.answer(self._generator))
            await Response(body, media_type="application/json")(scope, receive, send)
            return
        begun = False

        async def write(events: str) -> None:
            nonlocal begun
            if not begun:
                begun = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
            await send({"type": "http.response.body", "body": events.encode(), "more_body": True})

        await self._exchange.stream(self._generator, write)
        await send({"type": "http.response.body"})
