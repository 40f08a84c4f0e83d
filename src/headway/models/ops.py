"""The ops that programs are made of. Each reads and writes buffers that hold one row a token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from math import prod
from typing import Literal, TypeVar

from headway.models.state import KvState, RecurrentState, State

Activation = Literal[
    "identity", "sigmoid", "tanh", "silu", "gelu", "exact_gelu", "relu2", "clamped_swiglu"
]
"""gelu is its approximation by tanh. clamped_swiglu is only for gates, and gives
gate * sigmoid(1.702 * gate) * (value + 1), with the gate at most 7 and the value within ±7."""

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Buffer:
    name: str
    width: int

    def as_heads(self, heads: int) -> "View":
        (whole,) = self.split((heads, self.width // heads))
        return whole

    def split(self, *shapes: tuple[int, int]) -> list["View"]:
        """Views side by side, each given as a number of heads and their size."""
        views, start = [], 0
        for heads, head_dim in shapes:
            views.append(View(self, start, heads, head_dim, stride=head_dim))
            start += heads * head_dim
        if start != self.width:
            raise ValueError(f"{shapes} do not add up to the width of {self}")
        return views


@dataclass(frozen=True)
class View:
    """Columns of a buffer, as heads that start `stride` columns apart."""

    buffer: Buffer
    start: int
    heads: int
    head_dim: int
    stride: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def head_starts(self) -> range:
        return range(self.start, self.start + self.heads * self.stride, self.stride)

    def split_heads(self, at: int) -> tuple["View", "View"]:
        """The first `at` dimensions of every head, and the rest."""
        rest = replace(self, start=self.start + at, head_dim=self.head_dim - at)
        return replace(self, head_dim=at), rest

    def overlaps(self, other: "View") -> bool:
        return self.buffer == other.buffer and any(
            mine < theirs + other.head_dim and theirs < mine + self.head_dim
            for mine in self.head_starts
            for theirs in other.head_starts
        )


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    offset: float = 0.0
    factor: float = 1.0
    """Unless it is a matrix, it is read as (value + offset) * factor."""


class Role(StrEnum):
    EMBEDDING = "embedding"
    QKV = "qkv"
    ATTENTION_OUT = "attention_out"
    GATE_UP = "gate_up"
    DOWN = "down"
    ROUTER = "router"
    POSITIONS = "positions"
    POOLER = "pooler"


@dataclass(frozen=True)
class Matrix:
    """Checkpoint matrices with the same inputs, multiplied as one."""

    role: Role
    parts: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] = ()

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def size(self) -> int:
        return sum(prod(part.shape) for part in self.parts)


@dataclass(frozen=True)
class Rotary:
    """Turns dimensions i and i + len(frequencies) of a head by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()
    """For each frequency, whether it follows an image's time (0), height (1) or width (2)."""


@dataclass(frozen=True)
class Op:
    """An op that has a `view` and no `target` works in place."""

    @property
    def state(self) -> State | None:
        """What the op keeps for each request between steps."""
        return None

    def find(self, kind: type[_Part]) -> list[_Part]:
        """The op's buffers, matrices or the like, however deep in its fields they are."""
        return list(_find(kind, tuple(vars(self).values())))


def _find(kind: type[_Part], values: tuple[object, ...]) -> Iterator[_Part]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, tuple):
            yield from _find(kind, value)
        elif isinstance(value, View):
            yield from _find(kind, (value.buffer,))
        elif isinstance(value, Matrix) and kind is Tensor:
            yield from _find(kind, value.parts + value.biases)


@dataclass(frozen=True)
class Embed(Op):
    table: Matrix
    target: Buffer
    scale: float = 1.0
    accumulate: bool = False
    for_images: int | None = None
    """The token to look up in the rows of an image, in place of their own."""


@dataclass(frozen=True)
class PlaceImages(Op):
    """Overwrites the rows of each image with what the vision tower made of it."""

    target: Buffer


@dataclass(frozen=True)
class AppendHidden(Op):
    """Each row of the source, and then the hidden state that the step was given for that row."""

    source: Buffer
    target: Buffer


@dataclass(frozen=True)
class RmsNorm(Op):
    source: Buffer
    target: Buffer
    gain: Tensor
    epsilon: float
    accumulate: bool = False


@dataclass(frozen=True)
class Linear(Op):
    source: Buffer
    target: Buffer
    matrix: Matrix
    accumulate: bool = False


@dataclass(frozen=True)
class HeadLinear(Op):
    """Multiplies the start of each head by its own matrix. The rest follows as it is."""

    source: View
    target: Buffer
    matrices: tuple[Matrix, ...]


@dataclass(frozen=True)
class HeadNorm(Op):
    """An RMS norm of each head."""

    view: View
    gain: Tensor | None
    """As wide as one head, or as all of them."""
    epsilon: float


@dataclass(frozen=True)
class Rotate(Op):
    """Rotary position embedding of each head."""

    view: View
    rotary: Rotary
    interleaved: bool = False
    """The dimensions that turn together are 2i and 2i + 1."""


