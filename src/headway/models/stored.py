"""Tensors as their files hold them, and views of them that copy no weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from headway.core.errors import ModelError
from headway.models.floats import FLOAT_BYTES, Floats, widen

Axis = Literal[0, -1]

_SLAB_VALUES = 2**22


@dataclass(frozen=True)
class Encoding:
    """A tensor's last axis is a whole number of blocks. A float is a block of one value."""

    name: str
    block_values: int
    block_bytes: int
    decode: Callable[[NDArray[np.uint8]], Floats] | None = None
    """From rows of blocks to rows of floats. A type that Headway cannot read has none."""

    @property
    def is_float(self) -> bool:
        return self.name in FLOAT_ENCODINGS

    def values_in(self, row_bytes: int) -> int:
        return row_bytes // self.block_bytes * self.block_values


def _float_encoding(name: str) -> Encoding:
    size = FLOAT_BYTES[name]
    return Encoding(name, 1, size, lambda rows: widen(rows.view(f"<u{size}"), name))


FLOAT_ENCODINGS = {name: _float_encoding(name) for name in ("BF16", "F16", "F32")}


@dataclass(frozen=True, eq=False)
class StoredTensor:
    name: str
    """As the file spells it."""
    encoding: Encoding
    blocks: NDArray[np.uint8]
    """A view of the mapped file, whose last axis is a row's bytes."""
    row_order: NDArray[np.intp] | None = None
    """Which entries of the first axis are taken, if not all in order."""
    column_order: NDArray[np.intp] | None = None
    """Which of a row's values are taken, if not all in order. A vector is one row."""
    transform: Callable[[Floats], Floats] | None = None
    """Applied to each value once it is decoded."""
    release: Callable[[NDArray[np.uint8]], None] = lambda blocks: None
    """Lets the pages of some of the blocks, once read, leave this process's memory."""

    @classmethod
    def zeros(cls, name: str, shape: tuple[int, ...]) -> Self:
        return cls(name, FLOAT_ENCODINGS["F32"], np.zeros(shape, np.float32).view(np.uint8))

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = list(self._whole_shape())
        if self.row_order is not None:
            sizes[0] = len(self.row_order)
        if self.column_order is not None:
            sizes[-1] = len(self.column_order)
        return tuple(sizes)

    @property
    def is_readable(self) -> bool:
        return self.encoding.decode is not None

    def select(self, index: int) -> Self:
        """One entry of the first axis, such as one expert of a stack."""
        if self.blocks.ndim < 2 or not 0 <= index < self.shape[0]:
            raise ModelError(f"{self.name} has shape {self.shape}, and so no entry {index}")
        place = index if self.row_order is None else self.row_order[index]
        return replace(self, blocks=self.blocks[place], row_order=None)

    def slice(self, start: int, stop: int, axis: Axis = 0) -> Self:
        self._check_part(start, stop, axis)
        values, size = self.encoding.block_values, self.encoding.block_bytes
        if not self._is_last(axis):
            if self.row_order is None:
                return replace(self, blocks=self.blocks[start:stop])
        elif self.column_order is None and start % values == stop % values == 0:
            whole_blocks = self.blocks[..., start // values * size : stop // values * size]
            return replace(self, blocks=whole_blocks)
        return self.permute(np.arange(start, stop), axis)

    def split(self, *sizes: int, axis: Axis = 0) -> list[Self]:
        if sum(sizes) != self.shape[axis]:
            raise ModelError(f"{self.name} has shape {self.shape}, not parts of sizes {sizes}")
        bounds = pairwise(accumulate(sizes, initial=0))
        return [self.slice(start, stop, axis) for start, stop in bounds]

    def permute(self, order: NDArray[np.intp], axis: Axis = 0) -> Self:
        """Entry i of the result is entry order[i] of this tensor."""
        if self._is_last(axis):
            columns = order if self.column_order is None else self.column_order[order]
            return replace(self, column_order=columns)
        return replace(self, row_order=order if self.row_order is None else self.row_order[order])

    def gate_or_up(self, part: str) -> Self:
        """The "gate" or the "up" half of a tensor that holds both."""
        gate, up = self.split(self.shape[0] // 2, self.shape[0] // 2)
        return gate if part == "gate" else up

    def with_unit_axes(self, shape: tuple[int, ...]) -> Self:
        """A whole tensor in this shape, if its file only differs in axes of length one."""
        if self.shape == shape or _squeezed(self.shape) != _squeezed(shape):
            return self
        return self.reshape(*shape)

    def reshape(self, *shape: int) -> Self:
        """Of a whole tensor. Rows of quantised blocks keep their length."""
        fits = self.encoding.block_values == 1 or shape[-1] == self.shape[-1]
        if not fits or prod(shape) != prod(self.shape):
            raise ModelError(f"{self.name} has shape {self.shape}, which cannot be read as {shape}")
        return replace(self, blocks=self.blocks.reshape(*shape[:-1], -1))

    def transpose(self) -> "StoredTensor":
        """Of a matrix. Quantised blocks cannot be turned, so they are only decoded."""
        if len(self.shape) != 2:
            raise ModelError(f"{self.name} has shape {self.shape}, and so is not a matrix")
        is_plain = self.encoding.is_float and self.column_order is None and self.transform is None
        encoding = self.encoding if is_plain else Encoding(f"transposed {self.encoding.name}", 1, 1)
        return _Transposed(self.name, encoding, self.blocks, release=self.release, source=self)

    def map(self, function: Callable[[Floats], Floats]) -> Self:
        if (first := self.transform) is None:
            return replace(self, transform=function)
        return replace(self, transform=lambda values: function(first(values)))

    def decode(self) -> Floats:
        values = self._decode_rows()
        if self.column_order is not None:
            values = values[..., self.column_order]
        if self.transform is not None:
            values = self.transform(values)
        return np.ascontiguousarray(values)

    def row_blocks(self) -> NDArray[np.uint8]:
        """The stored bytes of the rows that are taken, end to end."""
        blocks = self.blocks if self.row_order is None else self.blocks[self.row_order]
        return np.ascontiguousarray(blocks)

    def stored_input_order(self) -> NDArray[np.intp] | None:
        """Blocks cannot be taken apart, so a kernel puts its inputs in this order instead.

        It is empty if they are in order already, and None if no order will do.
        """
        if self.column_order is None:
            return np.zeros(0, np.intp)
        is_whole = np.array_equal(np.sort(self.column_order), np.arange(self._whole_shape()[-1]))
        return np.argsort(self.column_order) if is_whole else None

    def row_slices(self, values: int | None = None) -> Iterator[Self]:
        """The rows, about `values` values at a time, so that the file never stays resident."""
        length = self.shape[0]
        rows = max(64, (values or _SLAB_VALUES) // max(1, prod(self.shape[1:])) // 64 * 64)
        for start in range(0, length, rows):
            part = self if rows >= length else self.slice(start, min(start + rows, length))
            yield part
            self.release(part.blocks)

    def slabs(self) -> Iterator[Floats]:
        """The decoded rows, a few megabytes at a time."""
        return (rows.decode() for rows in self.row_slices())

    def _whole_shape(self) -> tuple[int, ...]:
        *sizes, row_bytes = self.blocks.shape
        return (*sizes, self.encoding.values_in(row_bytes))

    def _decode_rows(self) -> Floats:
        if self.encoding.decode is None:
            raise ModelError(f"{self.name} is {self.encoding.name}, which Headway cannot read")
        return self.encoding.decode(self.row_blocks())

    def _check_part(self, start: int, stop: int, axis: Axis) -> None:
        if not 0 <= start <= stop <= self.shape[axis]:
            raise ModelError(f"{self.name} has shape {self.shape}, and so no part {start}:{stop}")

    def _is_last(self, axis: Axis) -> bool:
        return axis == -1 or self.blocks.ndim == 1


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Transposed(StoredTensor):
    source: StoredTensor

    @property
    def is_readable(self) -> bool:
        return self.source.is_readable

    def slice(self, start: int, stop: int, axis: Axis = 0) -> Self:
        self._check_part(start, stop, axis)
        return self.permute(np.arange(start, stop), axis)

    def row_blocks(self) -> NDArray[np.uint8]:
        values = self.source.row_blocks().view(f"u{self.encoding.block_bytes}")
        return self._turned(values).view(np.uint8)

    def _whole_shape(self) -> tuple[int, ...]:
        return self.source.shape[::-1]

    def _decode_rows(self) -> Floats:
        if self.encoding.is_float:
            return super()._decode_rows()
        return self._turned(self.source.decode())

    def _turned(self, values: NDArray[Any]) -> NDArray[Any]:
        columns = values if self.row_order is None else values.take(self.row_order, axis=1)
        return np.ascontiguousarray(columns.T)


class StoredTensors:
    """A checkpoint's tensors by name. It remembers which ones were asked for."""

    def __init__(self, tensors: Mapping[str, StoredTensor], origin: str) -> None:
        self._tensors = tensors
        self._origin = origin
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise ModelError(f"the weights in {self._origin} lack the tensor {name}")
        self._used.add(name)
        return self._tensors[name]

    def first(self, *names: str) -> StoredTensor:
        """Whichever of a tensor's names it is stored under."""
        return self[next((name for name in names if name in self), names[0])]

    def unused(self) -> dict[str, StoredTensor]:
        return {name: tensor for name, tensor in self._tensors.items() if name not in self._used}
