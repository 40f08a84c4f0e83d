"""What passes between the scheduler and an executor."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol

from headway.core.sequence import Sequence

Clock = Callable[[], float]

NO_TOKEN = -1
"""What an executor draws from logits that are not finite."""


class Chunk(NamedTuple):
    """Positions `start` to `end` of a sequence.

    Each position from the sequence's `next_output` on yields one output. Its last position draws
    a new token; earlier ones score the token that follows them.
    """

    sequence: Sequence
    start: int
    end: int

    @property
    def targets(self) -> list[int]:
        return self.sequence.tokens[self.sequence.next_output + 1 : self.end + 1]

    @property
    def draws(self) -> bool:
        return self.end == len(self.sequence.tokens)

    @property
    def top_logprobs(self) -> int | None:
        """How many alternatives to list for each output, if logprobs are wanted at all."""
        params = self.sequence.params
        if params.prompt_logprobs is None or self.sequence.reply_length:
            return params.logprobs
        return max(params.prompt_logprobs, params.logprobs or 0)


class Output(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


StepPlan = list[Chunk]
StepResult = list[Output]
"""Every chunk's outputs, in order."""


class Kind(IntEnum):
    """The kinds of page: keys and values kept for good or for a window, and recurrent state."""

    FULL = 0
    WINDOW = 1
    SLOT = 2


class Copy(NamedTuple):
    """Fills one recurrent slot from another."""

    source: int
    target: int


class Release(NamedTuple):
    """A page's memory is wanted for another kind."""

    kind: Kind
    page: int


Chore = Copy | Release


class Executor(Protocol):
    def tidy(self, chores: list[Chore]) -> None: ...

    def run(self, plan: StepPlan) -> StepResult: ...
