"""The forms in which the kernels hold a matrix, and how a stored tensor's rows reach each."""

from dataclasses import dataclass, field

import numpy as np

from headway.backends.cpu import _native
from headway.models.stored import StoredTensor
from headway.weights.precision import FLOAT_PRECISIONS, Precision, float_precision
from headway.weights.quantised.tensor import E2M1_LEVELS, GroupedTensor, Indices

_GGUF_TYPES = frozenset(_native.gguf_types())
_CHUNK = 32


@dataclass(frozen=True)
class Converted:
    """Rows are decoded to floats, and then kept or rounded."""

    name: Precision

    @property
    def rounds(self) -> bool:
        return self.name in ("int8", "int4")

    def add(self, weights: _native.Weights, outputs: int, inputs: int, gated: bool) -> int:
        return weights.add_matrix(outputs, inputs, _native.Format[self.name], gated)

    def pack(
        self, weights: _native.Weights, matrix: int, first: int, up_half: bool, rows: StoredTensor
    ) -> None:
        if rows.encoding.is_float and rows.transform is None and rows.column_order is None:
            values, stored = rows.row_blocks(), FLOAT_PRECISIONS[rows.encoding.name]
        else:
            values, stored = rows.decode().view(np.uint8), "f32"
        weights.pack(matrix, first, up_half, values, _native.Format[stored])


@dataclass(frozen=True)
class GgufBlocks:
    name: str
    input_order: bytes
    rounds = False

    def add(self, weights: _native.Weights, outputs: int, inputs: int, gated: bool) -> int:
        return weights.add_gguf_matrix(outputs, inputs, gated, _list(self.input_order), self.name)

    def pack(
        self, weights: _native.Weights, matrix: int, first: int, up_half: bool, rows: StoredTensor
    ) -> None:
        weights.pack_gguf(matrix, first, up_half, rows.row_blocks(), self.name)


@dataclass(frozen=True)
class Groups:
    name: str = field(compare=False)
    input_order: bytes
    bits: int
    group_size: int
    scaling: _native.Scaling
    scale_type: _native.Format
    factor: float
    rounds = False

    def add(self, weights: _native.Weights, outputs: int, inputs: int, gated: bool) -> int:
        shape = outputs, inputs, gated, _list(self.input_order)
        return weights.add_grouped_matrix(
            *shape, self.bits, self.group_size, self.scaling, self.scale_type, self.factor
        )

    def pack(
        self, weights: _native.Weights, matrix: int, first: int, up_half: bool, rows: StoredTensor
    ) -> None:
        assert isinstance(rows, GroupedTensor)
        words, places = rows.codes.locate(rows.rows)
        scales = rows.row_scales().astype(np.uint32)
        zero_points = rows.zero_points(rows.rows) if rows.zero_points else np.zeros(0, np.uint8)
        weights.pack_grouped(
            matrix,
            first,
            up_half,
            words,
            rows.codes.row_places is not None,
            places.tolist(),
            self.group_size,
            scales.ravel(),
            zero_points.ravel(),
        )


MatrixFormat = Converted | GgufBlocks | Groups


def stored_format(tensor: StoredTensor) -> MatrixFormat:
    """The format that keeps the tensor's values exactly, or else int8."""
    if tensor.encoding.is_float:
        return Converted(float_precision(tensor))
    exact: MatrixFormat | None = None
    if tensor.transform is None:
        exact = _groups(tensor) if isinstance(tensor, GroupedTensor) else _gguf_blocks(tensor)
    return exact or Converted("int8")


def _gguf_blocks(tensor: StoredTensor) -> GgufBlocks | None:
    order = tensor.stored_input_order()
    if tensor.encoding.name not in _GGUF_TYPES or order is None:
        return None
    return GgufBlocks(tensor.encoding.name, _bytes(order))


def _groups(tensor: GroupedTensor) -> Groups | None:
    size, order = tensor.group_shape[1], tensor.stored_input_order()
    if order is None or tensor.shape[1] % _CHUNK:
        return None
    if tensor.levels is E2M1_LEVELS and size in (16, 32):
        is_e8m0 = tensor.scales.float_type == "F8_E8M0"
        scaling = _native.Scaling.e8m0 if is_e8m0 else _native.Scaling.e4m3
        scale_type = _native.Format.f16
    elif (
        tensor.levels is None
        and size % _CHUNK == 0
        and tensor.scales.float_type in FLOAT_PRECISIONS
    ):
        scaling = _native.Scaling.zero_point if tensor.zero_points else _native.Scaling.scale
        scale_type = _native.Format[FLOAT_PRECISIONS[tensor.scales.float_type]]
    else:
        return None
    name, bits = tensor.encoding.name, tensor.codes.bits
    return Groups(name, _bytes(order), bits, size, scaling, scale_type, tensor.factor)


def _bytes(order: Indices) -> bytes:
    """An order is kept as bytes, so that formats can be compared."""
    return order.astype(np.int32).tobytes()


def _list(order: bytes) -> list[int]:
    return memoryview(order).cast("i").tolist()
