"""Renders conversations with a checkpoint's Jinja template, in a sandbox."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headway.core.cancellation import checkpoint
from headway.core.errors import InvalidRequest, ModelError
from headway.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

_SAMPLE = "sample000"


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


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
    def __init__(self, sources: Mapping[str, str], tokenizer: Tokenizer) -> None:
        """Of the named `sources`, "default" and "tool_use" are used."""
        self.tokenizer = tokenizer
        self.source = sources.get("default", "")
        self.tool_use: ChatTemplate | None = None
        """The checkpoint's own template for conversations that offer tools."""
        if sources.get("tool_use"):
            self.tool_use = copy(self)
            self.tool_use.source = sources["tool_use"]
            _compile(self.tool_use.source)
        _compile(self.source)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if self._needs_parts:
            messages = [{**each, "content": _as_parts(each.get("content"))} for each in messages]
        return self._render(messages, add_generation_prompt, variables)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of models that see would drop content that is a plain string."""

        def shows(content: object) -> bool:
            with suppress(InvalidRequest):
                return _SAMPLE in self._render([{"role": "user", "content": content}], True, None)
            return False

        return not shows(_SAMPLE) and shows(_as_parts(_SAMPLE))

    def _render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        variables: Mapping[str, Any] | None,
    ) -> str:
        if not self.source:
            raise InvalidRequest(
                "This model has no chat template. Use completions, or supply --chat-template.",
                "messages",
            )
        try:
            pieces = _compile(self.source).generate(
                {**self.tokenizer.special_tokens, **(variables or {})},
                messages=messages,
                add_generation_prompt=add_generation_prompt,
            )
            prompt = io.StringIO(newline="")
            for piece in pieces:
                checkpoint()
                prompt.write(piece)
            return prompt.getvalue()
        except Exception as error:  # A template can raise whatever its expressions can.
            reason = self.tokenizer.marks.removed_from(str(error))
            raise InvalidRequest("The chat template failed", "messages", quoting=reason) from error
