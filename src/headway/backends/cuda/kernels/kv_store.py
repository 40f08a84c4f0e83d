"""One pass over a step's heads: norm and rotary, with keys and values written to the cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.kernels.common import floats, tile_of
from headway.models import ops


class LayerCache(NamedTuple):
    """Where one layer keeps keys and values."""

    arena: Tensor
    """Cells × keys then values × heads × tokens × dimensions."""
    cells: Tensor
    """The cell of each page."""


@triton.jit(do_not_specialize=["rows"])
def _rotate_and_store(
    qkv: tl.tensor,
    gains: tl.tensor,
    turns: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    cells: tl.tensor,
    arena: tl.tensor,
    queries: tl.tensor,
    rows: int,
    epsilon: float,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    GATED: tl.constexpr,
    PAGE: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    heads: tl.constexpr = QUERY_HEADS + 2 * KV_HEADS
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)).to(tl.int64)[:, None]
    row, head, column = vector // heads, vector % heads, tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (column < DIM)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    turned = inside & (column < 2 * PAIRS) & ~is_value
    partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)

    source = qkv + (vector + GATED * (row * QUERY_HEADS + tl.minimum(head, QUERY_HEADS))) * DIM
    x, other = floats(source + column, inside), floats(source + partner, turned)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
        gain = gains + tl.where(is_query, 0, DIM)
        x = tl.where(is_value, x, x * scale * floats(gain + column, inside))
        other *= scale * floats(gain + partner, turned)
    turn = turns + row * 2 * PAIRS + column % PAIRS
    sine = floats(turn + PAIRS, turned)
    x = x * tl.load(turn, turned, other=1) + other * tl.where(column < PAIRS, -sine, sine)

    tl.store(queries + (row * QUERY_HEADS + head) * DIM + column, x, inside & is_query)
    cell = tl.load(cells + tl.load(pages + row, row < rows, other=0)).to(tl.int64)
    token = tl.load(positions + row, row < rows, other=0) % PAGE
    target = arena + ((cell * 2 * KV_HEADS + head - QUERY_HEADS) * PAGE + token) * DIM
    tl.store(target + column, x, inside & ~is_query)


def rotate_and_store(
    op: ops.Attention,
    qkv: Tensor,
    gains: Tensor | None,
    turns: Tensor,
    positions: Tensor,
    pages: Tensor,
    cache: LayerCache,
) -> Tensor:
    """Returns the queries. `turns` holds each row's cosines, then its sines."""
    _, _, kv_heads, page, dim = cache.arena.shape
    queries, (tile, padded) = qkv.new_empty(len(qkv), op.query_heads, dim), tile_of(dim)
    _rotate_and_store[(triton.cdiv(len(qkv) * (op.query_heads + 2 * kv_heads), tile),)](
        qkv,
        gains,
        turns,
        positions,
        pages,
        cache.cells,
        cache.arena,
        queries,
        len(qkv),
        op.epsilon,
        QUERY_HEADS=op.query_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=len(op.rotary.frequencies),
        GATED=int(op.gated),
        PAGE=page,
        VECTORS=tile,
        PADDED=padded,
    )
    return queries
