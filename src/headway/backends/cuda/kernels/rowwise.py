"""Norms, gates and the like, which take each row by itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.kernels.common import (
    early_launch,
    floats,
    gated,
    silu,
    strides_of,
    tile_of,
    wait_for_inputs,
)

_TILE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["vectors"])
def _norm(
    source: tl.tensor,
    addend: tl.tensor,
    gates: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    vectors: int,
    epsilon: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GAINS: tl.constexpr,
    SOURCE_ROW: tl.constexpr,
    SOURCE_HEAD: tl.constexpr,
    GATE_ROW: tl.constexpr,
    GATE_HEAD: tl.constexpr,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)).to(tl.int64)[:, None]
    row, head, column = vector // HEADS, vector % HEADS, tl.arange(0, PADDED)[None, :]
    inside = (vector < vectors) & (column < DIM)
    gains = 1.0
    if gain is not None:
        gains = floats(gain + head % GAINS * DIM + column, inside)
    wait_for_inputs()
    at = source + row * SOURCE_ROW + head * SOURCE_HEAD + column
    x = floats(at, inside)
    if addend is not None:
        x += floats(addend + vector * DIM + column, inside)
        tl.store(at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None] * gains
    if gates is not None:
        x *= silu(floats(gates + row * GATE_ROW + head * GATE_HEAD + column, inside))
    tl.store(out + row * OUT_ROW + head * OUT_HEAD + column, x, inside)


def rms_norm(
    source: Tensor,
    gain: Tensor | None,
    epsilon: float,
    out: Tensor,
    *,
    addend: Tensor | None = None,
    gates: Tensor | None = None,
) -> None:
    """Over rows × heads × dimensions. `addend` is first added to the source, in place."""
    rows, heads, dim = source.shape
    tile, padded = tile_of(dim)
    _norm[(triton.cdiv(rows * heads, tile),)](
        source,
        addend,
        gates,
        gain,
        out,
        rows * heads,
        epsilon,
        HEADS=heads,
        DIM=dim,
        GAINS=1 if gain is None else len(gain) // dim,
        **strides_of("SOURCE", source),
        **strides_of("GATE", gates),
        **strides_of("OUT", out),
        VECTORS=tile,
        PADDED=padded,
        num_warps=8,
        **early_launch(),
    )


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gates: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    rows: int,
    ACTIVATION: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATE_ROW: tl.constexpr,
    GATE_HEAD: tl.constexpr,
    GATE_COLUMN: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    VALUE_HEAD: tl.constexpr,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
) -> None:
    wait_for_inputs()
    at = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    row, head, column = at // (HEADS * DIM), at // DIM % HEADS, at % DIM
    gate = floats(gates + row * GATE_ROW + head * GATE_HEAD + column * GATE_COLUMN, row < rows)
    value = 1.0
    if values is not None:
        value = floats(values + row * VALUE_ROW + head * VALUE_HEAD + column, row < rows)
    target = out + row * OUT_ROW + head * OUT_HEAD + column
    tl.store(target, gated(gate, value, ACTIVATION), row < rows)


def gate(gates: Tensor, values: Tensor | None, activation: str, out: Tensor) -> None:
    """Over rows × heads × dimensions. Without values, it only applies the activation."""
    rows, heads, dim = out.shape
    _gate[(triton.cdiv(out.numel(), _TILE.value),)](
        gates,
        values,
        out,
        rows,
        ACTIVATION=activation,
        HEADS=heads,
        DIM=dim,
        **strides_of("GATE", gates),
        GATE_COLUMN=gates.stride(2),
        **strides_of("VALUE", values),
        **strides_of("OUT", out),
        **early_launch(),
    )


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens"])
def _fill_in(tokens: tl.tensor, drawn: tl.tensor, count: int) -> None:
    at = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    token = tl.load(tokens + at, at < count, other=0)
    tl.store(tokens + at, tl.maximum(tl.load(drawn - 1 - token, token < 0, other=0), 0), token < 0)


def fill_in(tokens: Tensor, drawn: Tensor) -> None:
    """Replaces each negative token t with drawn[-1 - t]."""
    assert tokens.dtype == drawn.dtype == torch.int32
    _fill_in[(triton.cdiv(len(tokens), _TILE.value),)](
        tokens,
        drawn,
        len(tokens),
    )
