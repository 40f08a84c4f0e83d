"""Request bodies. Null means omitted, unknown fields are ignored, unsupported ones are refused."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    FailFast,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from headway.core.errors import InvalidRequest
from headway.core.sampling import MAX_LISTED_TOKENS, MAX_LOGPROBS, SamplingParams
from headway.text.chat_template import MAX_MESSAGES

MAX_PROMPTS = 256
MAX_REPLIES = 1024

_Name = Annotated[str, Field(max_length=256)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

# Fields that change the reply and are not supported, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prediction": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}


def parse_json(raw: bytes | str) -> Any:
    """The parser refuses nesting deeper than 200, NaN, and broken Unicode."""
    try:
        return from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"The request is not valid JSON: {error}.") from error


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def read(cls, given: Any) -> Self:
        if not isinstance(given, dict):
            raise InvalidRequest("The request's body must be a JSON object.")
        for name, harmless in cls.unsupported.items():
            if given.get(name) is not None and given[name] not in harmless:
                raise InvalidRequest(f"{name} is not supported.", name, "unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            path = ".".join(str(part)[:40] for part in problem["loc"])
            raise InvalidRequest(f"{path}: {problem['msg']}.", str(problem["loc"][0])) from error


class ModelBody(Body):
    model: _Name = ""


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(ModelBody):
    unsupported = _UNSUPPORTED

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: _Name = ""
    priority: int = 0
    cache_salt: _Name = ""
    timeout: Annotated[float, Field(gt=0)] | None = None
    best_of: int | None = None

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: int | None = None
    stop: Annotated[tuple[str, ...], FailFast()] = ()
    stop_token_ids: Annotated[tuple[StrictInt, ...], FailFast()] = ()
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_of_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"it may have at most {MAX_LISTED_TOKENS} entries")
        return biases

    def sampling(self, defaults: Mapping[str, Any], **logprobs: int | None) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of is not supported.", "best_of", "unsupported_parameter")
        given = self.model_dump(include={f.name for f in fields(SamplingParams)}, exclude_none=True)
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        settings = {**defaults, **given, **logprobs}
        if "max_tokens" not in given and settings["max_tokens"] is not None:
            settings["max_tokens"] = max(settings["max_tokens"], self.min_tokens or 0)
        return SamplingParams(**settings)


class CompletionBody(GenerationBody):
    prompt: Any
    echo: bool = False
    logprobs: _TopCount | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        """Token ids are checked later, against the vocabulary."""
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        if len(prompts) > MAX_PROMPTS:
            raise InvalidRequest(f"A request may have at most {MAX_PROMPTS} prompts.", "prompt")
        if len(prompts) > 1 and len(prompts) * (self.n or 1) > MAX_REPLIES:
            raise InvalidRequest(f"Prompts times n may be at most {MAX_REPLIES}.", "n")
        if not all(isinstance(each, str | list) for each in prompts):
            raise InvalidRequest("prompt must be text, token ids, or a list of either.", "prompt")
        return list(prompts)


class ChatMessage(Body):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    tool_calls: Annotated[tuple[dict[str, Any], ...], FailFast()] = ()


class Conversation(ModelBody):
    messages: Annotated[list[ChatMessage], FailFast(), Field(max_length=MAX_MESSAGES)]
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def plain_messages(self) -> list[dict[str, Any]]:
        return [dict(message) for message in self.messages]


class ChatBody(GenerationBody, Conversation):
    unsupported = _UNSUPPORTED | {"echo": (False,)}

    logprobs: bool = False
    top_logprobs: _TopCount = 0


class TokenizeBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(ModelBody):
    tokens: Annotated[list[StrictInt], FailFast()]
