"""Checks a chat's messages, and gives them the one form that templates expect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from headway.core.cancellation import checkpoint
from headway.core.errors import InvalidRequest
from headway.text.chat.images import Messages as Messages
from headway.text.chat.images import image_in_text, join_parts
from headway.text.chat.template import Message

MAX_MESSAGES = 4096

_ROLES = {"developer": "system", "function": "tool"}
# The field that holds the text, for each type of part that has some.
_TEXT_FIELDS = dict.fromkeys(("text", "input_text", "output_text", "reasoning_text"), "text")
_TEXT_FIELDS["refusal"] = "refusal"
# Claude Code begins its system prompt with a line that changes with each request. It means nothing
# to a model, and no prefix could be cached after it.
_BILLING_HEADER = re.compile(r"\s*x-anthropic-billing-header:.*\n*", re.IGNORECASE)


def plain_messages(messages: Sequence[Message]) -> Messages:
    """Content becomes text, and a call's arguments an object if they are valid JSON."""
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequest(f"messages must have from 1 to {MAX_MESSAGES} entries.", "messages")
    kept: Messages = []
    for message in map(_plain_message, messages):
        if message["role"] == "system" and (header := _BILLING_HEADER.match(message["content"])):
            message["content"] = message["content"][header.end() :]
            if not message["content"] and (kept or len(messages) > 1):
                continue
        kept.append(message)
    return kept or [message]


def text_of_part(part: Mapping[str, Any], param: str) -> str:
    match kind := part.get("type"):
        case "image_url" | "input_image":
            address = part.get("image_url")
            return image_in_text(kind, address.get("url") if isinstance(address, dict) else address)
    if not isinstance(kind, str) or kind not in _TEXT_FIELDS:
        raise InvalidRequest(f"Content of type {kind!r:.40} is not supported; send text.", param)
    if not isinstance(text := part.get(_TEXT_FIELDS[kind]), str):
        raise InvalidRequest(f"A {kind} part must have a {_TEXT_FIELDS[kind]} field.", param)
    return text


def _plain_message(message: Message) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest("Each message must be an object with a role.", "messages")
    plain = {name: value for name, value in message.items() if value is not None}
    role = plain["role"] = _ROLES.get(plain["role"], plain["role"])
    if "content" not in plain and role not in ("assistant", "tool"):
        raise InvalidRequest(f"A {role} message must have content.", "messages")
    plain["content"] = _text_of(plain.get("content", plain.get("refusal", "")))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    calls = plain.pop("tool_calls", None)
    # Before calls had ids, a result was matched to its call by name.
    if isinstance(function := plain.pop("function_call", None), Mapping) and not calls:
        calls = [{"id": function.get("name"), "type": "function", "function": function}]
    if message["role"] == "function":
        plain.setdefault("tool_call_id", plain.get("name"))
    if calls:
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise InvalidRequest("A message's content must be text or a list of parts.", "messages")
    return join_parts(text_of_part(part, "messages") for part in content)


def _plain_call(call: Any) -> dict[str, Any]:
    checkpoint()
    match call:
        case {"function": Mapping() as given}:
            arguments = _parsed(given.get("arguments"))
            return {**call, "function": {**given, "arguments": arguments}}
        case {"custom": {"name": name, "input": text}}:
            arguments = {"input": text}
        case {"name": name}:  # transformers also takes a call without its wrapper.
            arguments = _parsed(call.get("arguments"))
        case _:
            raise InvalidRequest("Each tool call must have a function.", "messages")
    rest = {key: value for key, value in call.items() if key not in ("custom", "name", "arguments")}
    return rest | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _parsed(arguments: Any) -> Any:
    try:
        return from_json(arguments) if arguments else {}
    except (TypeError, ValueError):
        return arguments
