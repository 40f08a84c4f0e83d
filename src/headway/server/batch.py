"""Answers a file of requests in OpenAI's batch format, without HTTP."""

import asyncio
import json
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from headway.core.errors import HeadwayError, InvalidRequest
from headway.loader.model import AnyModel
from headway.server.app import EXCHANGES
from headway.server.bodies import parse_json
from headway.server.errors import describe
from headway.server.gateway import Gateway
from headway.server.keys import Caller
from headway.server.preparer import Arrival, Asked, Preparer
from headway.server.protocols.exchange import Json
from headway.server.response import Answer
from headway.server.spool import Spool


async def answer_lines(
    model: AnyModel, name: str, lines: Iterable[tuple[int, str]], write: Callable[[Json], None]
) -> None:
    """Writes a row for each numbered line, in order. If interrupted, it writes those it has."""
    in_flight = asyncio.Semaphore(2 * model.engine.scheduler.config.slots)
    rows: deque[asyncio.Task[Json]] = deque()

    with closing(Gateway(model)) as gateway, closing(Preparer({})) as preparer:
        try:
            for number, line in lines:
                await in_flight.acquire()
                answering = _answer({name: model}, preparer, gateway, number, line)
                rows.append(asyncio.create_task(answering))
                rows[-1].add_done_callback(lambda _: in_flight.release())
                while rows and rows[0].done():
                    write(rows.popleft().result())
            while rows:
                await asyncio.wait([rows[0]])
                write(rows.popleft().result())
        except asyncio.CancelledError:
            for row in rows:
                if row.done():
                    write(row.result())
            raise


async def _answer(
    models: dict[str, AnyModel], preparer: Preparer, gateway: Gateway, number: int, line: str
) -> Json:
    row: Json = {
        "id": f"batch_req_{uuid.uuid4().hex}",
        "custom_id": None,
        "response": None,
        "error": None,
    }
    try:
        request = _parse(line)
        row["custom_id"] = request.get("custom_id")
        url = request.get("url")
        if not isinstance(url, str) or url not in EXCHANGES:
            raise InvalidRequest(f"url must be one of {', '.join(EXCHANGES)}.", "url")
        if str(request.get("method") or "POST").upper() != "POST":
            raise InvalidRequest("method must be POST.", "method")
        exchange = await preparer.prepare(
            lambda: EXCHANGES[url](models, request.get("body"), uuid.uuid4().hex),
            Arrival(Caller(), len(line)),
        )
        body = await _whole(exchange, gateway)
        row["response"] = {"status_code": 200, "request_id": exchange.id, "body": body}
    except HeadwayError as error:
        problem = describe(error)[1]["error"]
        row["error"] = {
            "code": problem["code"] or problem["type"],
            "message": f"Line {number}: {error}",
        }
    return row


async def _whole(exchange: Asked, gateway: Gateway) -> Any:
    with Spool() as spool:
        answer = Answer(spool)
        await exchange.write_whole(gateway, answer)
        return json.loads(b"".join(iter(answer.body.read, b"")))


def _parse(line: str) -> Json:
    request = parse_json(line)
    if not isinstance(request, dict):
        raise InvalidRequest("Each line must be a JSON object with a url and a body.")
    return request
