"""Works out from a chat template how its model takes tools, and words a conversation for it."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headway.core.errors import InvalidRequest
from headway.text.chat.escaping import Escaping
from headway.text.chat.history import Takes, fit, takes_calls
from headway.text.chat.images import ImageWording, Placeholder
from headway.text.chat.messages import Messages
from headway.text.chat.past_thoughts import PastThoughts
from headway.text.chat.template import ChatTemplate
from headway.text.harmony import EFFORTS, Harmony
from headway.text.thoughts import HARMONY, find_thought_tags
from headway.text.tools.elements import Elements, KeysAndValues
from headway.text.tools.formats import (
    Bare,
    Format,
    Listed,
    Named,
    Separated,
    Tagged,
    WrittenCall,
    as_objects,
)
from headway.text.tools.literals import Braced, Pythonic
from headway.text.tools.tool import Offer, Tool

# A template uses the first format all of whose signs it has.
_SIGNS: dict[tuple[str, ...], Format] = {
    (HARMONY.opener, HARMONY.answer_opener): Harmony(),
    (Braced.opener,): Braced(),
    (Tagged.opener, "<arg_key>"): KeysAndValues(),
    (Tagged.opener, "<parameter="): Elements(),
    (Tagged.opener,): Tagged(),
    (Listed.opener, "[ARGS]"): Named(),
    (Listed.opener,): Listed(),
    ("<|tool_call|>", "JSON list"): Listed("<|tool_call|>"),
    ("<TOOLCALL>",): Listed("<TOOLCALL>", "</TOOLCALL>"),
    (Separated.opener, "```json"): Separated(fenced=True),
    (Separated.opener,): Separated(fenced=False),
    (Pythonic.opener,): Pythonic(),
    ("List of tools: ", "<|im_start|>"): Pythonic(),
    ('"parameters": ',): Bare("parameters", parallel=False),
}
_PROBE = Tool(
    "probe_tool",
    "Tells whether a template shows tools.",
    {"type": "object", "properties": {"key": {"type": "string", "description": "Any text."}}},
)
_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, reply with {example}
Its result will then be sent to you. If no tool is needed, reply as usual."""
_BARE_EXAMPLE = """a line of JSON and nothing else:
{"name": "the tool's name", "arguments": {its arguments}}"""


class Wording:
    """How a conversation is put to one template, with tools on offer or else without."""

    def __init__(self, template: ChatTemplate, offers: bool, needs_tools: bool = False) -> None:
        self.template, source = template, template.source
        try:
            shown = template.render([{"role": "user", "content": "?"}], True, _variables([_PROBE]))
        except InvalidRequest:
            shown = ""
        known = [each for signs, each in _SIGNS.items() if all(sign in source for sign in signs)]
        self._shows_tools = bool(known) and _PROBE.name in shown
        # DeepSeek's templates write calls, and leave it to the system prompt to list the tools.
        is_trained = any(isinstance(each, Separated) for each in known[:1]) and (
            Separated.opener in template.tokenizer.added_ids
        )
        self._native = self._shows_tools or is_trained
        self._is_given_tools = self._shows_tools or needs_tools
        self.format = known[0] if self._native else Bare()
        self.thought_tags = find_thought_tags(source)
        variables = _variables([_PROBE] if offers and self._is_given_tools else [])

        def render(messages: Messages) -> str:
            return template.render(messages, True, variables)

        may_write_calls = self._native or ("tool_calls" in source and not offers)
        self._writes_calls = may_write_calls and takes_calls(render)

        def render_with_calls(messages: Messages) -> str:
            return render(self._with_past_calls(messages))

        self._takes = Takes.probe(render_with_calls)
        self.past_thoughts = PastThoughts.probe(render_with_calls, self.thought_tags)

    def word(
        self, messages: Messages, offer: Offer, variables: Mapping[str, Any]
    ) -> tuple[Messages, dict[str, Any]]:
        """The messages and variables to give the template."""
        tools = list(offer.tools.values())
        messages = self._with_past_calls(messages)
        if tools and not self._shows_tools:
            messages = _with_instructions(messages, tools, self.format)
        variables = {**variables, **(_variables(tools) if self._is_given_tools else {})}
        effort = variables.get("reasoning_effort")
        if self.thought_tags == HARMONY and isinstance(effort, str):
            variables["reasoning_effort"] = EFFORTS.get(effort, effort)
        return fit(messages, self._takes), variables

    def _with_past_calls(self, messages: Messages) -> Messages:
        if self._writes_calls:
            short = self.format.opener == Listed.opener
            return list(map(_with_short_ids, messages)) if short else messages
        if self.format.written([]) is not None:
            return [_with_calls_as_text(message, self.format.written) for message in messages]
        return _as_plain_turns(messages)


class Dialect:
    """What is found out about a checkpoint's templates when it is loaded."""

    def __init__(
        self, template: ChatTemplate, images: Placeholder | str = "it reads only text"
    ) -> None:
        """For a model that cannot see, `images` is the reason."""
        self.why_blind = images if isinstance(images, str) else ""
        self.images = None if isinstance(images, str) else ImageWording(template, images)
        self.without_tools = Wording(template, offers=False)
        self.with_tools = Wording(
            template.tool_use or template, offers=True, needs_tools=bool(template.tool_use)
        )
        placeholders = [self.images.token] if self.images else []
        self.escaping = Escaping(template, self.with_tools.format.markers, placeholders)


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
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    return message


def _with_instructions(messages: Messages, tools: list[Tool], written_as: Format) -> Messages:
    listed = "\n".join(json.dumps(tool.described, ensure_ascii=False) for tool in tools)
    call = written_as.written([("the_tools_name", {"an_argument": "its value"})])
    example = f"exactly this form:\n{call}" if call else _BARE_EXAMPLE
    instructions = _INSTRUCTIONS.format(tools=listed, example=example)
    if messages[0]["role"] == "system":
        instructions, messages = f"{messages[0]['content']}\n\n{instructions}", messages[1:]
    return [{"role": "system", "content": instructions}, *messages]


def _with_calls_as_text(
    message: dict[str, Any], write: Callable[[Sequence[WrittenCall]], str | None]
) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    text = write([(each.get("name"), each.get("arguments")) for each in functions])
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, [message["content"], text]))}


def _as_plain_turns(messages: Messages) -> Messages:
    """Calls become the assistant's text, and results the user's, so that roles still alternate."""
    turns: list[tuple[dict[str, Any], list[str]]] = []
    names: dict[str, object] = {}
    after_result = False
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"].get("name")
        turn = _with_calls_as_text(message, lambda calls: "\n".join(as_objects(calls)))
        if message["role"] == "tool":
            name = names.get(str(message.get("tool_call_id")), "the tool")
            result = f"The result of {name!s:.256}: {turn['content']}"
            turn = turn | {"role": "user", "content": result}
        if after_result and turn["role"] == "user":
            turns[-1][1].append(turn["content"])
        else:
            turns.append((turn, [turn["content"]]))
        after_result = message["role"] == "tool"
    return [turn | {"content": "\n".join(lines)} for turn, lines in turns]
