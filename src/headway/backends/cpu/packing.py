"""Lays out a program's matrices for the kernels, and fills them from a checkpoint."""

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from math import prod
from pathlib import Path

import numpy as np

from headway.backends.cpu import _native, host
from headway.backends.cpu.formats import Converted, MatrixFormat, stored_format
from headway.backends.fusion import GatedLinear, fuse
from headway.core import cancellation
from headway.models import ops
from headway.models.program import Program
from headway.models.stored import StoredTensor
from headway.weights.cache import Bytes, WeightCache
from headway.weights.checkpoint import Tensors
from headway.weights.precision import Precision, Quantization, choose_precisions

OnPacked = Callable[[int], None]
"""Is told the number of weights in each piece as it is done."""

# Rows that are not decoded take little memory, so more of them are packed at once.
_STORED_SLAB_VALUES = 2**23


@dataclass(frozen=True, eq=False)
class _Part:
    """Consecutive tensors of a matrix that have one format, and so are one native matrix."""

    index: int
    format: MatrixFormat
    tensors: list[StoredTensor]
    outputs: int


class Packing:
    """Making one reads no weights and takes no memory, so it also tells what a model will need."""

    def __init__(
        self,
        program: Program,
        checkpoint: Tensors,
        quantization: Quantization,
        instruction_set: str,
        threads: int | _native.ThreadPool = 1,
        beside: "Packing | None" = None,
    ) -> None:
        """`threads` may be other models' too. `beside` lends its own, and any matrices that it has
        from the same checkpoint.
        """
        self.program, self.checkpoint = fuse(program), checkpoint
        if beside:
            self.model: _native.Model = beside.model.beside()
        else:
            pool = host.places(threads) if isinstance(threads, int) else threads
            self.model = _native.Model(instruction_set, pool)
        self._instruction_set, self._weights = instruction_set, self.model.weights
        self._gated = _gated_matrices(self.program)
        precisions = choose_precisions(program, checkpoint, quantization)
        lent = beside._parts if beside and beside.checkpoint is checkpoint else {}
        self._parts: dict[ops.Matrix, list[_Part]] = {
            each: lent.get(each) or self._add(each, precisions[each])
            for each in self.program.matrices
        }
        self._all = [part for each in self._parts if each not in lent for part in self._parts[each]]

    @property
    def weight_bytes(self) -> int:
        return sum(self._weights.matrix_bytes(part.index) for part in self._all)

    @property
    def format_names(self) -> set[str]:
        return {part.format.name for part in self._all}

    def rounded_again(self) -> Counter[str]:
        """How many weights of each quantised type do not keep their values."""
        counts: Counter[str] = Counter()
        for part in self._all:
            for tensor in part.tensors:
                if part.format.rounds and not tensor.encoding.is_float:
                    counts[tensor.encoding.name] += prod(tensor.shape)
        return counts

    def touch_memory(self) -> None:
        """Takes from the system, without the GIL, the memory that `fill` is sure to need."""
        self._weights.touch([part.index for part in self._all if not part.format.rounds])

    def fill(
        self, on_packed: OnPacked = lambda weights: None, cache: WeightCache | None = None
    ) -> dict[ops.Matrix, int]:
        """Packs every matrix, and returns the index of each in the native model."""
        # Rounding is slow enough to be worth keeping. The rest is little more than a copy.
        rounded = [part for part in self._all if part.format.rounds]
        is_cached = bool(cache and rounded and self._map(rounded, cache, on_packed))
        for part in self._all:
            if not (is_cached and part.format.rounds):
                self._pack(part, on_packed)
        return {matrix: self._index_of(matrix) for matrix in self._parts}

    def _add(self, matrix: ops.Matrix, precision: Precision) -> list[_Part]:
        def format_of(tensor: StoredTensor) -> MatrixFormat:
            return stored_format(tensor) if precision == "stored" else Converted(precision)

        tensors = map(self.checkpoint.tensor, matrix.parts)
        runs = [(held, list(run)) for held, run in groupby(tensors, format_of)]
        gated = matrix in self._gated and len(runs) == 1
        parts = []
        for held, run in runs:
            rows = sum(tensor.shape[0] for tensor in run)
            outputs = rows // 2 if gated else rows
            index = held.add(self._weights, outputs, matrix.inputs, gated)
            parts.append(_Part(index, held, run, outputs))
        return parts

    def _index_of(self, matrix: ops.Matrix) -> int:
        indices = [part.index for part in self._parts[matrix]]
        if len(indices) == 1:
            return indices[0]
        return self._weights.stack(indices, matrix in self._gated)

    def _pack(self, part: _Part, on_packed: OnPacked) -> None:
        slab_values = None if part.format.rounds else _STORED_SLAB_VALUES
        row = 0
        for tensor in part.tensors:
            halves = [tensor]
            if row < part.outputs < row + tensor.shape[0]:  # It holds both the gate and the up.
                halves = tensor.split(part.outputs - row, row + tensor.shape[0] - part.outputs)
            for half in halves:
                for rows in half.row_slices(slab_values):
                    up_half, first = divmod(row, part.outputs)
                    part.format.pack(self._weights, part.index, first, bool(up_half), rows)
                    row += rows.shape[0]
                    on_packed(prod(rows.shape))
                    cancellation.checkpoint()

    def _map(self, parts: list[_Part], cache: WeightCache, on_packed: OnPacked) -> bool:
        """Returns whether the parts now lie in the cache."""
        sizes = [self._weights.matrix_bytes(part.index) for part in parts]

        def make(number: int) -> Bytes:
            memory = np.zeros(sizes[number], np.uint8)
            self._weights.pack_into(parts[number].index, memory)
            try:
                self._pack(parts[number], on_packed)
            finally:
                self._weights.detach(parts[number].index)
            return memory

        pieces = cache.get(self._cache_key(parts), sizes, make)
        if pieces is None:
            return False
        for part, piece in zip(parts, pieces, strict=True):
            self._weights.read_from(part.index, piece)
        return True

    def _cache_key(self, parts: list[_Part]) -> str:
        """Changes with the checkpoint, and with anything that decides the packed bytes."""
        kernels = version("headway"), zlib.crc32(Path(_native.__file__).read_bytes())
        layout = [
            (part.format, part.outputs, [(tensor.name, tensor.shape) for tensor in part.tensors])
            for part in parts
        ]
        return repr((self.checkpoint.identity(), kernels, self._instruction_set, layout))


def _gated_matrices(program: Program) -> set[ops.Matrix]:
    """These are packed with each gate beside its up, so that one tile applies the activation."""
    gated = {op.matrix for op in program.ops if isinstance(op, GatedLinear)}
    mixtures = (op for op in program.ops if isinstance(op, ops.Experts))
    return gated.union(*(op.gate_ups for op in mixtures if op.is_gated))
