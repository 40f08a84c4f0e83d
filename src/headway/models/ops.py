"""The ops that programs are made of. Each reads and writes buffers that hold one row a token."""

from dataclasses import dataclass
from enum import StrEnum
from math import prod


@dataclass(frozen=True)
class Buffer:
    name: str
    width: int


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]


class Role(StrEnum):
    EMBEDDING = "embedding"
    QKV = "qkv"
    ATTENTION_OUT = "attention_out"
    GATE_UP = "gate_up"
    DOWN = "down"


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


@dataclass(frozen=True)
class RmsNorm:
    source: Buffer
    target: Buffer
    gain: Tensor
    epsilon: float


@dataclass(frozen=True)
class Linear:
    source: Buffer
    target: Buffer
    matrix: Matrix
    accumulate: bool = False


@dataclass(frozen=True)
class GatedLinear:
    """silu(gate) * up, where the matrix's two parts are the gate and the up."""

    source: Buffer
    target: Buffer
    matrix: Matrix


@dataclass(frozen=True)
class Rotary:
    """Turns dimensions i and i + len(frequencies) of a head by position * frequencies[i]."""

    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class Attention:
    """Rotates queries and keys, stores keys and values, and attends causally.

    The source holds a row's query heads, then its key heads, then its value heads.
    """

    source: Buffer
    target: Buffer
    kv_layer: int
    query_heads: int
    scale: float
    rotary: Rotary


@dataclass(frozen=True)
class SelectRows:
    """Keeps only the rows that yield an output, for the rest of the step."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Sample:
    """Multiplies by the output head, then draws or scores a token for each row."""

    source: Buffer
    head: Matrix


Op = Embed | RmsNorm | Linear | GatedLinear | Attention | SelectRows | Sample
