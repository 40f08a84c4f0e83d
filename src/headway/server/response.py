"""Sends an answer as fast as its client reads, and gives it up when the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headway.server.spool import Spool

EVENT_STREAM = b"text/event-stream; charset=utf-8"

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Answer:
    """Where an answer is written. Writing never waits for the client."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.body = spool.buffer()
        self.is_stream = False
        self.stream_type = EVENT_STREAM
        self.ready = asyncio.Event()

    def send_events(self) -> None:
        """Makes this a stream, and lets the client have what has been written so far."""
        self.is_stream = True
        self.ready.set()


class AnswerResponse(Response):
    """The status line waits for the first event, so a request that fails before that gets one."""

    def __init__(self, write: Callable[[Answer], Awaitable[None]]) -> None:
        super().__init__()
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with Spool() as spool:
            answer = Answer(spool)
            writing = asyncio.ensure_future(self._write(answer))
            writing.add_done_callback(lambda _: answer.ready.set())
            sending = asyncio.create_task(_send(answer, writing, send))
            leaving = asyncio.create_task(until_disconnect())
            try:
                await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
                if sending.done():
                    sending.result()
            finally:
                for task in (writing, sending, leaving):
                    task.cancel()


async def _send(answer: Answer, writing: asyncio.Future[None], send: Send) -> None:
    body = answer.body
    await answer.ready.wait()
    if answer.is_stream:
        headers = [(b"content-type", answer.stream_type), *_STREAM_HEADERS]
    else:
        writing.result()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % body.size)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    while body.size or not writing.done():
        if not body.size:
            answer.ready.clear()
            await answer.ready.wait()
            continue
        await send({"type": "http.response.body", "body": body.read(), "more_body": True})
        if body.size:
            await asyncio.sleep(0)  # Sending waits only for a client that is behind.
    writing.result()
    await send({"type": "http.response.body"})
