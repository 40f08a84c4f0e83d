"""The ops that only an encoder has. Its rows are whole inputs, and it keeps no state."""

from dataclasses import dataclass
from typing import Literal

from headway.models.ops import Activation, Buffer, Matrix, Op, Tensor, View

PoolingMode = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
"""As sentence-transformers names them."""

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "exact_gelu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
}
"""By transformers' names."""


@dataclass(frozen=True)
class AddPosition(Op):
    """Adds the table's row for each token's position in its input."""

    table: Matrix
    target: Buffer
    padding: int | None = None
    """RoBERTa gives this token the row of its own id, and counts the others from the next row."""


@dataclass(frozen=True)
class AddSegment(Op):
    """Adds the table's first row to the first text of a pair, and its second to the second."""

    table: Matrix
    target: Buffer


@dataclass(frozen=True)
class LayerNorm(Op):
    source: Buffer
    target: Buffer
    gain: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True)
class InputAttention(Op):
    """Each token attends to its whole input. Consecutive query heads share a KV head."""

    queries: View
    keys: View
    values: View
    target: Buffer
    scale: float
    causal: bool = False


@dataclass(frozen=True)
class Pool(Op):
    """Leaves one row for each input, for the rest of the program."""

    source: Buffer
    target: Buffer
    mode: PoolingMode


@dataclass(frozen=True)
class Return(Op):
    source: Buffer
