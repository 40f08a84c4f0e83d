import enum
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

TILE_TOKENS: int
LOGIT_ROWS: int

def instruction_sets() -> list[str]: ...
def gguf_types() -> list[str]: ...
def measure_hardware(instruction_set: str, threads: int | Sequence[Place], /) -> list[float]: ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4

class Scaling(enum.Enum):
    scale = 0
    zero_point = 2
    e8m0 = 5
    e4m3 = 6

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
        random_key: int,
        prompt_length: int,
        min_tokens: int,
        stop_ids: Sequence[int],
        /,
    ) -> None: ...

class StepInput:
    def __init__(
        self,
        table_changes: Sequence[Sequence[int]],
        slots: Sequence[int],
        starts: Sequence[int],
        ends: Sequence[int],
        tokens: Sequence[int],
        snapshots: Sequence[Sequence[int]],
        output_rows: Sequence[int],
        targets: Sequence[int],
        top_logprobs: Sequence[int],
        masks: Sequence[tuple[int, bytes]],
        guesses: Sequence[int],
        /,
    ) -> None: ...
    def add_images(
        self,
        rows: Sequence[int],
        values: NDArray[np.float32],
        coordinates: Sequence[int],
        ends: Sequence[int],
        two_way_groups: Sequence[int],
        /,
    ) -> None: ...

class Weights:
    def add_matrix(self, outputs: int, inputs: int, format: Format, gated: bool, /) -> int: ...
    def add_gguf_matrix(
        self, outputs: int, inputs: int, gated: bool, input_order: Sequence[int], type: str, /
    ) -> int: ...
    def add_grouped_matrix(
        self,
        outputs: int,
        inputs: int,
        gated: bool,
        input_order: Sequence[int],
        bits: int,
        group_size: int,
        scaling: Scaling,
        scale_type: Format,
        factor: float,
        /,
    ) -> int: ...
    def stack(self, parts: Sequence[int], gated: bool, /) -> int: ...
    def matrix_bytes(self, matrix: int, /) -> int: ...
    def bytes(self) -> int: ...
    def pack_into(self, matrix: int, memory: NDArray[np.uint8], /) -> None: ...
    def read_from(self, matrix: int, memory: NDArray[np.uint8], /) -> None: ...
    def touch(self, matrices: Sequence[int], /) -> None: ...
    def detach(self, matrix: int, /) -> None: ...
    def pack(
        self, matrix: int, first: int, up_half: bool, rows: NDArray[np.uint8], format: Format, /
    ) -> None: ...
    def pack_gguf(
        self, matrix: int, first: int, up_half: bool, rows: NDArray[np.uint8], type: str, /
    ) -> None: ...
    def pack_grouped(
        self,
        matrix: int,
        first: int,
        up_half: bool,
        words: NDArray[np.uint8],
        along_outputs: bool,
        places: Sequence[int],
        group_size: int,
        scales: NDArray[np.uint32],
        zero_points: NDArray[np.uint8],
        /,
    ) -> None: ...
    def unpack(self, matrix: int, output: int, up_half: bool, /) -> list[float]: ...

class Place:
    def __init__(self, cpus: Sequence[int], node: int, speed: float, pinned: bool, /) -> None: ...

class ThreadPool:
    def __init__(self, places: Sequence[Place], /) -> None: ...

class Model:
    def __init__(
        self, instruction_set: str, threads: int | Sequence[Place] | ThreadPool, /
    ) -> None: ...
    def beside(self) -> Model: ...
    @property
    def weights(self) -> Weights: ...
    def add_kv_group(self, heads: int, head_dim: int, vectors: int, window: int, /) -> None: ...
    def add_op(self, name: str, fields: Mapping[str, str | Sequence[float]], /) -> None: ...

class Encoder:
    def __init__(self, model: Model, /) -> None: ...
    def start(
        self,
        tokens: Sequence[int],
        segments: Sequence[int],
        lengths: Sequence[int],
        unpooled: Sequence[int],
        /,
    ) -> None: ...
    def start_image(self, pixels: NDArray[np.uint8], height: int, width: int, /) -> None: ...
    def advance_stages(self, end: int, /) -> None: ...
    def advance(self, tokens: int, /) -> None: ...
    def result(self) -> bytes: ...
    def take_profile(self, enabled: bool, /) -> dict[str, float]: ...

class Runner:
    def __init__(
        self,
        model: Model,
        pages: Sequence[int],
        page_tokens: int,
        int8_cache: bool,
        shared_pool: bool,
        /,
    ) -> None: ...
    def copy_page(self, group: int, source: int, target: int, /) -> None: ...
    def release_page(self, group: int, page: int, /) -> None: ...
    def assign(self, slot: int, sampling: Sampling, history: Sequence[int], /) -> None: ...
    def step(self, step: StepInput, /) -> list[tuple[int, float, list[tuple[int, float]]]]: ...
    def keep_every_row(self, keep: bool, /) -> None: ...
    def last_hidden(self) -> bytes: ...
    def give_hidden(self, rows: NDArray[np.float32], /) -> None: ...
    def last_logits(self) -> bytes: ...
    def take_profile(self, enabled: bool, /) -> dict[str, float]: ...
    def take_trace(self, threads: int, /) -> list[tuple[str, float, list[list[float]]]]: ...
