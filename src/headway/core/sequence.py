"""One reply in the making. A request has one for each prompt and choice."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from headway.core.errors import HeadwayError
from headway.core.sampling import SamplingParams


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    TIMEOUT = "timeout"
    ERROR = "error"


class Tenant(NamedTuple):
    """Whom work is charged to: a user within a named API key. Either name may be empty."""

    key: str = ""
    user: str = ""
    share: float = 1.0
    max_concurrent: int | None = None


class Guide(Protocol):
    """Holds a reply to a grammar."""

    mask: bytes | None
    """A bit for each token that may come next. None while it is being worked out."""
    error: HeadwayError | None
    """Why the mask allows nothing."""

    def advance(self, token: int) -> Future[None]:
        """Starts on the next mask, in another thread."""


@dataclass(slots=True, eq=False)
class Sequence:
    """There are no phases: a step closes the gap between `computed` and `len(tokens)`."""

    id: str
    tokens: list[int]
    max_length: int
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()
    random_key: int = 0
    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0
    cache_salt: str = ""
    timeout: float | None = None
    guide: Guide | None = None
    leader: "Sequence | None" = None
    """An earlier choice of the same prompt, whose pages this one waits to share."""

    prompt_length: int = field(init=False)
    next_output: int = field(init=False)
    """The first position whose logits are still wanted. The cache may supply all before it."""
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    window_start: int = 0
    """How many pages have left the window, and `window_pages`."""
    slot: int | None = None
    snapshots: dict[int, int] = field(default_factory=dict)
    """Positions in the current step at which to save the recurrent state, with a slot for each."""
    cached_tokens: int = 0
    preemptions: int = 0

    arrived_at: float = 0.0
    started_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float | None = None
    finished_at: float | None = None
    finish: Finish | None = None
    error: HeadwayError | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        scores_prompt = self.params.prompt_logprobs is not None
        self.next_output = 0 if scores_prompt else self.prompt_length - 1

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def allowed(self) -> bytes:
        """Empty if any token is."""
        return (self.guide and self.guide.mask) or b""

    @property
    def banned_ids(self) -> frozenset[int]:
        return self.stop_ids if self.reply_length < self.params.min_tokens else frozenset()
