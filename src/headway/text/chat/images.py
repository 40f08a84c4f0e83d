"""Carries images through a conversation's text, and then puts them to its template.

A message's content is one string from the protocol to the template. An image stands in it between
two secret marks, so it keeps its place however messages are joined or moved.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from headway.core.errors import InvalidRequest
from headway.text.chat.template import ChatTemplate
from headway.text.control_tokens import new_mark

Messages = list[dict[str, Any]]

MAX_IMAGES = 64

_MARK = new_mark()


class Placeholder(NamedTuple):
    token: str
    """What a template writes for an image."""
    in_text: str
    """The token's place among whatever the template puts around it."""


def image_in_text(kind: str, url: object) -> str:
    """`kind` is the protocol's name for such content."""
    return f"{_MARK}{kind} {url if isinstance(url, str) else ''}{_MARK}"


def join_parts(texts: Iterable[str], always_break: bool = False) -> str:
    """A line break goes between parts whose words would otherwise run together."""
    joined: list[str] = []
    for text in texts if always_break else filter(None, texts):
        if joined and not joined[-1].endswith(_MARK) and not text.startswith(_MARK):
            is_spaced = joined[-1][-1:].isspace() or text[:1].isspace()
            joined.append("\n" * (always_break or not is_spaced))
        joined.append(text)
    return "".join(joined)


def left_out_note(kind: str) -> str:
    """Stands for an image or a file in a tool's result.

    An agent sends its whole history each time, so a refusal would end its session for good.
    """
    return f"[Content of type {kind} was left out, because only text can be read here.]"


def take_images(messages: Messages, why_blind: str) -> list[str]:
    """Returns their addresses, and leaves each one's index between its marks."""
    urls: list[str] = []
    for message in messages:
        if len(parts := message["content"].split(_MARK)) == 1:
            continue
        for at in range(1, len(parts), 2):
            kind, _, url = parts[at].partition(" ")
            if url and not why_blind:
                parts[at] = f"{_MARK}{len(urls)}{_MARK}"
                urls.append(url)
            elif message["role"] == "tool":
                parts[at] = left_out_note(kind)
            elif why_blind:
                refusal = f"This model cannot see content of type {kind!r}, because {why_blind}."
                raise InvalidRequest(refusal, "messages")
            else:
                raise InvalidRequest(f"Content of type {kind!r} needs a URL or data.", "messages")
        message["content"] = join_parts(parts)
    if len(urls) > MAX_IMAGES:
        raise InvalidRequest(f"A request may have at most {MAX_IMAGES} images.", "messages")
    return urls


class ImageWording:
    def __init__(self, template: ChatTemplate, placeholder: Placeholder) -> None:
        self.token, self._in_text = placeholder.token, placeholder.in_text.format(placeholder.token)
        content = [{"type": "image"}, {"type": "text", "text": "?"}]
        self._takes_parts = False
        with suppress(InvalidRequest):
            self._takes_parts = self.token in template.render(
                [{"role": "user", "content": content}]
            )

    def place(self, messages: Messages, finished: int) -> list[int]:
        """Returns the images' indices in their order. Messages from `finished` on stay text.

        Templates agree on a user's images alone. In other roles the placeholder is put in the text.
        """
        order: list[int] = []
        for number, message in enumerate(messages):
            if len(parts := message["content"].split(_MARK)) == 1:
                continue
            order += map(int, parts[1::2])
            if self._takes_parts and message["role"] == "user" and number < finished:
                message["content"] = [
                    {"type": "image"} if at % 2 else {"type": "text", "text": part}
                    for at, part in enumerate(parts)
                    if part
                ]
            else:
                message["content"] = self._in_text.join(parts[::2])
        return order