@dataclass(frozen=True)
class Activate(Op):
    view: View
    activation: Activation


@dataclass(frozen=True)
class Gate(Op):
    """target = values * activation(gates). The target may be the values' own buffer."""

    values: View
    gates: View
    target: Buffer
    activation: Activation


@dataclass(frozen=True)
class ScaleRows(Op):
    """Multiplies each row of a buffer by the one number that `factors` has for it."""

    buffer: Buffer
    factors: Buffer


@dataclass(frozen=True)
class Scale(Op):
    buffer: Buffer
    factor: Tensor
    """It holds one number."""


@dataclass(frozen=True)
class ScaleByPosition(Op):
    """Multiplies a view by 1 + strength * log(1 + position // period)."""

    view: View
    strength: float
    period: int


@dataclass(frozen=True)
class Attention(Op):
    """Stores keys and values, and attends causally. Consecutive query heads share a KV head."""

    queries: View
    keys: View
    values: View
    target: Buffer
    scale: float
    window: int = 0
    """How many tokens a query sees, its own among them; 0 for all."""
    sinks: Tensor | None = None
    """For each query head, the score of one more token, whose value is zero."""

    @property
    def state(self) -> KvState:
        return KvState(self.keys.heads, self.keys.head_dim, window=self.window)


@dataclass(frozen=True)
class SharedAttention(Op):
    """Attends to what the latest op with this state has stored. It may follow `SelectRows`."""

    queries: View
    target: Buffer
    scale: float
    shared: KvState


@dataclass(frozen=True)
class LatentAttention(Op):
    """A token's latent is its key. Its start, as wide as a head of the target, is its value."""

    queries: View
    latents: View
    target: Buffer
    scale: float

    @property
    def state(self) -> KvState:
        return KvState(self.latents.heads, self.latents.head_dim, vectors=1)


@dataclass(frozen=True)
class Convolution(Op):
    """A causal convolution along the tokens, for each column of a view of one head."""

    source: View
    target: Buffer
    weights: Tensor
    """Channels × 1 × taps, with the oldest tap first."""
    bias: Tensor | None = None

    @property
    def state(self) -> RecurrentState:
        taps = self.weights.shape[-1]
        return RecurrentState((taps - 1, self.target.width))


@dataclass(frozen=True)
class DeltaRule(Op):
    """Gated DeltaNet's recurrence, over queries and keys that it scales to unit length.

    Each value head's state decays by exp(-exp(log_decay) * softplus(time step + step_bias)), and
    moves towards the new value by sigmoid(beta). Consecutive value heads share a key head.
    """

    queries: View
    keys: View
    values: View
    betas: View
    time_steps: View
    target: Buffer
    log_decay: Tensor
    step_bias: Tensor

    @property
    def state(self) -> RecurrentState:
        return RecurrentState((self.values.heads, self.keys.head_dim, self.values.head_dim))


@dataclass(frozen=True)
class SelectiveScan(Op):
    """Mamba2's recurrence. Its C, B and x are the queries, keys and values here.

    Each value head's state decays as in `DeltaRule`, and gains the key times the value times the
    softplus. The output is what the query reads from the state, plus the value times `skip`.
    """

    queries: View
    keys: View
    values: View
    time_steps: View
    target: Buffer
    log_decay: Tensor
    step_bias: Tensor
    skip: Tensor

    @property
    def state(self) -> RecurrentState:
        return RecurrentState((self.values.heads, self.keys.head_dim, self.values.head_dim))


@dataclass(frozen=True)
class Route(Op):
    """Chooses the best-scored experts, as many as `choices` is wide, with the scores' softmax."""

    scores: Buffer
    choices: Buffer
    """The experts' numbers."""
    weights: Buffer
    normalise: bool
    """The chosen weights are scaled to add up to one."""
    sigmoid: bool = False
    """Each score's sigmoid replaces it, and is its weight."""
    bias: Tensor | None = None
    """Added to the scores for choosing, and not for weighing."""
    groups: int = 1
    chosen_groups: int = 1
    """Experts come only from this many groups: those whose two best add up to the most."""
    scale: float = 1.0
    expert_scales: Tensor | None = None
    """These two multiply the weights last."""


@dataclass(frozen=True)
class Experts(Op):
    """The weighted sum of the results of each row's chosen MLPs."""

    source: Buffer
    choices: Buffer
    weights: Buffer
    target: Buffer
    gate_ups: tuple[Matrix, ...]
    downs: tuple[Matrix, ...]
    activation: Activation = "silu"
    accumulate: bool = True

    @property
    def is_gated(self) -> bool:
        """If not, `gate_ups` holds only ups, and the activation applies to them."""
        return self.gate_ups[0].outputs == 2 * self.downs[0].inputs


@dataclass(frozen=True)
class SelectRows(Op):
    """Keeps only the rows that yield an output, for the rest of the step."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Sample(Op):
    """Multiplies by the output head, then draws or scores a token for each row."""

    source: Buffer
    head: Matrix
    soft_cap: float = 0.0
    """If set, each logit becomes cap * tanh(logit / cap)."""
