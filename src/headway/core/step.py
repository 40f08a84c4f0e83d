"""What passes between the scheduler and an executor. All of it is plain, immutable data."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from headway.core.request import Image, Request, Vectors

Clock = Callable[[], float]
Ints = tuple[int, ...]

DRAW = -1
"""The target of an output that draws a new token, rather than scoring a known one."""
NO_LOGPROBS = -1
NO_TOKEN = -1
"""What an executor draws from logits that are not finite."""
PENDING = -2
"""In `StepInput.tokens`, the token that this slot drew in the step launched just before."""


class SlotAssignment(NamedTuple):
    """A request starts, or starts again, in a slot. The slot's page tables begin empty."""

    slot: int
    request: Request
    reply: Ints = ()


class PageCopy(NamedTuple):
    group: int
    source: int
    target: int


class PageRelease(NamedTuple):
    """A page's memory is wanted for another cache group."""

    group: int
    page: int


PageOp = PageCopy | PageRelease


class StepInput(NamedTuple):
    """One step's work. An executor takes the fields in the order in which they stand here.

    For each slot it remembers the request, the tokens and a page table for each cache group, so
    a step says only what has changed, and its size does not depend on the contexts' lengths.
    """

    page_ops: tuple[PageOp, ...] = ()
    assignments: tuple[SlotAssignment, ...] = ()
    table_changes: tuple[Ints, ...] = ()
    """For each cache group, triples of a slot, an index in its page table and the page there.

    Keys and values have an index for each page of positions. Recurrent state has only index 0.
    """

    slots: Ints = ()
    starts: Ints = ()
    ends: Ints = ()
    """These three have an entry for each chunk: a run of one slot's positions."""
    tokens: Ints = ()
    """The step's rows: each chunk's tokens in turn. They replace any that a slot had there."""
    snapshots: tuple[Ints, ...] = ()
    """For each cache group, triples of a slot, a position and a page for the state there."""

    output_rows: Ints = ()
    targets: Ints = ()
    top_logprobs: Ints = ()
    """These three have an entry for each output: its row, in rising order; the token to score,
    or DRAW; and how many alternatives to list, or NO_LOGPROBS.

    A draw depends on the slot's request and on its tokens up to the row, never on later ones.
    """
    masks: tuple[tuple[int, bytes], ...] = ()
    """The outputs that a grammar holds, each with a bit for every token that it may draw."""
    guesses: Ints = ()
    """For each chunk, unless all are 0, how many of its last tokens are guesses.

    The start of the slot's next chunk says how many of them were right.
    """


class ImagePiece(NamedTuple):
    """Part of the work of encoding an image. Its unit is one token's share of one stage."""

    image: Image
    start: int
    end: int
    kept: frozenset[bytes] = frozenset()
    """With an image's first piece, the digests of the earlier ones that are still wanted."""


class Output(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


StepResult = list[Output]
"""One for each of the step's output rows."""


class Executor(Protocol):
    def run(self, step: StepInput) -> StepResult: ...


@runtime_checkable
class AsyncExecutor(Executor, Protocol):
    """Its device runs steps in the order of their launch, while the engine plans the next.

    At most two steps are unread at a time, and results are read in order. PENDING is only ever
    the single token of a chunk, whose slot's chunk in the step before had no guesses and one draw,
    as its last output. A step that holds it has no guesses. The executor puts the drawn token in
    its place, or 0 for NO_TOKEN.
    """

    def launch(self, step: StepInput) -> Callable[[], StepResult]:
        """Queues the step and returns at once. The returned function waits for its result."""


@runtime_checkable
class EncoderExecutor(Executor, Protocol):
    """Its steps have no outputs. A chunk is whole inputs, or else a piece of one input.

    A piece stands for that share of the work on its input. An input's pieces come in order, and
    only one input is under way at a time.
    """

    def take_vectors(self, slot: int) -> Vectors:
        """Those of the slot's request, once its last chunk has run."""


class ImageEncoder(Protocol):
    """Keeps each image's embedding for its model's executor. One image is under way at a time."""

    def encode(self, piece: ImagePiece) -> None: ...


class HiddenExecutor(Executor, Protocol):
    """Passes the rows that an output head multiplies, from a model to its prediction head."""

    def keep_every_row(self, keep: bool) -> None:
        """Otherwise only the rows that yield an output have a hidden state."""

    def last_hidden(self) -> NDArray[np.float32]:
        """The last step's, end to end."""

    def give_hidden(self, rows: NDArray[np.float32]) -> None:
        """One for each row of the next step."""
