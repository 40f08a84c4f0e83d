"""The checks and conversions that turn a request into sequences for an engine."""

import secrets
from collections.abc import Iterable
from collections.abc import Sequence as Many
from copy import copy
from dataclasses import dataclass, field, replace
from typing import ClassVar

from headway.core.errors import ContextOverflow, InvalidRequest
from headway.core.request import Image, Request, Tenant, Tokens, pack_tokens
from headway.core.sampling import SamplingParams, random_key
from headway.core.sequence import Sequence, link_choices
from headway.frontend.defaults import Defaults
from headway.frontend.facts import Facts
from headway.frontend.images import ImageReader
from headway.models.pooling import Task
from headway.text.chat.template import ChatTemplate
from headway.text.chat.turn import Conversation, Turn
from headway.text.grammars.grammar import Grammar
from headway.text.grammars.guide import Guides, MatcherGuide
from headway.text.infill import Infill
from headway.text.tokenizer import Tokenizer
from headway.text.tools.dialect import Dialect

# Clients shorten a prompt by its count, but one this many contexts long is not worth counting.
_COUNTED_CONTEXTS = 4


@dataclass(frozen=True)
class Scheduling:
    """Who asks, and how the request is to be scheduled."""

    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0
    cache_salt: str = ""
    timeout: float | None = None


def check_token_ids(ids: Iterable[object], vocab_size: int, param: str) -> None:
    for token in ids:
        if type(token) is not int or not 0 <= token < vocab_size:
            message = f"{param} holds a value that is not a token id from 0 to {vocab_size - 1}"
            raise InvalidRequest(message, param, quoting=f"{token!r:.40}.")


@dataclass(frozen=True)
class Frontend:
    """All of a model but its engine. It can be sent to another process."""

    task: ClassVar[Task] = "generate"

    tokenizer: Tokenizer
    template: ChatTemplate
    dialect: Dialect
    guides: Guides
    defaults: Defaults
    vocab_size: int
    max_model_len: int
    infill: Infill | None
    image_reader: ImageReader | None
    facts: Facts

    def turn(self, conversation: Conversation) -> Turn:
        return Turn.of(conversation, self.template, self.dialect)

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not text:
            raise InvalidRequest("The prompt is empty.", "prompt")
        # Text that cannot possibly fit is refused without the cost of tokenising it.
        limit = self.max_model_len
        if len(text) > limit and len(text) > limit * self.tokenizer.longest_token:
            fewest = len(text) // self.tokenizer.longest_token + 1
            raise ContextOverflow(limit, f"{len(text)} characters", fewest)
        tokens: list[int] = []
        count = 0
        for part in self.tokenizer.encode_in_parts(text, add_special_tokens):
            count += len(part)
            if count <= limit:
                tokens += part
            elif count > _COUNTED_CONTEXTS * limit:
                raise ContextOverflow(limit, f"at least {count} tokens", count)
        if count > limit:
            raise ContextOverflow(limit, f"{count} tokens", count)
        return tokens

    def read_images(self, turn: Turn) -> list[bytes]:
        """It may wait for the network."""
        assert self.image_reader
        return self.image_reader.sources.read_all(turn.images)

    def encode_with_images(
        self, turn: Turn, files: list[bytes]
    ) -> tuple[list[int], tuple[Image, ...]]:
        assert self.image_reader
        return self.image_reader.read(turn.prompt, files, self.tokenizer, self.max_model_len)

    def encode_infill(self, prefix: str, suffix: str) -> list[int]:
        if not self.infill:
            message = "suffix needs a model whose vocabulary has tokens for filling in the middle."
            raise InvalidRequest(message, "suffix", "unsupported_parameter")
        return self.encode_prompt(self.infill.prompt(prefix, suffix))

    def infill_params(self, params: SamplingParams) -> SamplingParams:
        if not self.infill or params.ignore_eos:
            return params
        ends = [token for token in self.infill.end_ids if token < self.vocab_size]
        return replace(params, stop_token_ids=(*params.stop_token_ids, *ends))

    def encode_prediction(self, text: str) -> Tokens:
        """No reply is longer than the context, so the rest of a prediction is of no use."""
        tokens: list[int] = []
        for part in self.tokenizer.encode_in_parts(text, add_special_tokens=False):
            tokens += part
            if len(tokens) >= self.max_model_len:
                break
        return pack_tokens(
            [each for each in tokens[: self.max_model_len] if each < self.vocab_size]
        )

    def check_token_ids(self, ids: Iterable[object], param: str) -> None:
        check_token_ids(ids, self.vocab_size, param)

    def check_prompt(self, prompt: list[int], params: SamplingParams) -> None:
        if not prompt:
            raise InvalidRequest("The prompt is empty.", "prompt")
        if len(prompt) + (params.max_tokens != 0) > self.max_model_len:
            raise ContextOverflow(self.max_model_len, f"{len(prompt)} tokens", len(prompt))
        self.check_token_ids(prompt, "prompt")

    def check_params(self, params: SamplingParams, grammar: Grammar | None = None) -> None:
        self.check_token_ids(params.stop_token_ids, "stop_token_ids")
        self.check_token_ids(params.logit_bias, "logit_bias")
        if grammar and params.min_tokens:
            raise InvalidRequest(f"min_tokens cannot be used with {grammar.param}.", "min_tokens")

    def sequences(
        self,
        request_id: str,
        prompts: Many[Many[int]],
        params: SamplingParams,
        scheduling: Scheduling,
        guide: MatcherGuide | None = None,
        prediction: Tokens | None = None,
        images: tuple[Image, ...] = (),
    ) -> list[Sequence]:
        """Each prompt's `n` choices, prompt by prompt. Prompts and params have been checked."""
        end_ids = frozenset() if params.ignore_eos and not guide else self.defaults.end_ids
        stop_ids = end_ids.union(params.stop_token_ids)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        # Requests share an embedding only if they could share pages.
        salt = scheduling.cache_salt.encode(errors="surrogatepass")
        images = tuple(replace(image, digest=image.digest + salt) for image in images)
        made: list[Sequence] = []
        for index, prompt in enumerate(prompts):
            tokens = pack_tokens(prompt)
            for choice in range(params.n):
                request = Request(
                    id=f"{request_id}-{len(made)}",
                    prompt=tokens,
                    max_length=min(len(prompt) + wanted, self.max_model_len),
                    params=params,
                    stop_ids=stop_ids,
                    # A seeded prompt gets the same reply in a list as alone.
                    random_key=random_key(seed + index * (params.seed is None), choice),
                    tenant=scheduling.tenant,
                    priority=scheduling.priority,
                    cache_salt=scheduling.cache_salt,
                    timeout=scheduling.timeout,
                    prediction=prediction,
                    images=images,
                )
                made.append(Sequence(request, guide=copy(guide)))
        link_choices(made)
        return made
