"""Renders conversations with a checkpoint's Jinja template, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import from_json

from headway.core.errors import InvalidRequest, ModelError, OptionError
from headway.core.files import read_text
from headway.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

MAX_MESSAGES = 4096


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _find_source(folder: Path, tokenizer: Tokenizer, override: str | None) -> str | None:
    if override is not None:
        inline = "{{" in override or "{%" in override
        text = override if inline else read_text(Path(override), OptionError)
        if not text.strip():
            raise OptionError(f"the chat template {override} is empty")
        return text
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file, ModelError)
    source = tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        named = {
            entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)
        }
        source = named.get("default")
    return source if isinstance(source, str) else None


@lru_cache(maxsize=64)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _GenerationBlocks],
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_reject,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        tools=None,
        documents=None,
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(f"the chat template is wrong at line {error.lineno}: {error}") from error


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, override: str | None = None) -> None:
        """`override` is a template's text or its file."""
        self._special_tokens = tokenizer.special_tokens
        self.source = _find_source(folder, tokenizer, override) or ""
        _compile(self.source)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not self.source:
            raise InvalidRequest(
                "This model has no chat template. Use completions, or supply --chat-template.",
                "messages",
            )
        plain = plain_messages(messages)
        try:
            return _compile(self.source).render(
                {**self._special_tokens, **(variables or {})},
                messages=plain,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template can raise whatever its expressions can.
            raise InvalidRequest(f"The chat template failed: {error}", "messages") from error


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequest(f"messages must have from 1 to {MAX_MESSAGES} entries.", "messages")
    return [_plain_message(message) for message in messages]


def _plain_message(message: Message) -> dict[str, Any]:
    """A message as templates expect it: text content, and tool arguments as objects."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest("Each message must be an object with a role.", "messages")
    plain = {name: value for name, value in message.items() if value is not None}
    if plain["role"] == "developer":
        plain["role"] = "system"
    if "content" not in plain and plain["role"] != "assistant":
        raise InvalidRequest(f"A {plain['role']} message must have content.", "messages")
    plain["content"] = _text_of(plain.get("content", ""))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise InvalidRequest("A message's content must be text or a list of parts.", "messages")
    for part in content:
        if part.get("type") != "text":
            raise InvalidRequest(
                f"Content of type {part.get('type')!r:.40} is not supported; send text.", "messages"
            )
        if not isinstance(part.get("text"), str):
            raise InvalidRequest("A text part must have a text field.", "messages")
    return "".join(part["text"] for part in content)


def _plain_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        arguments = from_json(call["function"]["arguments"] or "{}")
    except (KeyError, TypeError, ValueError):
        return call
    return {**call, "function": {**call["function"], "arguments": arguments}}
