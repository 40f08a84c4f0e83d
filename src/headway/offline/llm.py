"""Generation, embedding and scoring from Python, without a server."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from collections.abc import Sequence as Many
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from numbers import Integral
from typing import Any, NamedTuple

from headway.config.options import Options
from headway.core.errors import InvalidRequest, OptionError
from headway.core.request import Image, Vectors
from headway.core.sampling import SamplingParams
from headway.frontend.encoder import MAX_REQUEST_TOKENS, Encoded, Truncation
from headway.frontend.frontend import Scheduling
from headway.frontend.replies import Replies
from headway.loader.load import load_any_model
from headway.loader.model import EncoderModel, Model
from headway.models.pooling import Task
from headway.offline.blocking import BlockingEngine
from headway.offline.images import with_data_urls
from headway.offline.outputs import (
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    request_output,
    tool_calls,
)
from headway.text.chat.template import Message
from headway.text.chat.turn import Conversation, Shape, Turn
from headway.text.grammars.grammar import Grammar
from headway.text.stops import ChatParams
from headway.text.tools.tool import Offer

Prompt = str | Many[int] | Mapping[str, Any]
Params = SamplingParams | Many[SamplingParams] | None

_METHODS = {"generate": "generate and chat", "embed": "embed", "score": "score"}
_INPUTS_AT_ONCE = 256


class _Asked(NamedTuple):
    text: str | None
    tokens: list[int]
    params: SamplingParams
    grammar: Grammar | None
    images: tuple[Image, ...] = ()


def _listed(prompts: Any) -> list[Any]:
    listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _text_or_tokens(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return prompt
    if not hasattr(prompt, "__iter__"):
        raise InvalidRequest("A prompt must be text or token ids.", "prompt")
    return [int(token) if isinstance(token, Integral) else token for token in prompt]


def _shape(params: SamplingParams) -> Shape | None:
    if params.structured_outputs is None:
        return None
    from headway.offline.constraints import shape_of

    return shape_of(params)


class LLM:
    """A model in this process. Its options are `headway serve`'s engine flags, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        known = {
            option.name for option in fields(Options) if option.metadata["group"] != "Admission"
        }
        if unknown := options.keys() - known:
            raise OptionError(
                f"LLM has no option {min(unknown)}; it takes {', '.join(sorted(known))}"
            )
        given = {name: value for name, value in options.items() if value is not None}
        self._model = load_any_model(os.fspath(model), Options(**given, max_queue=2**30))
        self._ids = itertools.count()
        self._engine = BlockingEngine(self._model.engine)

    def generate(
        self,
        prompts: Prompt | Many[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Completes prompts: text, token ids, or mappings with `prompt` or `prompt_token_ids`.

        `sampling_params` serves every prompt, or is a list with one for each.
        """
        model, listed, asked = self._decoder(), _listed(prompts), []
        each = self._params_for_each(sampling_params, len(listed))
        for prompt, params in zip(map(_text_or_tokens, listed), each, strict=True):
            shape = _shape(params)
            grammar = shape and shape.grammar(model.tokenizer)
            if isinstance(prompt, str):
                asked.append(_Asked(prompt, model.encode_prompt(prompt), params, grammar))
            else:
                asked.append(_Asked(None, prompt, params, grammar))
        return self._complete(asked, use_tqdm)

    def chat(
        self,
        messages: Many[Message] | Many[Many[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Many[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them. Tools are given as in OpenAI's API."""
        conversations: Any = (
            [messages] if messages and isinstance(messages[0], Mapping) else messages
        )
        model, offer, variables = self._decoder(), Offer(), chat_template_kwargs or {}
        if tools or tool_choice != "auto":
            from headway.offline.constraints import offer_of

            offer = offer_of(tools or (), tool_choice)
        turns = [
            model.turn(
                Conversation(
                    list(map(with_data_urls, each)), offer, variables, add_generation_prompt
                )
            )
            for each in conversations
        ]
        params = self._params_for_each(sampling_params, len(turns))
        results = self._complete(list(map(self._ask_turn, turns, params)), use_tqdm)
        for turn, settings, result in zip(turns, params, results, strict=True):
            for output in result.outputs if offer.tools else ():
                splitter = turn.splitter(shaped=settings.structured_outputs is not None)
                output.tool_calls.extend(tool_calls(splitter, output.text))
        return results

    def embed(
        self,
        prompts: Prompt | Many[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """An input that is too long is refused, unless `truncate_prompt_tokens` is -1 or a length.

        `prompt_name` chooses among the prompts that the model's files declare, such as "query".
        """
        model = self._encoder("embed")
        model.check_dimensions(dimensions)
        inputs: list[Any] = list(map(_text_or_tokens, _listed(prompts)))

        def encode(some: list[Any], first: int) -> Encoded:
            truncation = Truncation(truncate_prompt_tokens, "prompts", first)
            if isinstance(some[0], str):
                return model.encode_texts(some, truncation, prompt_name)
            return model.take_tokens(some, truncation)

        return [
            PoolingRequestOutput(
                request_id, EmbeddingOutput(model.embeddings(row, dimensions)[0].tolist()), tokens
            )
            for request_id, row, tokens in self._encode(inputs, encode, use_tqdm)
        ]

    def score(
        self,
        data_1: str | Many[str],
        data_2: str | Many[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores one query against each document, or each query against its own."""
        model, queries, documents = self._encoder("score"), _listed(data_1), _listed(data_2)
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"There are {len(queries)} queries but {len(documents)} documents."
            )
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise InvalidRequest("Queries and documents must be text.")

        def encode(pairs: list[Any], first: int) -> Encoded:
            return model.encode_pairs(pairs, Truncation(truncate_prompt_tokens, "documents", first))

        pairs = list(zip(itertools.cycle(queries), documents))
        return [
            PoolingRequestOutput(request_id, ScoringOutput(model.scores(row)[0]), tokens)
            for request_id, row, tokens in self._encode(pairs, encode, use_tqdm)
        ]

    def _require(self, task: Task) -> None:
        if (own := self._model.task) != task:
            raise InvalidRequest(f"This model is for {_METHODS[own]}, not {_METHODS[task]}.")

    def _decoder(self) -> Model:
        self._require("generate")
        assert isinstance(self._model, Model)
        return self._model

    def _encoder(self, task: Task) -> EncoderModel:
        self._require(task)
        assert isinstance(self._model, EncoderModel)
        return self._model

    def _encode(
        self, inputs: list[Any], encode: Callable[[list[Any], int], Encoded], show_progress: bool
    ) -> Iterator[tuple[str, Vectors, list[int]]]:
        """Each input's id, row and tokens. All are checked before any is run."""
        most = max(1, min(_INPUTS_AT_ONCE, MAX_REQUEST_TOKENS // self._model.max_model_len))
        batches, first = [], 0
        for _, alike in itertools.groupby(inputs, type):
            while some := list(itertools.islice(alike, most)):
                batches.append(encode(some, first))
                first += len(some)
        sequences = [batch.sequence("", Scheduling()) for batch in batches]
        results = self._engine.encode(sequences, show_progress)
        for (tokens, ends), rows in zip(batches, results, strict=True):
            for index in range(len(rows)):
                own = tokens[ends.start(index) : ends.start(index + 1)]
                yield str(next(self._ids)), rows[index : index + 1], own.tolist()

    def _ask_turn(self, turn: Turn, params: SamplingParams) -> _Asked:
        model = self._decoder()
        grammar = turn.grammar(model.tokenizer, _shape(params))
        text = model.tokenizer.marks.removed_from(turn.prompt)
        params = (
            turn.sampling(params, model.tokenizer)
            if turn.offer.tools
            else ChatParams.of(params, turn.thinking)
        )
        if turn.images:
            tokens, images = model.encode_with_images(turn, model.read_images(turn))
            return _Asked(text, tokens, params, grammar, images)
        return _Asked(text, model.encode_prompt(turn.prompt, False), params, grammar)

    def _params_for_each(self, params: Params, count: int) -> Many[SamplingParams]:
        if params is None:
            params = SamplingParams(**self._decoder().defaults.sampling)
        each = [params] * count if isinstance(params, SamplingParams) else params
        if len(each) != count:
            raise InvalidRequest(f"There are {count} prompts but {len(each)} sampling params.")
        return each

    def _complete(self, asked: list[_Asked], show_progress: bool) -> list[RequestOutput]:
        model = self._decoder()
        for _, tokens, params, grammar, _ in asked:
            model.check_params(params, grammar)
            model.check_prompt(tokens, params)
        grammars = [each.grammar for each in asked]
        compiling: AbstractContextManager[list[Any]] = nullcontext(grammars)
        if any(grammars):
            from headway.offline.constraints import compiled

            compiling = compiled(model.guides, grammars)
        ids = [str(next(self._ids)) for _ in asked]
        with compiling as guides:
            requests = [
                model.sequences(
                    request_id, [each.tokens], each.params, Scheduling(), guide, images=each.images
                )
                for request_id, each, guide in zip(ids, asked, guides, strict=True)
            ]
            replies = Replies(itertools.chain(*requests), model.tokenizer, model.engine.cancel)
            pieces = self._engine.run(requests, replies, show_progress)
        choices = zip(replies.all, pieces, strict=True)
        return [
            request_output(request_id, each.text, [next(choices) for _ in request], model.tokenizer)
            for request_id, each, request in zip(ids, asked, requests, strict=True)
        ]
