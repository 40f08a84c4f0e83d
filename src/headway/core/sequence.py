"""One reply in the making: how far the scheduler has come with a request."""

from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count
from typing import NamedTuple, Protocol

from headway.core.errors import HeadwayError
from headway.core.request import Request, Tenant, Vectors
from headway.core.sampling import SamplingParams
from headway.core.step import NO_LOGPROBS

NO_SLOT = -1

_PAGES_AT_ONCE = 64


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    TIMEOUT = "timeout"
    ERROR = "error"


class Draft(NamedTuple):
    """Guesses at a sequence's next tokens. A step keeps those that the model then draws itself."""

    tokens: tuple[int, ...] = ()
    masks: tuple[bytes, ...] = ()
    """If the reply follows a grammar, its mask after each guess."""


NO_DRAFT = Draft()


class GuessCounts(NamedTuple):
    drafts: int = 0
    """Steps that checked guesses."""
    guessed: int = 0
    kept: int = 0
    missed: int = 0
    """Drafts that had a wrong guess."""

    def plus_draft(self, guessed: int, kept: int) -> "GuessCounts":
        missed = self.missed + (kept < guessed)
        return GuessCounts(self.drafts + 1, self.guessed + guessed, self.kept + kept, missed)


NO_GUESSES = GuessCounts()


class Guide(Protocol):
    """Holds a reply to a grammar."""

    mask: bytes | None
    """A bit for each token that may come next. None while it is being worked out."""
    error: HeadwayError | None
    """Why the mask allows nothing."""

    def advance(self, tokens: list[int]) -> Future[None]:
        """Starts on the mask that follows these tokens, in another thread."""

    def look_ahead(self, guesses: list[int], most: int) -> Future[tuple[Draft, list[bool]]]:
        """A draft of these guesses and the tokens that the grammar forces, and which are forced."""


@dataclass(slots=True, eq=False)
class Sequence:
    """There are no phases: a step closes the gap between `computed` and `length`."""

    request: Request
    reply: list[int] = field(default_factory=list)
    """A sequence that has moved from another engine starts with part of its reply."""
    guide: Guide | None = None
    leader: "Sequence | None" = None
    """An earlier choice of the same prompt, whose pages this one waits to share."""

    prompt_length: int = field(init=False)
    length: int = field(init=False)
    """Of the prompt and the reply so far."""
    next_output: int = field(init=False)
    """The first position whose logits are still wanted. The cache may supply all before it."""
    top_logprobs: int = field(init=False)
    """How many alternatives to list beside each token of the reply, or NO_LOGPROBS."""
    computed: int = 0
    draft: Draft = NO_DRAFT
    guesses: GuessCounts = NO_GUESSES
    slot: int = NO_SLOT
    """Its place among the running sequences, by which an executor knows it."""
    cached_tokens: int = 0
    preemptions: int = 0
    price: float = 1.0
    """What a tenant is charged for each token. Models that share a device differ in it."""
    vectors: Vectors | None = None
    """An encoder's result."""

    arrived_at: float = 0.0
    started_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float | None = None
    finished_at: float | None = None
    finish: Finish | None = None
    error: HeadwayError | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.request.prompt)
        self.length = self.prompt_length + len(self.reply)
        self.top_logprobs = NO_LOGPROBS if self.params.logprobs is None else self.params.logprobs
        scores_prompt = self.params.prompt_logprobs is not None and not self.reply
        self.next_output = 0 if scores_prompt else self.length - 1

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def params(self) -> SamplingParams:
        return self.request.params

    @property
    def tenant(self) -> Tenant:
        return self.request.tenant

    @property
    def reply_length(self) -> int:
        return len(self.reply)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    def append(self, token: int) -> None:
        self.reply.append(token)
        self.next_output = self.length
        self.length += 1
        self.draft = NO_DRAFT

    def extend(self, tokens: list[int]) -> None:
        self.reply += tokens
        self.length += len(tokens)
        self.next_output = self.length - 1

    def tokens(self, start: int, end: int) -> "array[int]":
        """Those at these positions of the prompt and the reply together."""
        boundary = self.prompt_length
        if start >= boundary:
            return array("i", self.reply[start - boundary : end - boundary])
        tokens = array("i", self.request.prompt[start:end].tobytes())
        if end > boundary:
            tokens.extend(self.reply[: end - boundary])
        return tokens

    def pages(self, first: int, end: int, size: int) -> Iterator[bytes]:
        """What each of these pages holds: `size` tokens, and the digests of any images there."""
        pages = self._token_pages(first, end, size)
        if not self.request.images:
            return pages
        starts = count(first * size, size)
        return (
            page + self._digests(at, at + size) for page, at in zip(pages, starts, strict=False)
        )

    def _digests(self, start: int, end: int) -> bytes:
        digests = b""
        while (image := self.request.next_image(start)) and image.start < end:
            digests += image.start.to_bytes(4) + image.digest
            start = image.end
        return digests

    def _token_pages(self, first: int, end: int, size: int) -> Iterator[bytes]:
        width = size * self.request.prompt.itemsize
        # Copied a batch at a time, since a search of the cache may stop at the first.
        for start in range(first, end, _PAGES_AT_ONCE):
            batch = self.tokens(start * size, min(end, start + _PAGES_AT_ONCE) * size).tobytes()
            yield from [batch[at : at + width] for at in range(0, len(batch), width)]


def link_choices(sequences: Iterable[Sequence]) -> None:
    """Makes the first sequence of each prompt the leader of the others."""
    leaders: dict[int, Sequence] = {}
    for sequence in sequences:
        leader = leaders.setdefault(id(sequence.request.prompt), sequence)
        if leader is not sequence:
            sequence.leader = leader
