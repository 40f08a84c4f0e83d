"""What a request keeps between steps, and the one formula for its size."""

from dataclasses import dataclass
from typing import Literal

KvDtype = Literal["auto", "int8"]

_SCALE_BYTES = 4


@dataclass(frozen=True)
class KvState:
    """Keys and values for the whole context."""

    layers: int
    heads: int
    head_dim: int

    def bytes_per_token(self, dtype: KvDtype = "auto") -> int:
        vector = self.head_dim + _SCALE_BYTES if dtype == "int8" else 2 * self.head_dim
        return 2 * self.layers * self.heads * vector


def pages_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
