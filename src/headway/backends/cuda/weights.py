"""A model's weights on the device. Matrices are in 16 bits, or int8 with a scale an output."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.backends.cuda.device import Device
from headway.backends.cuda.kernels.attention import prompt_block_tokens
from headway.backends.cuda.kernels.products import multiply
from headway.models import ops
from headway.models.program import Program
from headway.weights.checkpoint import Checkpoint
from headway.weights.precision import Precision


class Matrices(NamedTuple):
    """One matrix, or one for each expert."""

    weights: Tensor
    """Matrices × outputs × inputs."""
    scales: Tensor | None
    bias: Tensor | None

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    def times(self, rows: Tensor, starts: Tensor | None = None) -> Tensor:
        """Matrix i multiplies the rows from starts[i] to the next."""
        if self.scales is None and starts is None:
            return torch.nn.functional.linear(rows, self.weights[0], self.bias)
        product = multiply(rows, self.weights, self.scales, starts)
        return product if self.bias is None else product.add_(self.bias)

    def look_up(self, tokens: Tensor) -> Tensor:
        rows = self.weights[0].index_select(0, tokens).float()
        return rows if self.scales is None else rows * self.scales[0].index_select(0, tokens)


def _upload_matrices(
    matrices: tuple[ops.Matrix, ...],
    checkpoint: Checkpoint,
    device: Device,
    dtype: torch.dtype,
    quantise: bool,
    on_loaded: Callable[[int], None],
) -> Matrices:
    """A slab at a time, so that neither side needs room for the whole in a wider type."""
    first, place = matrices[0], device.place
    shape = len(matrices), first.outputs, first.inputs
    weights = torch.empty(shape, dtype=torch.int8 if quantise else dtype, device=place)
    scales = torch.empty(*shape[:2], 1, device=place) if quantise else None
    for index, matrix in enumerate(matrices):
        end = 0
        for slab in (slab for part in matrix.parts for slab in checkpoint.slabs(part)):
            values = torch.from_numpy(slab.astype(np.float32)).to(place)
            start, end = end, end + len(slab)
            if scales is not None:
                scales[index, start:end] = values.abs().amax(1, keepdim=True).clamp(1e-30) / 127
                values = (values / scales[index, start:end]).round()
            weights[index, start:end] = values
            on_loaded(slab.size)
    bias = device.upload(checkpoint.floats(*first.biases), dtype) if first.biases else None
    return Matrices(weights, scales, bias)


class Weights:
    """All that a program's ops need, on the device."""

    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        precisions: Mapping[ops.Matrix, Precision],
        device: Device,
        dtype: torch.dtype,
        on_loaded: Callable[[int], None],
    ) -> None:
        self.program, self.device, self.dtype = program, device, dtype
        self.size, self.block_tokens = 0, 1
        self.frequencies: dict[int, Tensor] = {}
        """By the id of their Rotary, which is slow to hash."""
        self.of: list[list[Matrices]] = []
        self.vectors: list[Tensor | None] = []
        """These two have an entry for each op."""

        @cache
        def upload(*matrices: ops.Matrix) -> Matrices:
            int8 = all(precisions[matrix] == "int8" for matrix in matrices)
            made = _upload_matrices(matrices, checkpoint, device, dtype, int8, on_loaded)
            self.size += made.size
            return made

        @cache
        def frequencies(rotary: ops.Rotary) -> Tensor:
            return device.upload(rotary.frequencies, torch.float32)

        for op in program.ops:
            matrices, tensors = _weights_of(op)
            self.of.append([upload(*each) for each in matrices])
            floats = checkpoint.floats(*tensors) if tensors else None
            self.vectors.append(None if floats is None else device.upload(floats, torch.float32))
            if isinstance(op, ops.Attention):
                self.frequencies[id(op.rotary)] = frequencies(op.rotary)
                group = op.query_heads // program.kv_heads
                self.block_tokens = prompt_block_tokens(group, program.head_dim)
        self.head = upload(program.head)


def _weights_of(op: ops.Op) -> tuple[list[tuple[ops.Matrix, ...]], tuple[ops.Tensor, ...]]:
    """Stacks of matrices, and small tensors to be joined end to end."""
    match op:
        case ops.Embed(table=matrix) | ops.Linear(matrix=matrix) | ops.GatedLinear(matrix=matrix):
            return [(matrix,)], ()
        case ops.Experts():
            return list(zip(*op.experts, strict=True)), ()
        case ops.RmsNorm(gain=tensor) | ops.Convolution(weights=tensor):
            return [], (tensor,)
        case ops.Attention():
            return [], op.gains
        case ops.DeltaRule():
            return [], (op.gain, op.log_decay, op.step_bias)
    return [], ()
