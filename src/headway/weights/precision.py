"""Chooses the format in which each matrix is held."""

from typing import Any, Literal

import numpy as np

from headway.models.ops import Matrix
from headway.models.program import Program
from headway.weights.checkpoint import Checkpoint

Quantization = Literal["none", "int8", "int4"]
Precision = Literal["f32", "f16", "bf16", "int8", "int4"]

# Bits a weight, with its share of the scales.
_BITS: dict[Precision, float] = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8.06, "int4": 4.25}
_FLOATS: dict[str, Precision] = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def precision_of(dtype: np.dtype[Any]) -> Precision:
    return _FLOATS[dtype.name]


def choose_precisions(
    program: Program, checkpoint: Checkpoint, quantization: Quantization
) -> dict[Matrix, Precision]:
    if quantization == "none":
        return {matrix: _stored_precision(matrix, checkpoint) for matrix in program.matrices}
    return dict.fromkeys(program.matrices, quantization)


def estimate_bytes(precisions: dict[Matrix, Precision]) -> int:
    return int(sum(matrix.size * _BITS[held] for matrix, held in precisions.items()) / 8)


def _stored_precision(matrix: Matrix, checkpoint: Checkpoint) -> Precision:
    stored = {precision_of(checkpoint.dtype(part)) for part in matrix.parts}
    return stored.pop() if len(stored) == 1 else "f32"
