"""A weight that is stored as several tensors: its codes, their scales, and perhaps zero points."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headway.core.errors import ModelError
from headway.models.floats import Floats, widen
from headway.models.stored import Axis, StoredTensor

Bytes = NDArray[np.uint8]
Indices = NDArray[np.intp]
ZeroPoints = Callable[[Indices], Bytes]
"""Gives one for each group of the given rows."""

E2M1_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1_LEVELS = np.concatenate([E2M1_LEVELS, -E2M1_LEVELS])


class Scales(NamedTuple):
    """A matrix of floats, each held as an unsigned integer of its size."""

    bits: NDArray[np.unsignedinteger]
    float_type: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape


@dataclass(frozen=True, eq=False)
class PackedCodes:
    """A matrix of 4- or 8-bit numbers, packed into little-endian words."""

    words: Bytes
    """A view of the file, whose last axis is a word's bytes."""
    bits: int
    row_places: tuple[int, ...] | None = None
    """If a word holds consecutive rows rather than columns, the place of each row within it."""
    signed: bool = False
    """The bytes are in two's complement, so 128 is added to make them codes."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns, word_bytes = self.words.shape
        per_word = 8 * word_bytes // self.bits
        return (rows * per_word, columns) if self.row_places else (rows, columns * per_word)

    def locate(self, rows: Indices) -> tuple[Bytes, Indices]:
        """Words that hold these rows, and each row's place, counted in codes down a column."""
        if self.signed:
            return self.words[rows] ^ np.uint8(0x80), np.arange(len(rows))
        if not self.row_places:
            return self.words, rows
        within = rows % len(self.row_places)
        return self.words, rows - within + np.array(self.row_places)[within]

    def unpack(self, rows: Indices) -> Bytes:
        words, places = self.locate(rows)
        if self.row_places:
            word, bit = np.divmod(places * self.bits, 32)
            shifts = (bit % 8).astype(np.uint8)[:, None]
            return words[word, :, bit // 8] >> shifts & np.uint8(2**self.bits - 1)
        packed = words[places].reshape(len(rows), -1)
        if self.bits == 8:
            return packed
        return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(rows), -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedTensor(StoredTensor):
    """weight = (level of its code - zero point) * (its group's scale * factor)."""

    codes: PackedCodes
    stored_shape: tuple[int, int]
    scales: Scales
    """One for each group of `group_shape` rows and columns."""
    group_shape: tuple[int, int]
    levels: Floats | None = None
    """What each code stands for, if not itself."""
    zero_points: ZeroPoints | None = None
    """Without these or levels, zero is the middle code."""
    column_groups: NDArray[Any] | None = None
    """Each column's group, if they were quantised in another order."""
    factor: float = 1.0

    @property
    def is_readable(self) -> bool:
        return True

    def select(self, index: int) -> Self:
        raise ModelError(f"{self.name} has shape {self.shape}, and so is not a stack")

    def slice(self, start: int, stop: int, axis: Axis = 0) -> Self:
        self._check_part(start, stop, axis)
        return self.permute(np.arange(start, stop), axis)

    @property
    def rows(self) -> Indices:
        """The stored rows that this view takes."""
        return np.arange(self.stored_shape[0]) if self.row_order is None else self.row_order

    def row_scales(self) -> NDArray[np.unsignedinteger]:
        return self.scales.bits[self.rows // self.group_shape[0]]

    def stored_input_order(self) -> Indices | None:
        """Sorting the columns by group makes each group's inputs consecutive."""
        if self.column_order is not None:
            return None
        if self.column_groups is None:
            return np.zeros(0, np.intp)
        columns = np.argsort(self.column_groups, kind="stable")
        in_turn = np.arange(len(columns)) // self.group_shape[1]
        return columns if np.array_equal(self.column_groups[columns], in_turn) else None

    def _whole_shape(self) -> tuple[int, ...]:
        return self.stored_shape

    def _decode_rows(self) -> Floats:
        columns = self.stored_shape[1]
        groups = self.column_groups
        if groups is None:
            groups = np.arange(columns) // self.group_shape[1]
        codes = self.codes.unpack(self.rows)[:, :columns]
        if self.levels is not None:
            values = self.levels[codes]
        elif self.zero_points:
            values = codes.astype(np.float32) - self.zero_points(self.rows)[:, groups]
        else:
            values = codes.astype(np.float32) - 2 ** (self.codes.bits - 1)
        scales = widen(self.row_scales(), self.scales.float_type) * np.float32(self.factor)
        values *= scales[:, groups]
        return values
