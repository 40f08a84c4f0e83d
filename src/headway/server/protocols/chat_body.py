"""A chat request. The other conversational protocols are translated into this one."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, FailFast, Field, TypeAdapter, WithJsonSchema, model_validator

from headway.core.errors import InvalidRequest
from headway.server.bodies import UNSUPPORTED, Body, GenerationBody, ModelBody, Name, TopCount
from headway.text.chat.messages import MAX_MESSAGES
from headway.text.chat.turn import Conversation
from headway.text.tools.freeform import freeform_tool
from headway.text.tools.tool import Offer, Tool

MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]
_CONTENT = TypeAdapter(str | list[dict[str, Any]] | None).json_schema()
_CHOICE = TypeAdapter(Literal["none", "auto", "required"] | dict[str, Any]).json_schema()


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(default={"type": "object", "properties": {}})
    strict: bool = False


class InputGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Body):
    grammar: InputGrammar | None = None


class Custom(Body):
    """A tool whose input is free text."""

    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()


class ChatTool(Body):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a tool of this type needs the field {self.type}")
        return self

    def as_tool(self) -> Tool:
        if self.type == "function" or not self.custom:
            return Tool(**dict(self.function or ()))
        grammar = self.custom.format.grammar
        syntax, definition = (grammar.syntax, grammar.definition) if grammar else ("", "")
        return freeform_tool(self.custom.name, self.custom.description, syntax, definition)


class ChatMessage(Body):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Any, WithJsonSchema(_CONTENT)] = None
    tool_calls: Annotated[tuple[dict[str, Any], ...], FailFast()] = ()


class ConversationBody(ModelBody):
    messages: Annotated[list[ChatMessage], FailFast(), Field(max_length=MAX_MESSAGES)]
    tools: Annotated[tuple[ChatTool, ...], FailFast(), Field(max_length=MAX_TOOLS)] = ()
    tool_choice: Annotated[Any, WithJsonSchema(_CHOICE)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name = ""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def conversation(self) -> Conversation:
        effort = self.reasoning_effort
        asked = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return Conversation(
            [dict(message) for message in self.messages],
            self.offer(),
            asked | self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
        )

    def offer(self) -> Offer:
        tools = {tool.name: tool for tool in map(ChatTool.as_tool, self.tools)}
        if len(tools) < len(self.tools):
            raise InvalidRequest("Two tools have the same name.", "tools")
        mode, names = self._choice(list(tools))
        if unknown := [name for name in names if not isinstance(name, str) or name not in tools]:
            message = f"tool_choice names {unknown[0]!r:.80}, which is not among the tools."
            raise InvalidRequest(message, "tool_choice")
        if mode in ("required", "named") and not names:
            raise InvalidRequest(
                "tool_choice requires a call, and there are no tools.", "tool_choice"
            )
        if mode in ("none", "auto"):
            return Offer({name: tools[name] for name in names}, (), self.parallel_tool_calls)
        return Offer(
            tools, tuple(dict.fromkeys(names)), self.parallel_tool_calls and mode == "required"
        )

    def _choice(self, everything: list[str]) -> tuple[str, list[Any]]:
        match self.tool_choice:
            case "none":
                return "none", []
            case "auto" | "required" as mode:
                return mode, everything
            case {"function": {"name": name}} | {"custom": {"name": name}}:
                return "named", [name]
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
                return mode, list(map(_function_name, listed))
        message = "tool_choice must be none, auto, required, a function or allowed_tools."
        raise InvalidRequest(message, "tool_choice")


def _function_name(tool: object) -> object:
    match tool:
        case {"function": {"name": name}} | {"custom": {"name": name}} | {"name": name}:
            return name
    return tool


class ChatBody(GenerationBody, ConversationBody):
    unsupported = UNSUPPORTED | {"echo": (False,), "suffix": ("",)}

    logprobs: bool = False
    top_logprobs: TopCount = 0
