"""Copies a checkpoint's rows to the device as they are stored, and packs them there."""

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.backends.cuda.formats import FLOATS, INT8, Held
from headway.backends.cuda.gguf_blocks import Unpacked, unpack_gguf
from headway.backends.cuda.kernels.codes import Planes, pack_codes, pack_runs
from headway.models.stored import StoredTensor
from headway.weights.quantised.tensor import GroupedTensor

# Enough to make each of packing's many small launches worth its cost.
_BATCH_VALUES = 2**24
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

Placed = tuple[StoredTensor, NDArray[np.intp]]
"""Stored rows, and where each goes among the rows of all the matrices."""


class Packer:
    def __init__(self, held: Held, place: torch.device, dtype: torch.dtype) -> None:
        self._held, self._place, self._dtype = held, place, dtype

    def pack(
        self, tensors: Iterable[Placed], shape: tuple[int, int], on_packed: Callable[[int], None]
    ) -> Planes:
        """`shape` is the number of matrices, and the outputs of each."""
        planes: list[Tensor | None] = []
        for packed, targets, values in self._batches(tensors):
            planes = planes or [
                None if part is None else self._allocate(part, shape, by_output=index < 2)
                for index, part in enumerate(packed)
            ]
            for plane, part in zip(planes, packed, strict=True):
                if plane is not None and part is not None:
                    plane[targets // shape[1], targets % shape[1]] = part
            on_packed(values)
        return Planes._make(planes)

    @staticmethod
    def _allocate(part: Tensor, shape: tuple[int, int], by_output: bool) -> Tensor:
        """Outputs lie side by side in the small planes, so that a tile's are read at once."""
        matrices, outputs = shape
        if by_output:
            return part.new_empty(matrices, outputs, part.shape[1])
        return part.new_empty(matrices, part.shape[1], outputs).mT

    def _batches(self, tensors: Iterable[Placed]) -> Iterator[tuple[Planes, Tensor, int]]:
        fetched: list[list[Tensor]] = []
        places: list[NDArray[np.intp]] = []
        values = 0

        def pack_fetched() -> tuple[Planes, Tensor, int]:
            joined = [torch.cat(parts) for parts in zip(*fetched, strict=True)]
            return self._planes(tensor, joined), self._upload(np.concatenate(places)), values

        for tensor, targets in tensors:
            for rows in tensor.row_slices(_BATCH_VALUES):
                if values >= _BATCH_VALUES:
                    yield pack_fetched()
                    fetched, places, values = [], [], 0
                fetched.append(self._fetch(rows))
                places.append(targets[: rows.shape[0]])
                targets, values = targets[rows.shape[0] :], values + prod(rows.shape)
        yield pack_fetched()

    def _fetch(self, rows: StoredTensor) -> list[Tensor]:
        if self._held in (FLOATS, INT8):
            return [self._floats(rows)]
        if not isinstance(rows, GroupedTensor):
            return [self._upload(rows.row_blocks())]
        scales = np.ascontiguousarray(rows.row_scales()).view(np.uint8)
        factors = np.full((len(scales), 1), rows.factor, np.float32)
        zero_points = [self._upload(rows.zero_points(rows.rows))] if rows.zero_points else []
        return [self._codes(rows), self._upload(scales), self._upload(factors), *zero_points]

    def _floats(self, rows: StoredTensor) -> Tensor:
        if rows.encoding.is_float and rows.transform is None and rows.column_order is None:
            return self._upload(rows.row_blocks()).view(_FLOAT_TYPES[rows.encoding.name])
        return self._upload(rows.decode())

    def _codes(self, rows: GroupedTensor) -> Tensor:
        bits, (word_bytes, places) = rows.codes.bits, rows.codes.locate(rows.rows)
        words = word_bytes.view(np.int32)[..., 0]
        if rows.codes.row_places:
            word, shift = np.divmod(places * bits, 32)
            some = self._upload(words[word.min() : word.max() + 1])
            codes = some[self._upload(word - word.min())] >> self._upload(shift).int()[:, None]
        else:
            shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=self._place)
            codes = (self._upload(words[places])[:, :, None] >> shifts).flatten(1)
        codes = (codes[:, : rows.shape[1]] & (1 << bits) - 1).to(torch.uint8)
        order = np.frombuffer(self._held.input_order, np.int32)
        return codes[:, self._upload(order)] if len(order) else codes

    def _planes(self, tensor: StoredTensor, fetched: list[Tensor]) -> Planes:
        held = self._held
        if held == FLOATS:
            return Planes(fetched[0].to(self._dtype))
        if held == INT8:
            values = fetched[0].float()
            scales = values.abs().amax(1, keepdim=True).clamp(1e-30) / 127
            return Planes((values / scales).round().to(torch.int8), scales=pack_runs(scales))
        if not isinstance(tensor, GroupedTensor):
            unpacked = unpack_gguf(held.name, fetched[0], tensor.encoding.block_bytes)
        elif held.format.multiplier_type:
            codes, scales, factors = fetched
            unpacked = Unpacked(
                codes, factors if held.format.scale_type else None, multipliers=scales
            )
        else:
            zero_points = fetched[3] if held.format.has_zero_points else None
            unpacked = Unpacked(fetched[0], fetched[1], zero_points=zero_points)
        runs = (None if part is None else pack_runs(part) for part in unpacked[1:])
        return Planes(*pack_codes(unpacked.codes, held.format.bits), *runs)

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self._place)
