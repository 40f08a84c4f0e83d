"""Sends a workload to any OpenAI-compatible server, and times each token."""

import asyncio
import json
import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import aiohttp

from headway.core.errors import OptionError
from headway.loadtest.server_metrics import Scrape, ServerView, interpret
from headway.workloads.report import Outcome, Report, Targets, Timing, summarise
from headway.workloads.workload import Request, Workload

Api = Literal["completions", "chat"]

# Ids that every vocabulary has, and words that most spell as one token.
_TOKEN_IDS = range(16, 256)
_WORDS_AS_TEXT = (
    "the of and to in is for on that with as at by from it be or an was are this not have had but "
    "all one two new time year way day man world life hand part place work week case point home"
)
WORDS = _WORDS_AS_TEXT.split()
_SCRAPE_SECONDS = 1.0
_SILENCE_SECONDS = 600


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None
    api: Api = "completions"
    api_key: str | None = field(default=None, repr=False)
    ignore_eos: bool = True

    @property
    def root(self) -> str:
        url = self.url if "://" in self.url else f"http://{self.url}"
        return url.rstrip("/").removesuffix("/v1")

    def with_model(self) -> "Endpoint":
        """The server's first, unless one is named."""

        async def ask() -> str:
            async with self.session() as http:
                return await first_model(http, self)

        return replace(self, model=self.model or asyncio.run(ask()))

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            read_bufsize=2**20,
        )


class Measurement(NamedTuple):
    timings: list[Timing]
    server: ServerView | None
    model: str | None = None
    rate: float | None = None
    """That was offered, unless users waited for their replies."""

    def report(self, targets: Targets) -> Report:
        report = summarise(self.timings, targets)
        return replace(report, queue_ms=self.server.queue_ms) if self.server else report


def load_test(
    endpoint: Endpoint,
    workload: Workload,
    on_done: Callable[[], None] = lambda: None,
    seconds: float | None = None,
) -> Measurement:
    """After `seconds`, if given, every client leaves."""
    endpoint = endpoint.with_model()

    async def run() -> Measurement:
        async with endpoint.session() as http:
            return await _Run(http, endpoint, on_done).run(workload, seconds)

    return asyncio.run(run())


