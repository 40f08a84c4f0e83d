"""Chooses the format in which each matrix is held."""

from typing import Any, Literal

import numpy as np

from headway.models.ops import Matrix, Role
from headway.models.program import Program
from headway.weights.checkpoint import Checkpoint

Quantization = Literal["none", "int8", "int4"]
Precision = Literal["f32", "f16", "bf16", "int8", "int4"]

_FLOATS: dict[str, Precision] = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def precision_of(dtype: np.dtype[Any]) -> Precision:
    return _FLOATS[dtype.name]


def choose_precisions(
    program: Program, checkpoint: Checkpoint, quantization: Quantization
) -> dict[Matrix, Precision]:
    if quantization == "none":
        return {matrix: _stored_precision(matrix, checkpoint) for matrix in program.matrices}
    return dict.fromkeys(program.matrices, quantization)


def _stored_precision(matrix: Matrix, checkpoint: Checkpoint) -> Precision:
    stored = {precision_of(checkpoint.dtype(part)) for part in matrix.parts}
    return stored.pop() if len(stored) == 1 else "f32"
