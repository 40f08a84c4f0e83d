"""Turns texts into a sequence for an encoder, and its rows into embeddings or scores."""

from array import array
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headway.core.cancellation import checkpoint
from headway.core.errors import InvalidRequest
from headway.core.request import Inputs, Request, Tokens, Vectors, pack_tokens
from headway.core.sequence import Sequence
from headway.frontend.facts import Facts
from headway.frontend.frontend import Scheduling, check_token_ids
from headway.models.pooling import Pooling, Task
from headway.text.inputs import InputTokenizer, cut_to_fit

MAX_INPUTS = 2048
MAX_REQUEST_TOKENS = 2**20

AT_THE_CONTEXT = -1
"""Asks for inputs to be truncated to the most that the model takes."""

_Joined = tuple[list[int], list[int]]


class Encoded(NamedTuple):
    tokens: Tokens
    inputs: Inputs

    def sequence(self, request_id: str, scheduling: Scheduling) -> Sequence:
        request = Request(
            request_id,
            self.tokens,
            max_length=len(self.tokens),
            tenant=scheduling.tenant,
            priority=scheduling.priority,
            timeout=scheduling.timeout,
            inputs=self.inputs,
        )
        return Sequence(request)


class Truncation(NamedTuple):
    """What to do about an input that is too long, and how to name it."""

    length: int | None = None
    """None refuses it."""
    param: str = "input"
    first_index: int = 0


@dataclass(frozen=True)
class EncoderFrontend:
    """All of an embedder or a reranker but its engine. It can be sent to another process."""

    tokenizer: InputTokenizer
    pooling: Pooling
    vocab_size: int
    segments: int
    max_model_len: int
    facts: Facts

    @property
    def task(self) -> Task:
        return self.pooling.task

    def encode_texts(
        self, texts: list[str], truncation: Truncation, prompt_name: str | None = None
    ) -> Encoded:
        prompt = self._prompt(prompt_name)
        encoded = self.tokenizer.encode([prompt + text for text in texts], self.max_model_len)
        unpooled = 0
        if prompt and not self.pooling.pools_prompt:
            (own,) = self.tokenizer.encode([prompt], self.max_model_len)
            unpooled = self.tokenizer.opening + len(own)
        return self._pack(
            self._joined(([each] for each in encoded), truncation), truncation, unpooled
        )

    def encode_pairs(self, pairs: Many[tuple[str, str]], truncation: Truncation) -> Encoded:
        prompt, most = self._prompt(None), self.max_model_len
        queries = list(dict.fromkeys(query for query, _ in pairs))
        tokens = self.tokenizer.encode([prompt + query for query in queries], most)
        known = dict(zip(queries, tokens, strict=True))
        documents = self.tokenizer.encode([document for _, document in pairs], most)
        both = ([known[query], each] for (query, _), each in zip(pairs, documents, strict=True))
        return self._pack(self._joined(both, truncation), truncation)

    def take_tokens(self, inputs: Many[list[int]], truncation: Truncation) -> Encoded:
        """They are used as they are, with no special tokens added."""

        def checked(index: int, tokens: list[int]) -> _Joined:
            checkpoint()
            tokens = tokens[: self._room(index, len(tokens), truncation)]
            check_token_ids(tokens, self.vocab_size, truncation.param)
            return tokens, [0] * len(tokens)

        return self._pack(map(checked, range(len(inputs)), inputs), truncation)

    def check_dimensions(self, dimensions: int | None) -> None:
        width = self.facts.width
        if dimensions is not None and not (type(dimensions) is int and 0 < dimensions <= width):
            raise InvalidRequest(f"dimensions must be from 1 to {width}.", "dimensions")

    def embeddings(
        self, rows: Vectors, dimensions: int | None = None, normalise: bool = False
    ) -> Vectors:
        """Those of a model that normalises have unit length, however few dimensions are kept."""
        kept = rows[:, : dimensions or self.pooling.dimensions]
        if not (normalise or self.pooling.normalises):
            return kept
        lengths = np.sqrt((kept * kept).sum(axis=1, keepdims=True))
        unit: Vectors = kept / np.maximum(lengths, np.float32(1e-12))
        return unit

    def scores(self, rows: Vectors) -> list[float]:
        logits = rows[:, 0].astype(np.float64)
        scores = np.exp(-np.logaddexp(0, -logits)) if self.pooling.sigmoid else logits
        return list(map(float, scores))

    def _prompt(self, name: str | None) -> str:
        prompts, name = self.pooling.prompts, name or self.pooling.default_prompt
        if name is not None and name not in prompts:
            known = ", ".join(map(repr, prompts)) or "none"
            message = f"This model has no prompt named {name!r:.60}; it has {known}."
            raise InvalidRequest(message, "prompt_name")
        return "" if name is None else prompts[name]

    def _room(self, index: int, length: int, truncation: Truncation) -> int:
        """The most tokens that an input may keep."""
        most, wanted = self.max_model_len, truncation.length
        if wanted is None and length > most:
            raise InvalidRequest(
                f"This model's maximum context length is {most} tokens. However, "
                f"{truncation.param}[{truncation.first_index + index}] has at least {length} "
                "tokens. Please shorten it, or ask for truncation.",
                truncation.param,
                "context_length_exceeded",
            )
        if wanted is None or wanted == AT_THE_CONTEXT:
            return most
        if type(wanted) is not int or not self.tokenizer.special_count < wanted <= most:
            least = self.tokenizer.special_count + 1
            message = f"truncate_prompt_tokens must be from {least} to {most}, or -1 for {most}."
            raise InvalidRequest(message, "truncate_prompt_tokens")
        return wanted

    def _joined(
        self, inputs: Iterable[list[list[int]]], truncation: Truncation
    ) -> Iterator[_Joined]:
        special = self.tokenizer.special_count
        for index, texts in enumerate(inputs):
            room = self._room(index, special + sum(map(len, texts)), truncation)
            yield self.tokenizer.join(*cut_to_fit(texts, room - special))

    def _pack(
        self, inputs: Iterable[_Joined], truncation: Truncation, unpooled: int = 0
    ) -> Encoded:
        tokens, segments, ends = array("i"), array("i"), list[int]()
        for index, (own, own_segments) in enumerate(inputs, truncation.first_index):
            if len(own) <= unpooled:
                raise InvalidRequest(f"{truncation.param}[{index}] is empty.", truncation.param)
            tokens.extend(own)
            segments.extend(own_segments)
            ends.append(len(tokens))
            if len(tokens) > MAX_REQUEST_TOKENS:
                message = f"A request's inputs may have {MAX_REQUEST_TOKENS:,} tokens in all."
                raise InvalidRequest(message, truncation.param)
        packed = pack_tokens(tokens)
        if packed.max() >= self.vocab_size:
            message = (
                f"{truncation.param} has a token that the tokenizer knows and the model lacks."
            )
            raise InvalidRequest(message, truncation.param)
        known_segments = pack_tokens(np.minimum(segments, self.segments - 1))
        return Encoded(packed, Inputs(tuple(ends), known_segments, unpooled))
