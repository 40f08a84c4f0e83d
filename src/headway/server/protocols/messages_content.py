"""Anthropic's messages and their blocks, as a chat's messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from headway.core.errors import InvalidRequest
from headway.server.bodies import Body, Name
from headway.text.chat.images import image_in_text, join_parts, left_out_note

Json = dict[str, Any]

# Records of what Anthropic's servers did. What came of it is in the text that follows them.
_SERVER_BLOCKS = ("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "fallback")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class ContentBlock(Body):
    type: Name
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default={})
    tool_use_id: str = ""
    content: Any = ""
    is_error: bool = False
    tool_name: str = ""
    tool: Json | None = None
    title: str = ""
    context: str = ""
    source: Any = None
    tabs: Any = None

    @property
    def is_from_a_server(self) -> bool:
        return self.type in _SERVER_BLOCKS or self.type.endswith("_tool_result")


Content = Annotated[list[ContentBlock], Field(fail_fast=True)] | str


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Content = ""
    clear_at: Name = "never"

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        """A system message may only change settings."""
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("it needs content")
        return self

    @property
    def blocks(self) -> list[ContentBlock]:
        return [] if isinstance(self.content, str) else self.content

    def turns(self) -> Iterator[Json]:
        """Each tool result is a turn of its own, before the rest of the message."""
        if isinstance(self.content, str):
            if self.content or self.role != "system":
                yield {"role": self.role, "content": self.content}
            return
        calls, thoughts, rest, had_results = [], [], [], False
        for block in self.content:
            if block.type == "tool_result":
                had_results = True
                result = "Error: " * block.is_error + text_of(_nested(block.content), True)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
            elif block.type == "tool_use":
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "type": "function", "function": function})
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            elif not block.is_from_a_server and block.type not in _TOOL_CHANGES:
                rest.append(block)
        turn = {"role": self.role, "tool_calls": calls, "content": text_of(rest)}
        if thoughts:
            turn["reasoning_content"] = "\n\n".join(filter(None, thoughts))
        if rest or calls or not (had_results or self.role == "system"):
            yield turn


def text_of(content: list[ContentBlock] | str, in_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    return join_parts((_text_of_block(block, in_result) for block in content), always_break=True)


def _text_of_block(block: ContentBlock, in_result: bool) -> str:
    match block.type, block.source:
        case "text", _:
            return block.text
        case "tool_reference", _:
            return f"The tool {block.tool_name} can now be used."
        case "compaction", _:
            return text_of(_nested(block.content))
        case "browser_state", _:
            return f"The browser's tabs: {json.dumps(block.tabs, ensure_ascii=False)}"
        case "search_result", source:
            lines = [block.title, str(source or ""), text_of(_nested(block.content), in_result)]
        case "document", {"type": "text", "data": str(text)}:
            lines = [block.title, block.context, text]
        case "document", {"type": "content", "content": content}:
            lines = [block.title, block.context, text_of(_nested(content), in_result)]
        case "image", {"type": "base64", "data": str(data)}:
            return image_in_text("image", f"data:;base64,{data}")
        case "image", source:
            return image_in_text("image", source.get("url") if isinstance(source, dict) else None)
        case "document", _ if in_result:
            return left_out_note(block.type)
        case _:
            message = f"Content of type {block.type!r:.40} is not supported; send text."
            raise InvalidRequest(message, "messages")
    return "\n".join(filter(None, lines))


def _nested(content: object) -> list[ContentBlock] | str:
    return Message.read({"role": "user", "content": content}).content
