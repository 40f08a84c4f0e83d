import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

TILE_TOKENS: int
LOGIT_ROWS: int

def instruction_sets() -> list[str]: ...
def measure_hardware(instruction_set: str, threads: int, /) -> list[float]: ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4

class Epilogue(enum.Enum):
    store = 0
    add = 1
    silu_gate = 2

class Sampling:
    def __init__(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repetition_penalty: float,
        frequency_penalty: float,
        presence_penalty: float,
        logit_bias: Sequence[tuple[int, float]],
        /,
    ) -> None: ...

class Draw:
    def __init__(
        self,
        sampling: Sampling,
        uniform: float,
        banned: Sequence[int],
        history: Sequence[int],
        prompt_length: int,
        /,
    ) -> None: ...

class Chunk:
    def __init__(
        self,
        tokens: Sequence[int],
        start: int,
        pages: Sequence[int],
        targets: Sequence[int],
        draw: Draw | None,
        top_logprobs: int,
    ) -> None: ...

class Model:
    def __init__(
        self, instruction_set: str, threads: int, kv_layers: int, kv_heads: int, head_dim: int, /
    ) -> None: ...
    def add_buffer(self, width: int, /) -> int: ...
    def add_matrix(self, outputs: int, inputs: int, format: Format, gated: bool, /) -> int: ...
    def add_rotary(self, frequencies: Sequence[float], /) -> int: ...
    def pack(
        self, matrix: int, first: int, up_half: bool, rows: NDArray[np.uint8], format: Format, /
    ) -> None: ...
    def embed(self, matrix: int, target: int, /) -> None: ...
    def norm(self, source: int, target: int, gain: Sequence[float], epsilon: float, /) -> None: ...
    def linear(
        self, source: int, target: int, matrix: int, bias: Sequence[float], epilogue: Epilogue, /
    ) -> None: ...
    def attention(
        self, source: int, target: int, layer: int, query_heads: int, scale: float, rotary: int, /
    ) -> None: ...
    def select(self, buffers: Sequence[int], /) -> None: ...
    def sample(self, source: int, matrix: int, /) -> None: ...
    @property
    def weight_bytes(self) -> int: ...

class Runner:
    def __init__(self, model: Model, pages: int, page_tokens: int, int8_cache: bool, /) -> None: ...
    def step(
        self, chunks: Sequence[Chunk], /
    ) -> list[tuple[int, float, list[tuple[int, float]]]]: ...
    def last_logits(self) -> bytes: ...
    def take_profile(self, enabled: bool, /) -> dict[str, float]: ...
