"""The items of a Responses request's input, as a chat's messages."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import FailFast, Field

from headway.core.errors import InvalidRequest
from headway.server.bodies import Body, Name
from headway.server.protocols.chat_body import MAX_TOOLS
from headway.server.protocols.responses_tools import (
    ARGUMENT_FIELDS,
    ResponseTool,
    Toolbox,
    qualified,
)
from headway.text.chat.images import join_parts, left_out_note
from headway.text.chat.messages import text_of_part

Json = dict[str, Any]
Content = Annotated[list[Json], Field(fail_fast=True)] | str

_RESULTS = {f"{call}_output" for call in ARGUMENT_FIELDS} | {"tool_search_output"}
_MEDIA_PARTS = ("input_file", "input_audio", "encrypted_content")
# Records of tools that are passed over. What came of them is in the messages that follow.
_RECORD_ENDINGS = ("_call", "_call_output")
_RECORDS = {"mcp_list_tools", "mcp_approval_request", "mcp_approval_response"}
_RECORDS |= {"program", "program_output", "reasoning_deadline"}


class Item(Body):
    type: Name = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    id: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    action: Any = None
    operation: Any = None
    output: Content | Json = ""
    status: Name = ""
    execution: Name = "client"
    tools: Annotated[tuple[Json, ...], FailFast(), Field(max_length=MAX_TOOLS)] = ()
    current_time: str = ""
    reasoning: Json = Field(default={})
    text: Any = None


class History:
    """An assistant's reasoning, text and calls are items of their own, and become one message."""

    def __init__(self, instructions: str, toolbox: Toolbox) -> None:
        self.effort: object = None
        """The reasoning effort, if an item has changed it."""
        self._toolbox = toolbox
        self._system = [instructions]
        self._messages: list[Json] = []
        self._turn: list[Item] = []

    def read(self, items: Iterable[Item]) -> list[Json]:
        for number, item in enumerate(items):
            self._add(item, number)
        self._end_turn()
        system = "\n\n".join(filter(None, self._system))
        return [{"role": "system", "content": system}] * bool(system) + self._messages

    def _add(self, item: Item, number: int) -> None:
        kind = "item_reference" if item.model_fields_set == {"id"} else item.type
        found = []
        if kind in ("additional_tools", "tool_search_output"):
            found = self._toolbox.add(map(ResponseTool.read, item.tools), may_replace=True)
        if kind == "additional_tools" or item.execution == "server":
            return
        if kind in (*ARGUMENT_FIELDS, "reasoning") or (kind, item.role) == ("message", "assistant"):
            self._turn.append(item)
        elif kind in _RESULTS:
            text = f"These tools can now be used: {', '.join(found) or 'none'}."
            text = text if kind == "tool_search_output" else _result_text(item)
            self._append({"role": "tool", "tool_call_id": item.call_id or item.id, "content": text})
        elif kind == "message":
            self._append({"role": item.role, "content": _text_of(item.content)})
        elif kind == "current_time_reminder":
            self._append({"role": "system", "content": f"The time is {item.current_time}."})
        elif kind == "configuration_update" and item.text is None:
            self.effort = item.reasoning.get("effort", self.effort)
        elif kind in _RECORDS or kind.endswith(_RECORD_ENDINGS):
            self._toolbox.passed_over.append(kind)
        else:
            raise InvalidRequest(f"input.{number}.type: {kind!r:.60} is not supported.", "input")

    def _append(self, message: Json) -> None:
        self._end_turn()
        if message["role"] in ("system", "developer") and not self._messages:
            self._system.append(message["content"])
        else:
            self._messages.append(message)

    def _end_turn(self) -> None:
        items, self._turn = self._turn, []
        if not items:
            return
        text = join_parts(_text_of(item.content) for item in items if item.type == "message")
        calls = [_call(item) for item in items if item.type in ARGUMENT_FIELDS]
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        if thoughts := [_text_of(item.content) for item in items if item.type == "reasoning"]:
            message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
        self._messages.append(message)


def _call(item: Item) -> Json:
    name = qualified(item.namespace, item.name) or item.type.removesuffix("_call")
    arguments = getattr(item, ARGUMENT_FIELDS[item.type])
    if item.type == "custom_tool_call":
        arguments = {"input": arguments}
    elif item.type.endswith("shell_call") and isinstance(arguments, dict):
        arguments = {key: value for key, value in arguments.items() if value and key != "type"}
    function = {"name": name, "arguments": arguments}
    return {"id": item.call_id or item.id, "type": "function", "function": function}


def _result_text(item: Item) -> str:
    if isinstance(item.output, str):
        if item.type == "apply_patch_call_output":
            return join_parts(["Error:" if item.status == "failed" else "Done.", item.output])
        return item.output
    parts = [item.output] if isinstance(item.output, dict) else item.output
    return join_parts(map(_result_part, parts))


def _result_part(part: Json) -> str:
    match part:
        case {"type": kind} if kind in _MEDIA_PARTS:
            return left_out_note(kind)
        case {"stdout": str(out), "stderr": str(error), "outcome": {"exit_code": code}}:
            return join_parts([out, error, f"Exit code: {code}"])
        case {"stdout": str(out), "stderr": str(error)}:
            return join_parts([out, error, "The command ran out of time."])
    return text_of_part(part, "input")


def _text_of(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return join_parts(text_of_part(part, "input") for part in content)
