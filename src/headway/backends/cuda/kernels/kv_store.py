"""One pass over a step's heads: norm and rotary, with keys and values written to the cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.kernels.common import (
    dot,
    early_launch,
    floats,
    strides_of,
    tile_of,
    wait_for_inputs,
)


class LayerCache(NamedTuple):
    """Where one layer keeps keys and values."""

    arena: Tensor
    """Cells × keys then values × heads × tokens × dimensions. A cell may hold other layers too."""
    cells: Tensor
    """The cell of each page."""
    scales: Tensor | None
    """If the arena is int8: cells × keys then values × heads × tokens."""


@triton.jit(do_not_specialize=["rows"])
def _rotate_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    cells: tl.tensor,
    arena: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: int,
    epsilon: float,
    QUERY_ROW: tl.constexpr,
    QUERY_HEAD: tl.constexpr,
    KEY_ROW: tl.constexpr,
    KEY_HEAD: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    VALUE_HEAD: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    CELL: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    wait_for_inputs()
    # A row's heads are numbered through queries, keys and values.
    heads: tl.constexpr = QUERY_HEADS + 2 * KV_HEADS
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)).to(tl.int64)[:, None]
    row, head, column = vector // heads, vector % heads, tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (column < DIM)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    rotated = inside & (column < 2 * PAIRS) & ~is_value
    partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)

    query = queries + row * QUERY_ROW + head * QUERY_HEAD
    key = keys + row * KEY_ROW + (head - QUERY_HEADS) * KEY_HEAD
    value = values + row * VALUE_ROW + (head - QUERY_HEADS - KV_HEADS) * VALUE_HEAD
    x = _either(query + column, key + column, is_query, inside & ~is_value)
    x = tl.where(is_value, floats(value + column, inside & is_value), x)
    other = _either(query + partner, key + partner, is_query, rotated)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
        at = tl.broadcast_to(column, (VECTORS, PADDED))
        gain = _either(query_gain + at, key_gain + at, is_query, inside)
        x = tl.where(is_value, x, x * scale * gain)
        at = tl.broadcast_to(partner, (VECTORS, PADDED))
        other *= scale * _either(query_gain + at, key_gain + at, is_query, rotated)
    if cos_sin is not None:
        cosine = cos_sin + row * 2 * PAIRS + column % PAIRS
        sine = floats(cosine + PAIRS, rotated)
        x = x * tl.load(cosine, rotated, other=1) + other * tl.where(column < PAIRS, -sine, sine)

    if scales is not None:
        x = tl.where(is_value, x, _spread_outliers(x, DIM, out.dtype.element_ty))
    tl.store(out + (row * QUERY_HEADS + head) * DIM + column, x, inside & is_query)

    page = tl.load(pages + row, row < rows, other=-1)
    is_stored = (page >= 0) & ~is_query
    cell = tl.load(cells + page, is_stored, other=0).to(tl.int64)
    line = (head - QUERY_HEADS) * PAGE + tl.load(positions + row, is_stored, other=0) % PAGE
    if scales is not None:
        step = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None] / 127
        tl.store(scales + cell * (CELL // 4) + line, step, is_stored)
        x = tl.floor(x / step + 0.5)
    tl.store(arena + cell * CELL + line * DIM + column, x, inside & is_stored)


@triton.jit
def _spread_outliers(x: tl.tensor, DIM: tl.constexpr, FLOAT: tl.constexpr) -> tl.tensor:
    """Keys have outlier channels. A Hadamard transform of keys and queries changes no score."""
    if DIM >= 64:
        at = tl.arange(0, 64)
        shared = at[:, None] & at[None, :]
        for shift in tl.static_range(3):
            shared ^= shared >> (4 >> shift)
        hadamard = tl.where(shared % 2 == 0, 0.125, -0.125).to(FLOAT)
        runs = x.reshape(x.numel // 64, 64)
        turned = dot(runs.to(FLOAT), hadamard, tl.zeros_like(runs)).reshape(x.shape)
        x = tl.where(tl.arange(0, x.shape[1])[None, :] < DIM // 64 * 64, turned, x)
    return x


@triton.jit
def _either(first: tl.tensor, second: tl.tensor, is_first: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_first, floats(first, mask & is_first), floats(second, mask & ~is_first))


def rotate_and_store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    pages: Tensor,
    cache: LayerCache,
    *,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    epsilon: float = 0.0,
    cos_sin: Tensor | None = None,
) -> Tensor:
    """Returns the queries, as they must be to meet the stored keys.

    `cos_sin` has each row's cosines, then its sines. A row whose page is -1 stores nothing, and
    the keys and values may have no heads.
    """
    rows, query_heads, dim = queries.shape
    kv_heads, page = keys.shape[1], cache.arena.shape[3]
    pairs = 0 if cos_sin is None else cos_sin.shape[1] // 2
    out = queries.new_empty(queries.shape)
    tile, padded = tile_of(dim)
    _rotate_and_store[(triton.cdiv(rows * (query_heads + 2 * kv_heads), tile),)](
        queries,
        keys,
        values,
        query_gain,
        key_gain,
        cos_sin if pairs else None,
        positions,
        pages,
        cache.cells,
        cache.arena,
        cache.scales,
        out,
        rows,
        epsilon,
        **strides_of("QUERY", queries),
        **strides_of("KEY", keys),
        **strides_of("VALUE", values),
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=pairs,
        PAGE=page,
        CELL=cache.arena.stride(0),
        VECTORS=tile,
        PADDED=padded,
        **early_launch(),
    )
    return out
