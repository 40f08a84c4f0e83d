"""The ops that programs are made of. Each reads and writes buffers that hold one row a token."""

from dataclasses import dataclass
from enum import StrEnum
from math import prod
from typing import Literal


@dataclass(frozen=True)
class Buffer:
    name: str
    width: int


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    offset: float = 0.0
    """Added to each value as it is read."""


class Role(StrEnum):
    EMBEDDING = "embedding"
    QKV = "qkv"
    ATTENTION_OUT = "attention_out"
    GATE_UP = "gate_up"
    DOWN = "down"
    ROUTER = "router"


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
class Embed:
    table: Matrix
    target: Buffer
    scale: float = 1.0


@dataclass(frozen=True)
class RmsNorm:
    source: Buffer
    target: Buffer
    gain: Tensor
    epsilon: float
    accumulate: bool = False


@dataclass(frozen=True)
class Linear:
    source: Buffer
    target: Buffer
    matrix: Matrix
    accumulate: bool = False


@dataclass(frozen=True)
class GatedLinear:
    """activation(gate) * up, where the matrix's two parts are the gate and the up."""

    source: Buffer
    target: Buffer
    matrix: Matrix
    activation: Literal["silu", "gelu"] = "silu"


@dataclass(frozen=True)
class Rotary:
    """Turns dimensions i and i + len(frequencies) of a head by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Attention:
    """Rotates queries and keys, stores keys and values, and attends causally.

    The source holds a row's query heads, then its key heads, then its value heads.
    """

    source: Buffer
    target: Buffer
    query_heads: int
    scale: float
    rotary: Rotary
    sliding: bool = False
    gated: bool = False
    """Each query head is followed by as many gates, whose sigmoids scale its output."""
    gains: tuple[Tensor, ...] = ()
    """For a norm of each query head and each key head, before the rotation."""
    epsilon: float = 0.0


@dataclass(frozen=True)
class Convolution:
    """silu of a causal convolution along the tokens, for each of the source's first channels."""

    source: Buffer
    target: Buffer
    weights: Tensor


@dataclass(frozen=True)
class DeltaRule:
    """Gated DeltaNet's recurrence, then a norm of each head and its output gate.

    `mixed` holds query, key and value heads. `projected` holds as much again, which is not read;
    then output gates, and each value head's write strength and time step.
    """

    mixed: Buffer
    projected: Buffer
    target: Buffer
    key_heads: int
    key_dim: int
    log_decay: Tensor
    step_bias: Tensor
    gain: Tensor
    epsilon: float


@dataclass(frozen=True)
class Experts:
    """Adds to the target the `active` best-scored gated MLPs, weighted by the scores' softmax."""

    source: Buffer
    scores: Buffer
    target: Buffer
    experts: tuple[tuple[Matrix, Matrix], ...]
    active: int
    normalise: bool
    """The chosen weights are scaled to add up to one."""


@dataclass(frozen=True)
class SelectRows:
    """Keeps only the rows that yield an output, for the rest of the step."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Sample:
    """Multiplies by the output head, then draws or scores a token for each row."""

    source: Buffer
    head: Matrix


Op = (
    Embed
    | RmsNorm
    | Linear
    | GatedLinear
    | Attention
    | Convolution
    | DeltaRule
    | Experts
    | SelectRows
    | Sample
)
