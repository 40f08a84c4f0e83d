"""A matrix on the device, or one for each expert, and what can be done with it."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.backends.cuda.device import Device
from headway.backends.cuda.formats import FLOATS, Format, Held, Stack
from headway.backends.cuda.kernels.codes import Planes
from headway.backends.cuda.kernels.products import Routed, look_up, multiply
from headway.backends.cuda.kernels.rowwise import gate
from headway.backends.cuda.packing import Packer, Placed
from headway.models.ops import Activation
from headway.weights.checkpoint import Checkpoint


class _Part(NamedTuple):
    """Consecutive outputs that have one format."""

    columns: slice
    planes: Planes
    format: Format
    input_order: Tensor | None
    bias: Tensor | None

    def multiply(
        self, rows: Tensor, out: Tensor, routed: Routed | None, activation: str | None = None
    ) -> None:
        ordered = rows if self.input_order is None else rows.index_select(1, self.input_order)
        multiply(ordered, self.planes, self.format, self.bias, out, routed, activation)


class Matrices:
    def __init__(
        self,
        stack: Stack,
        formats: list[Held],
        is_gated: bool,
        checkpoint: Checkpoint,
        device: Device,
        dtype: torch.dtype,
        on_loaded: Callable[[int], None],
    ) -> None:
        """If it is gated, the first half of the outputs are the gates of the second."""
        self._outputs, self._inputs = stack[0].outputs, stack[0].inputs
        self._is_plain = len(stack) == 1 and set(formats) == {FLOATS}
        # With each gate beside its up, one tile can apply the activation.
        self._is_paired = is_gated and len(set(formats)) == 1 and not self._is_plain
        places = np.arange(self._outputs)
        if self._is_paired:
            places = places.reshape(-1, 2).T.ravel()
        starts = np.cumsum([0, *(part.shape[0] for part in stack[0].parts)]).tolist()

        def placed(parts: list[int], first: int, outputs: int) -> Iterator[Placed]:
            for number, matrix in enumerate(stack):
                for part in parts:
                    targets = places[starts[part] : starts[part + 1]] - first + number * outputs
                    yield checkpoint.tensor(matrix.parts[part]), targets

        biases = None
        if stack[0].biases:
            biases = np.stack([checkpoint.floats(*matrix.biases) for matrix in stack])
            biases = biases[:, places.argsort()]
        self._parts = []
        for held, run in groupby(range(len(formats)), formats.__getitem__):
            parts = list(run)
            first, end = starts[parts[0]], starts[parts[-1] + 1]
            planes = Packer(held, device.place, dtype).pack(
                placed(parts, first, end - first), (len(stack), end - first), on_loaded
            )
            order = np.frombuffer(held.input_order, np.int32).copy()
            bias = None if biases is None else np.ascontiguousarray(biases[:, first:end])
            part = _Part(
                slice(first, end),
                planes,
                held.format,
                device.upload(order, torch.int32) if len(order) else None,
                None if bias is None else device.upload(bias, dtype),
            )
            self._parts.append(part)

    @property
    def size(self) -> int:
        return sum(
            plane.nbytes for part in self._parts for plane in part.planes if plane is not None
        )

    def times(
        self, rows: Tensor, dtype: torch.dtype | None = None, routed: Routed | None = None
    ) -> Tensor:
        if self._is_plain and not routed:
            (part,) = self._parts
            bias = None if part.bias is None else part.bias[0]
            return torch.nn.functional.linear(rows, part.planes.codes[0], bias).to(dtype)
        out = rows.new_empty(len(routed.order if routed else rows), self._outputs, dtype=dtype)
        for part in self._parts:
            part.multiply(rows, out[:, part.columns], routed)
        return out

    def gated(self, rows: Tensor, activation: Activation, routed: Routed | None = None) -> Tensor:
        out = rows.new_empty(len(routed.order if routed else rows), self._outputs // 2)
        if self._is_paired:
            self._parts[0].multiply(rows, out, routed, activation)
        else:
            gates, values = self.times(rows, routed=routed)[:, None].chunk(2, 2)
            gate(gates, values, activation, out[:, None])
        return out

    def look_up(self, tokens: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
        (part,) = self._parts
        rows = look_up(tokens, part.planes, part.format, self._inputs, dtype, scale)
        if part.input_order is None:
            return rows
        return torch.empty_like(rows).index_copy_(1, part.input_order.long(), rows)
