"""The form in which the device holds each tensor. `size` asks too, so this needs no torch."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from headway.models import ops
from headway.models.floats import FLOAT_BYTES
from headway.models.program import Program
from headway.models.stored import StoredTensor
from headway.weights.checkpoint import Checkpoint
from headway.weights.precision import FLOAT_PRECISIONS, Precision, Quantization, choose_precisions
from headway.weights.quantised.tensor import E2M1_LEVELS, GroupedTensor

BLOCK_INPUTS = 128
"""Rows of codes with fewer than 8 bits are padded to whole blocks."""
WHOLE_ROW = 2**30
TYPE_BITS = {name: 8 * size for name, size in FLOAT_BYTES.items()} | {"I8": 8, "U8": 8, "U4": 4}

Stack = tuple[ops.Matrix, ...]
"""One matrix, or one for each expert."""


class Format(NamedTuple):
    """weight = (level of its code - zero point) * scale * multiplier + offset * minimum.

    Types have safetensors' names, and are empty if the format has no such numbers.
    """

    bits: int
    span: int = WHOLE_ROW
    """The inputs that share a scale, an offset and a zero point. It is a power of two."""
    scale_type: str = "F16"
    group: int = WHOLE_ROW
    """Likewise for a multiplier and a minimum."""
    multiplier_type: str = ""
    levels: Literal["linear", "iq4", "e2m1"] = "linear"
    has_offsets: bool = False
    """Each scale has an offset of its own type, and each multiplier a minimum."""
    has_zero_points: bool = False

    def row_bytes(self, inputs: int) -> int:
        def in_words(run: int, type_name: str) -> int:
            return 4 * -(-TYPE_BITS.get(type_name, 0) * -(-inputs // run) // 32)

        size = (inputs if self.bits >= 8 else inputs + -inputs % BLOCK_INPUTS) * self.bits // 8
        scales = in_words(self.span, self.scale_type) + in_words(self.group, self.multiplier_type)
        zero_points = in_words(self.span, "U8") * self.has_zero_points
        return size + scales * (1 + self.has_offsets) + zero_points


class Held(NamedTuple):
    name: str
    format: Format
    input_order: bytes = b""
    """If the inputs were stored in another order, the input at each place, as 32-bit integers."""


FLOATS = Held("floats", Format(16, scale_type=""))
INT8 = Held("int8", Format(8, scale_type="F32"))
GGUF_FORMATS = {
    "Q4_0": Format(4, 32),
    "Q4_1": Format(4, 32, has_offsets=True),
    "Q5_0": Format(5, 32),
    "Q5_1": Format(5, 32, has_offsets=True),
    "Q8_0": Format(8, 32),
    "Q2_K": Format(2, 256, "F16", 16, "U4", has_offsets=True),
    "Q3_K": Format(3, 256, "F16", 16, "I8"),
    "Q4_K": Format(4, 256, "F16", 32, "I8", has_offsets=True),
    "Q5_K": Format(5, 256, "F16", 32, "I8", has_offsets=True),
    "Q6_K": Format(6, 256, "F16", 16, "I8"),
    "IQ4_NL": Format(4, 32, levels="iq4"),
    "IQ4_XS": Format(4, 256, "F16", 32, "I8", "iq4"),
    "MXFP4": Format(4, WHOLE_ROW, "", 32, "F8_E8M0", "e2m1"),
}


def stacks_of(op: ops.Op) -> list[Stack]:
    if isinstance(op, ops.Experts):
        return [op.gate_ups, op.downs]
    return [(matrix,) for matrix in op.find(ops.Matrix)]


class Formats:
    """For each stack of a program, how each of its matrices' parts is held."""

    def __init__(
        self, program: Program, checkpoint: Checkpoint, quantization: Quantization
    ) -> None:
        self._checkpoint = checkpoint
        self.rounded_again: Counter[str] = Counter()
        """How many weights of each quantised type do not keep their values."""
        precisions = choose_precisions(program, checkpoint, quantization)
        stacks = dict.fromkeys(stack for op in program.ops for stack in stacks_of(op))
        self.of = {stack: self._choose(stack, precisions) for stack in stacks}

    @property
    def weight_bytes(self) -> int:
        return sum(
            len(stack) * part.shape[0] * held.format.row_bytes(part.shape[1])
            for stack, each in self.of.items()
            for part, held in zip(stack[0].parts, each, strict=True)
        )

    def _choose(self, stack: Stack, precisions: Mapping[ops.Matrix, Precision]) -> list[Held]:
        chosen = []
        for parts in zip(*(matrix.parts for matrix in stack), strict=True):
            tensors = [self._checkpoint.tensor(part) for part in parts]
            each = {_held(t, precisions[m]) for t, m in zip(tensors, stack, strict=True)}
            # One kernel reads every expert, so they must agree.
            chosen.append(each.pop() if len(each) == 1 else INT8)
            for tensor in tensors if chosen[-1] is INT8 else ():
                if not tensor.encoding.is_float:
                    self.rounded_again[tensor.encoding.name] += prod(tensor.shape)
        return chosen


def _held(tensor: StoredTensor, precision: Precision) -> Held:
    if precision == "int8":
        return INT8
    if precision != "stored" or tensor.encoding.is_float:
        return FLOATS
    if tensor.transform is not None:
        return INT8
    return (_groups(tensor) if isinstance(tensor, GroupedTensor) else _gguf_blocks(tensor)) or INT8


def _gguf_blocks(tensor: StoredTensor) -> Held | None:
    name, order = tensor.encoding.name, tensor.stored_input_order()
    if name not in GGUF_FORMATS or order is None:
        return None
    return Held(name, GGUF_FORMATS[name], order.astype(np.int32).tobytes())


def _groups(tensor: GroupedTensor) -> Held | None:
    inputs, size, order = tensor.shape[1], tensor.group_shape[1], tensor.stored_input_order()
    span, scale_type = WHOLE_ROW if size >= inputs else size, tensor.scales.float_type
    if order is None or inputs % 8 or span < 16 or span.bit_count() > 1:
        return None
    if tensor.levels is E2M1_LEVELS:
        held = Format(4, WHOLE_ROW, "F32" if tensor.factor != 1 else "", span, scale_type, "e2m1")
    elif tensor.levels is None and scale_type in FLOAT_PRECISIONS:
        held = Format(tensor.codes.bits, span, scale_type, has_zero_points=bool(tensor.zero_points))
    else:
        return None
    return Held(tensor.encoding.name, held, order.astype(np.int32).tobytes())
