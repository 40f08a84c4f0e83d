"""Request bodies. Null means omitted, unknown fields are ignored, unsupported ones are refused."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    FailFast,
    Field,
    Json,
    StrictInt,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from headway.core.errors import InvalidRequest
from headway.core.sampling import MAX_LISTED_TOKENS, MAX_LOGPROBS, SamplingParams
from headway.frontend.encoder import EncoderFrontend
from headway.frontend.frontend import Frontend
from headway.models.pooling import Task
from headway.server.errors import HttpError
from headway.text.chat.turn import Shape
from headway.text.grammars.grammar import (
    Definition,
    check_size,
    choice_definition,
    lark_definition,
    regex_definition,
    schema_definition,
)

MAX_PROMPTS = 256
MAX_REPLIES = 1024

_ANY_OBJECT = {"type": "object"}
_PROMPTS = TypeAdapter(str | list[int] | list[str] | list[list[int]]).json_schema()

Name = Annotated[str, Field(max_length=256)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

Catalogue = Mapping[str, Frontend | EncoderFrontend]
"""The models that a server has, by name. One with several is known by the first."""

_TASKS = {"generate": "generates text", "embed": "makes embeddings", "score": "reranks"}

Unsupported = dict[str, tuple[object, ...]]
"""Fields that change the reply and are not supported, with the values that ask for nothing."""

UNSUPPORTED: Unsupported = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "ebnf": ("",),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": ({}, ""),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "regex": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}


def with_aliases(models: Catalogue, aliases: Mapping[str, str]) -> Catalogue:
    return {**models, **{alias: models[name] for alias, name in aliases.items()}}


def takes_images(models: Catalogue) -> bool:
    return any(isinstance(each, Frontend) and each.image_reader for each in models.values())


def parse_json(raw: bytes | str) -> Any:
    """The parser refuses nesting deeper than 200, NaN, and broken Unicode."""
    try:
        return from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"The request is not valid JSON: {error}.") from error


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}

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
            # A part with brackets is the type of a union's branch, and not the client's word.
            path = ".".join(str(part)[:40] for part in problem["loc"] if "[" not in str(part))
            raise InvalidRequest(f"{path}: {problem['msg']}.", str(problem["loc"][0])) from error


class ModelBody(Body):
    model: Name = ""

    def chosen_among(self, models: Catalogue, task: Task | None = None) -> str:
        """The name may be left out if only one model does the task."""
        first_names: dict[int, str] = {}
        for name, model in models.items():
            if task in (None, model.task):
                first_names.setdefault(id(model), name)
        able = list(first_names.values())
        if id(models.get(self.model)) in first_names:
            return first_names[id(models[self.model])]
        if not self.model and len(able) == 1:
            return able[0]
        if self.model and self.model not in models:
            listed = ", ".join(map(repr, models))
            message = f"The model {self.model!r} does not exist. This server has {listed}."
            raise HttpError(404, "model_not_found", message)
        listed = ", ".join(map(repr, able))
        if task and not able:
            message = f"This server has no model that {_TASKS[task]}."
            raise HttpError(404, "not_found", message)
        if not self.model:
            raise InvalidRequest(f"model is needed, since this server has {listed}.", "model")
        own = _TASKS[models[self.model].task]
        raise InvalidRequest(f"The model {self.model!r} only {own}. Use {listed}.", "model")

    def decoder_among(self, models: Catalogue) -> tuple[str, Frontend]:
        name = self.chosen_among(models, "generate")
        model = models[name]
        assert isinstance(model, Frontend)
        return name, model


class ScheduledBody(ModelBody):
    user: Name = ""
    priority: int = 0
    timeout: Annotated[float, Field(gt=0)] | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # llama.cpp's clients put these two beside the type.
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def definition(self, param: str) -> Definition | None:
        if self.type == "text":
            return None
        schema, strict = self.bare_schema, self.strict
        if self.json_schema:
            schema, strict = self.json_schema.definition, self.json_schema.strict or strict
        if self.type == "json_object":
            schema = schema or _ANY_OBJECT
        if schema is None:
            raise InvalidRequest(f"{param} of type json_schema needs a schema.", param)
        check_size(schema, param)
        return schema_definition(schema, lenient=not strict)


class StructuredOutputs(Body):
    json_schema: dict[str, Any] | Json[dict[str, Any]] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None

    def definition(self) -> Definition:
        schema = _ANY_OBJECT if self.json_object else self.json_schema
        given = [self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar]
        if sum(each is not None for each in given) != 1:
            raise InvalidRequest(
                "structured_outputs needs exactly one of json, json_object, regex, choice and "
                "grammar.",
                "structured_outputs",
            )
        check_size(next(each for each in given if each is not None), "structured_outputs")
        if schema is not None:
            return schema_definition(schema)
        if self.regex is not None:
            return regex_definition(self.regex)
        return (
            choice_definition(self.choice) if self.choice else lark_definition(self.grammar or "")
        )


class PredictedPart(Body):
    text: str


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | Annotated[list[PredictedPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class GenerationBody(ScheduledBody):
    unsupported = UNSUPPORTED

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Name = ""
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None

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

    def shape(self) -> Shape | None:
        asked = self.response_format and self.response_format.definition("response_format")
        if not self.structured_outputs:
            return Shape(asked, "response_format") if asked else None
        if asked:
            message = "Give response_format or structured_outputs, not both."
            raise InvalidRequest(message, "structured_outputs")
        given = self.structured_outputs
        is_one_lexeme = given.regex is not None or given.choice is not None
        return Shape(given.definition(), "structured_outputs", is_one_lexeme)

    def sampling(self, defaults: Mapping[str, Any], **logprobs: int | None) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of is not supported.", "best_of", "unsupported_parameter")
        names = {each.name for each in fields(SamplingParams)} - {"structured_outputs"}
        given = self.model_dump(include=names, exclude_none=True)
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        settings = {**defaults, **given, **logprobs}
        if "max_tokens" not in given and settings["max_tokens"] is not None:
            settings["max_tokens"] = max(settings["max_tokens"], self.min_tokens or 0)
        return SamplingParams(**settings)


class CompletionBody(GenerationBody):
    unsupported = UNSUPPORTED | {"tools": ([],), "tool_choice": ("none", "auto")}

    prompt: Annotated[Any, WithJsonSchema(_PROMPTS)]
    suffix: str = ""
    echo: bool = False
    logprobs: TopCount | None = None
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


class TokenizeBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(ModelBody):
    tokens: Annotated[list[StrictInt], FailFast()]
