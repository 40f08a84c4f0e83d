"""A conversation in the terminal. Replies go to standard output, and all else to standard error."""

import asyncio
import json
import mimetypes
import re
import sys
import time
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import aiohttp
from rich.console import Console

from headway.core.errors import OptionError
from headway.loadtest.client import Endpoint, first_model
from headway.web.sheet import number

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HELP = (
    "/image FILE adds a picture to your next message, /clear forgets the conversation, Ctrl-C "
    "stops a reply, and /exit or Ctrl-D leaves."
)


def _harmless(text: object) -> str:
    return _CONTROL.sub("", str(text))


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        import readline  # noqa: F401  Gives input() editing and history.
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " * interactive).strip()) != "/exit":
            yield line


def _image_part(name: str) -> dict[str, object]:
    path = Path(name.strip(" '\"")).expanduser()  # A file that is dragged in may be quoted.
    try:
        encoded = b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from error
    kind = mimetypes.guess_type(path)[0] or "image/png"
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{encoded}"}}


class TerminalChat:
    def __init__(
        self, endpoint: Endpoint, system: str | None, settings: Mapping[str, float]
    ) -> None:
        self._endpoint, self._settings = endpoint, settings
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages: list[Mapping[str, object]] = list(self._opening)
        self._images: list[dict[str, object]] = []
        self._notes = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._reply = ""

    def run(self) -> None:
        model = self._endpoint.model or asyncio.run(self._first_model())
        self._notes.print(f"{_harmless(model)}. {_HELP}", style="dim")
        for line in filter(None, _lines()):
            if line == "/clear":
                self._messages, self._images = list(self._opening), []
                continue
            content = [*self._images, {"type": "text", "text": line}] if self._images else line
            asked, self._reply = {"role": "user", "content": content}, ""
            try:
                if line.startswith("/image "):
                    self._images.append(_image_part(line.removeprefix("/image ")))
                    continue
                self._images = []
                self._notes.print(asyncio.run(self._ask(model, asked)), style="dim")
            except KeyboardInterrupt:
                self._notes.print("\nStopped.", style="dim")
            except OptionError as error:
                if not sys.stdin.isatty():
                    raise
                self._notes.print(str(error), style="red")
            if self._reply:
                self._messages += [asked, {"role": "assistant", "content": self._reply}]

    async def _first_model(self) -> str:
        async with self._endpoint.session() as http:
            return await first_model(http, self._endpoint)

    async def _ask(self, model: str, asked: Mapping[str, object]) -> str:
        url = f"{self._endpoint.root}/v1/chat/completions"
        body = {"model": model, "messages": [*self._messages, asked], **self._settings}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        sent = time.perf_counter()
        try:
            async with self._endpoint.session() as http, http.post(url, json=body) as reply:
                if reply.status != 200:
                    raise OptionError(_harmless(json.loads(await reply.read())["error"]["message"]))
                return await self._show(reply, sent)
        except OptionError:
            raise
        except (aiohttp.ClientError, TimeoutError) as error:
            raise OptionError(f"cannot reach {url}: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise OptionError(f"{url} did not answer in OpenAI's format") from error

    async def _show(self, reply: aiohttp.ClientResponse, sent: float) -> str:
        """Prints the reply, and returns a line about its speed."""
        times, usage, thinking, finish = [], None, False, None
        async for line in reply.content:
            event = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            if event.get("error"):
                raise OptionError(_harmless(event["error"]["message"]))
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                times.append(time.perf_counter())
                delta, finish = choice["delta"], choice.get("finish_reason")
                if thought := delta.get("reasoning_content"):
                    self._notes.print(_harmless(thought), style="dim italic", end="")
                    thinking = True
                if text := delta.get("content"):
                    self._notes.print(end="\n\n" * (thinking and not self._reply))
                    self._reply += text
                    print(_harmless(text), end="", flush=True)
        print(flush=True)
        tokens, span = usage["completion_tokens"] if usage else len(times), times[-1] - times[0]
        speed = f", {number((tokens - 1) / span, 'tokens/s')}" if tokens > 1 and span else ""
        ending = ", cut short by the token limit" * (finish == "length")
        wait = number(1000 * (times[0] - sent), "ms")
        return f"first token in {wait}; {tokens} tokens{speed}{ending}"