async def first_model(http: aiohttp.ClientSession, endpoint: Endpoint) -> str:
    url = f"{endpoint.root}/v1/models"
    try:
        async with http.get(url, timeout=aiohttp.ClientTimeout(30)) as reply:
            if reply.status in (401, 403):
                raise OptionError(f"{url} needs a valid --api-key")
            reply.raise_for_status()
            return str((await reply.json(content_type=None))["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise OptionError(f"cannot reach {url}: {str(error) or 'it did not answer'}") from error
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError) as error:
        raise OptionError(f"{url} lists no model; name one with --model") from error


class _Run:
    def __init__(
        self, http: aiohttp.ClientSession, endpoint: Endpoint, on_done: Callable[[], None]
    ) -> None:
        self._http = http
        self._endpoint = endpoint
        self._on_done = on_done
        self._timings: list[Timing] = []
        self._scrapes: list[Scrape] = []
        # New text for each run, so that the server's prefix cache has nothing from the last.
        self._salt = secrets.token_hex()
        self._origin = 0.0

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    async def run(self, workload: Workload, seconds: float | None) -> Measurement:
        await self._scrape()
        self._origin = time.perf_counter()
        watching = asyncio.create_task(self._watch())
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as clients:
                await self._offer(workload, clients)
        watching.cancel()
        elapsed = self._now()
        await self._scrape()
        server = interpret(self._scrapes, elapsed)
        return Measurement(self._timings, server, self._endpoint.model, workload.rate)

    async def _offer(self, workload: Workload, clients: asyncio.TaskGroup) -> None:
        unsent = zip(workload.requests, workload.pauses(), strict=True)

        async def user() -> None:
            for request, pause in unsent:
                await asyncio.sleep(pause)
                await self._send(request, self._body(request), self._now())

        if workload.concurrency:
            for _ in range(min(workload.concurrency, len(workload.requests))):
                clients.create_task(user())
            return
        for request in workload.requests:
            body = self._body(request)
            await asyncio.sleep(request.at - self._now())
            # Timed from the plan, so that falling behind cannot flatter the server.
            clients.create_task(self._send(request, body, min(request.at, self._now())))

    def _body(self, request: Request) -> dict[str, Any]:
        chat = self._endpoint.api == "chat"
        alphabet: Any = WORDS if chat else _TOKEN_IDS
        prompt: list[Any] = []
        own = request.prompt - sum(length for _, length in request.shared)
        for name, length in (*request.shared, (request.name, own)):
            seed = None if name is None else f"{self._salt} {name}"
            prompt += random.Random(seed).choices(alphabet, k=length)
        body = {
            "model": self._endpoint.model,
            "max_tokens": request.reply,
            **({"ignore_eos": True} if self._endpoint.ignore_eos else {}),
            "stream": True,
            "stream_options": {"include_usage": True},
            **{name: v for name in ("user", "priority") if (v := getattr(request, name))},
        }
        if chat:
            return body | {"messages": [{"role": "user", "content": " ".join(prompt)}]}
        return body | {"prompt": prompt}

    async def _send(self, request: Request, body: dict[str, Any], sent: float) -> None:
        timing = Timing(request, sent, outcome=Outcome.CANCELLED)
        self._timings.append(timing)
        path = "chat/completions" if self._endpoint.api == "chat" else "completions"
        try:
            async with self._http.post(f"{self._endpoint.root}/v1/{path}", json=body) as reply:
                if reply.status == 200:
                    timing.outcome, timing.cause = await self._read(reply, timing)
                else:
                    timing.outcome, timing.cause = _refusal(reply.status, await reply.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            timing.outcome, timing.cause = Outcome.FAILED, str(error)[:200] or "no answer"
        except (ValueError, AttributeError, LookupError, TypeError):
            timing.outcome, timing.cause = Outcome.FAILED, "the stream is not in OpenAI's format"
        finally:
            timing.tokens = timing.tokens or len(timing.token_times)
            timing.ended = self._now()
            self._on_done()

    async def _read(self, reply: aiohttp.ClientResponse, timing: Timing) -> tuple[Outcome, str]:
        finished, opened = False, None
        async for line in reply.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if event.get("error"):
                return Outcome.FAILED, _describe(event)
            if event.get("usage"):
                timing.tokens = int(event["usage"]["completion_tokens"])
                details = event["usage"].get("prompt_tokens_details") or {}
                # A chat template's own tokens are cached too, and are no part of the workload.
                timing.cached = min(int(details.get("cached_tokens") or 0), timing.request.prompt)
            for choice in event.get("choices") or ():
                finished = finished or bool(choice.get("finish_reason"))
                if _is_token(choice, len(timing.token_times), timing.request.reply):
                    timing.token_times.append(self._now())
                elif not timing.token_times:
                    opened = self._now()
            if len(timing.token_times) == timing.request.leaves_after:
                reply.close()
                return Outcome.CANCELLED, ""
        if opened is not None and timing.tokens == len(timing.token_times) + 1:
            timing.token_times.insert(0, opened)  # It was a token after all, with its text held.
        if not finished or not timing.token_times:
            return Outcome.FAILED, "the stream ended early"
        short = 0 < timing.tokens < timing.request.reply
        return Outcome.COMPLETED, "completed with fewer tokens than asked" * short

    async def _watch(self) -> None:
        while self._scrapes:
            await asyncio.sleep(_SCRAPE_SECONDS)
            await self._scrape()

    async def _scrape(self) -> None:
        url, patience = f"{self._endpoint.root}/metrics", aiohttp.ClientTimeout(5)
        with suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._http.get(url, timeout=patience, raise_for_status=True) as reply:
                self._scrapes.append(Scrape(await reply.text()))


def _is_token(choice: dict[str, Any], seen: int, wanted: int) -> bool:
    """Some servers send an empty chunk for the role before any token, or for the end after all."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for name, value in delta.items() if name != "role"):
        return True
    return seen < wanted if choice.get("finish_reason") else "role" not in delta


def _refusal(status: int, body: bytes) -> tuple[Outcome, str]:
    try:
        cause = _describe(json.loads(body))
    except (ValueError, AttributeError):
        cause = ""
    refused = status in (429, 503) or cause == "context_length_exceeded"
    return Outcome.REJECTED if refused else Outcome.FAILED, f"{status} {cause}".strip()


def _describe(body: dict[str, Any]) -> str:
    error = body.get("error", body)
    if not isinstance(error, dict):
        return str(error)[:200]
    return str(error["code"] if isinstance(error.get("code"), str) else error.get("message"))[:200]
