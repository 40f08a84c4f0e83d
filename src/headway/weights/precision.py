"""Chooses the format in which each matrix is held."""

from typing import Literal

from headway.models.ops import Matrix, Role
from headway.models.program import Program
from headway.models.stored import StoredTensor
from headway.weights.checkpoint import Tensors

Quantization = Literal["none", "int8", "int4"]
Precision = Literal["f32", "f16", "bf16", "int8", "int4", "stored"]
"""`stored` is for a quantised matrix: each of its tensors keeps the type that it has on disk."""

# Bits a weight, with its share of the scales.
BITS: dict[Precision, float] = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8.06, "int4": 4.25}
INT4_MEAN_BITS = 5.1
FLOAT_PRECISIONS: dict[str, Precision] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}

# These are tiny. A router's errors change which experts run, and a pooler's are not averaged out.
_NEVER_ROUNDED = (Role.ROUTER, Role.POSITIONS, Role.POOLER)


def float_precision(tensor: StoredTensor) -> Precision:
    """The narrowest that holds a floating-point tensor exactly."""
    return "f32" if tensor.transform else FLOAT_PRECISIONS[tensor.encoding.name]


def choose_precisions(
    program: Program, checkpoint: Tensors, quantization: Quantization
) -> dict[Matrix, Precision]:
    if quantization == "none":
        return {matrix: _stored_precision(matrix, checkpoint) for matrix in program.matrices}
    precisions: dict[Matrix, Precision] = dict.fromkeys(program.matrices, quantization)
    precisions |= {m: "f32" for m in precisions if m.role in _NEVER_ROUNDED}
    if quantization == "int4":
        spare = (INT4_MEAN_BITS - BITS["int4"]) * sum(matrix.size for matrix in precisions)
        for matrix in _most_sensitive(program):
            if (extra := (BITS["int8"] - BITS["int4"]) * matrix.size) <= spare:
                precisions[matrix] = "int8"
                spare -= extra
    return precisions


def _most_sensitive(program: Program) -> list[Matrix]:
    """In order of the accuracy that a byte buys, as measured on SmolLM2.

    The first down projections build the huge activations that attention sinks rely on, and the
    last MLPs write almost straight into the logits.
    """
    down, gate_up = (
        [matrix for matrix in program.matrices if matrix.role is role]
        for role in (Role.DOWN, Role.GATE_UP)
    )
    heads = [] if program.is_encoder else [program.head]
    ranked = [*heads, *down[:4], *down[-2:], *gate_up[-2:]]
    return list(dict.fromkeys(ranked))


def _stored_precision(matrix: Matrix, checkpoint: Tensors) -> Precision:
    tensors = [checkpoint.tensor(part) for part in matrix.parts]
    if not all(tensor.encoding.is_float for tensor in tensors):
        return "stored"
    precisions = set(map(float_precision, tensors))
    return precisions.pop() if len(precisions) == 1 else "f32"
