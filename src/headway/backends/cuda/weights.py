"""All that a program's ops need, on the device."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from headway.backends.cuda.device import Device
from headway.backends.cuda.formats import Formats, Stack, stacks_of
from headway.backends.cuda.matrices import Matrices
from headway.backends.cuda.support import require_supported
from headway.backends.fusion import GatedLinear, fuse
from headway.models import ops
from headway.models.program import Program
from headway.weights.checkpoint import Checkpoint


class Weights:
    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        formats: Formats,
        device: Device,
        dtype: torch.dtype,
        on_loaded: Callable[[int], None] = lambda weights: None,
        beside: "Weights | None" = None,
    ) -> None:
        """`beside` lends any matrices that it has from the same checkpoint."""
        require_supported(program)
        self.program, self.device, self.dtype = fuse(program), device, dtype
        self.size, self._checkpoint = 0, checkpoint
        self.frequencies: dict[int, Tensor] = {}
        """By the id of their Rotary, which is slow to hash."""
        self.matrices: list[list[Matrices]] = []
        self.tensors: list[dict[str, Tensor]] = []
        """These two have an entry for each op of the fused program. Tensors go by field name."""
        is_lent = beside and beside._checkpoint is checkpoint
        self._held: dict[Stack, Matrices] = dict(beside._held) if beside and is_lent else {}

        def upload(stack: Stack, is_gated: bool = False) -> Matrices:
            if stack not in self._held:
                where = checkpoint, device, dtype, on_loaded
                self._held[stack] = Matrices(stack, formats.of[stack], is_gated, *where)
                self.size += self._held[stack].size
            return self._held[stack]

        @cache
        def frequencies(rotary: ops.Rotary) -> Tensor:
            return device.upload(rotary.frequencies, torch.float32)

        self.given_width = 0
        """Of the hidden states that each step is given, if it is a prediction head."""
        for op in self.program.ops:
            gates = [isinstance(op, GatedLinear | ops.Experts), False]
            self.matrices.append(list(map(upload, stacks_of(op), gates)))
            self.tensors.append(_upload_tensors(op, checkpoint, device))
            for rotary in op.find(ops.Rotary):
                self.frequencies[id(rotary)] = frequencies(rotary)
            if isinstance(op, ops.AppendHidden):
                self.given_width = op.target.width - op.source.width
        self.head = upload((program.head,))


def _upload_tensors(op: ops.Op, checkpoint: Checkpoint, device: Device) -> dict[str, Tensor]:
    return {
        name: device.upload(checkpoint.floats(value), torch.float32)
        for name, value in vars(op).items()
        if isinstance(value, ops.Tensor)
    }
