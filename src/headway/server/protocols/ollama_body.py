"""The requests of Ollama's API. Those that ask for text are translated into a chat."""

from typing import Annotated, Any, Literal

from pydantic import FailFast, Field, field_validator

from headway.core.errors import InvalidRequest
from headway.models.pooling import Task
from headway.server.bodies import Body, Catalogue, Name, ScheduledBody, TopCount, Unsupported
from headway.server.protocols.chat_body import MAX_TOOLS, ChatBody
from headway.server.protocols.exchange import Json
from headway.text.chat.images import image_in_text
from headway.text.chat.messages import MAX_MESSAGES

# Samplers that Headway lacks, with the values that turn them off.
_ABSENT_SAMPLERS: Unsupported = {"mirostat": (0,), "tfs_z": (1,), "typical_p": (1,)}

Images = Annotated[list[str], FailFast()]
"""Each in base64."""


class Tagged(ScheduledBody):
    def chosen_among(self, models: Catalogue, task: Task | None = None) -> str:
        """To Ollama's clients, a name is the same with or without the tag `latest`."""
        untagged = self.model.removesuffix(":latest")
        if self.model not in models:
            self.model = f"{untagged}:latest" if f"{untagged}:latest" in models else untagged
        return super().chosen_among(models, task)


class Sampling(Body):
    """Options that only say how to load a model, such as num_ctx, are the operator's here."""

    num_predict: int = -1
    seed: int = -1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: Annotated[list[str], Field(fail_fast=True)] | str | None = None

    def as_chat(self) -> Json:
        fields = self.model_dump(exclude={"num_predict", "repeat_penalty", "repeat_last_n"})
        return fields | {
            "max_tokens": self.num_predict if self.num_predict > 0 else None,
            "seed": self.seed if self.seed >= 0 else None,
            "repetition_penalty": self.repeat_penalty if self.repeat_last_n else 1.0,
        }


class TextBody(Tagged):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high"] | None = None
    options: Sampling = Sampling()
    logprobs: bool = False
    top_logprobs: TopCount = 0
    keep_alive: float | str | None = None
    cache_salt: Name = ""

    @field_validator("options", mode="before")
    @classmethod
    def _known_samplers(cls, options: Any) -> Any:
        for name, harmless in _ABSENT_SAMPLERS.items() if isinstance(options, dict) else ():
            if options.get(name) not in (None, *harmless):
                raise ValueError(f"{name} is not supported")
        return options

    @property
    def only_loads(self) -> bool:
        """A request with nothing to answer asks for its model to be brought into memory."""
        raise NotImplementedError

    def conversation(self) -> Json:
        raise NotImplementedError

    def as_chat(self) -> ChatBody:
        shared = self.model_dump(include={"model", "user", "priority", "timeout", "cache_salt"})
        if self.only_loads and self.keep_alive in (0, "0", "0s", "0m"):
            message = "A model cannot be told to unload. It leaves when another needs its room."
            raise InvalidRequest(message, "keep_alive", "unsupported_parameter")
        if self.only_loads:
            return ChatBody.read(shared | {"messages": []})
        fields = self.model_dump(include={"stream", "logprobs", "top_logprobs"})
        if self.format:
            schema = self.format if isinstance(self.format, dict) else None
            fields["response_format"] = {"type": "json_object", "schema": schema}
        if isinstance(self.think, str):
            fields["reasoning_effort"] = self.think
        elif self.think is not None:
            fields["chat_template_kwargs"] = {"enable_thinking": self.think}
        return ChatBody.read(shared | fields | self.options.as_chat() | self.conversation())


def _after(images: list[str], text: str) -> str:
    """Ollama shows a message's images before its text."""
    return "".join(image_in_text("image", f"data:;base64,{data}") for data in images) + text


class CalledFunction(Body):
    name: str
    arguments: dict[str, Any] = Field(default={})


class Call(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Images = Field(default=[])
    tool_calls: Annotated[list[Call], FailFast()] = Field(default=[])
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatBody(TextBody):
    messages: Annotated[list[Message], FailFast(), Field(max_length=MAX_MESSAGES)] = Field(
        default=[]
    )
    tools: Annotated[list[Json], FailFast(), Field(max_length=MAX_TOOLS)] = Field(default=[])

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def conversation(self) -> Json:
        """Calls seldom have ids here, so a result goes to the first open call of its tool."""
        messages: list[Json] = []
        unanswered: dict[str, str] = {}
        for number, message in enumerate(self.messages):
            entry: Json = {"role": message.role, "content": _after(message.images, message.content)}
            if message.thinking:
                entry["reasoning_content"] = message.thinking
            if message.tool_calls:
                entry["tool_calls"] = [
                    {"id": call.id or f"call_{number}_{at}", "function": dict(call.function)}
                    | {"type": "function"}
                    for at, call in enumerate(message.tool_calls)
                ]
                unanswered = {call["id"]: call["function"]["name"] for call in entry["tool_calls"]}
            if message.role == "tool":
                fitting = (
                    each for each, name in unanswered.items() if message.tool_name in ("", name)
                )
                entry["tool_call_id"] = message.tool_call_id or next(fitting, "")
                entry["name"] = unanswered.pop(entry["tool_call_id"], message.tool_name) or None
            messages.append(entry)
        # As in Ollama, a reply that the client has begun is continued.
        last = self.messages[-1]
        continues = last.role == "assistant" and bool(last.content) and not last.tool_calls
        return {"messages": messages, "tools": self.tools, "continue_final_message": continues}


class GenerateBody(TextBody):
    unsupported = {"context": ([],), "template": ("",)}  # noqa: RUF012

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Images = Field(default=[])

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def conversation(self) -> Json:
        if self.images and (self.raw or self.suffix):
            raise InvalidRequest("images cannot be used with raw or suffix.", "images")
        system = [{"role": "system", "content": self.system}] if self.system else []
        return {
            "messages": [*system, {"role": "user", "content": _after(self.images, self.prompt)}]
        }


class EmbedBody(Tagged):
    input: str | Annotated[list[str], Field(fail_fast=True)]
    truncate: bool = True
    dimensions: int = 0


class OlderEmbedBody(Tagged):
    prompt: str


class ShowBody(Tagged):
    name: str = Field("", max_length=256)
    """What older clients call the model."""
