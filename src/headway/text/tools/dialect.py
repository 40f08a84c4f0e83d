"""Works out from a chat template how its model takes tools, and words a conversation for it."""

import hashlib
import json
from typing import Any

from headway.core.errors import InvalidRequest
from headway.text.chat_template import ChatTemplate
from headway.text.tools.formats import Bare, Elements, Format, Listed, Named, Tagged
from headway.text.tools.tool import Offer, Tool

Messages = list[dict[str, Any]]

# What marks a template as using each format. The first match counts.
_SIGNS: dict[str, Format] = {
    "<parameter=": Elements(),
    "<tool_call>": Tagged(),
    "[ARGS]": Named(),
    "[TOOL_CALLS]": Listed(),
    '"parameters": ': Bare("parameters", parallel=False),
}
_PROBE = Tool("probe_tool", "Tells whether a template shows tools.", {"type": "object"})
_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, reply with a line of JSON and nothing else:
{{"name": "the tool's name", "arguments": {{its arguments}}}}
Its result will then be sent to you. If no tool is needed, reply as usual."""


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        try:
            shown = template.render([{"role": "user", "content": "?"}], True, _variables([_PROBE]))
        except InvalidRequest:
            shown = ""
        known = [each for sign, each in _SIGNS.items() if sign in template.source]
        self._native = bool(known) and _PROBE.name in shown
        self._writes_calls = "tool_calls" in template.source and not self._native
        self.format = known[0] if self._native else Bare()

    def word(self, messages: Messages, offer: Offer) -> tuple[Messages, dict[str, Any]]:
        """The messages and variables to give the template."""
        tools = list(offer.tools.values())
        if self._native:
            short = self.format.opener == Listed.opener
            return list(map(_with_short_ids, messages)) if short else messages, _variables(tools)
        if tools or not self._writes_calls:
            messages = _as_plain_turns(messages)
        return _with_instructions(messages, tools) if tools else messages, {}


def _variables(tools: list[Tool]) -> dict[str, Any]:
    return (
        {"tools": [{"type": "function", "function": t.described} for t in tools]} if tools else {}
    )


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates insist on nine letters or digits."""

    def short(name: object) -> str:
        return hashlib.sha256(str(name).encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [{**call, "id": short(call.get("id"))} for call in calls]}
    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    return message


def _with_instructions(messages: Messages, tools: list[Tool]) -> Messages:
    listed = "\n".join(json.dumps(tool.described, ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed)
    if messages[0]["role"] == "system":
        instructions, messages = f"{messages[0]['content']}\n\n{instructions}", messages[1:]
    return [{"role": "system", "content": instructions}, *messages]


def _as_plain_turns(messages: Messages) -> Messages:
    """Calls become the assistant's text, and results the user's, so that roles still alternate."""
    turns: Messages = []
    names: dict[str, object] = {}
    after_result = False
    for message in messages:
        role, lines = message["role"], [message["content"]]
        for call in message.get("tool_calls", ()):
            function = call.get("function")
            if not isinstance(function, dict):
                raise InvalidRequest("Each tool call must have a function.", "messages")
            written = {key: function.get(key) for key in ("name", "arguments")}
            names[str(call.get("id"))] = written["name"]
            lines.append(json.dumps(written, ensure_ascii=False))
        if role == "tool":
            name = names.get(str(message.get("tool_call_id")), "the tool")
            role, lines = "user", [f"The result of {name}: {message['content']}"]
        text = "\n".join(filter(None, lines))
        if after_result and role == "user":
            turns[-1]["content"] += f"\n{text}"
        else:
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append(kept | {"role": role, "content": text})
        after_result = message["role"] == "tool"
    return turns
