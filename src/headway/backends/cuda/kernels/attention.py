"""Causal attention over paged keys and values.

A program takes one KV head with all its query heads, for one task: a block of a sequence's
consecutive tokens, and a share of their context. The last of a block's programs merges the shares.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from headway.backends.cuda.kernels.common import (
    INTERPRETED,
    counters,
    dot,
    early_launch,
    floats,
    has_small_tiles,
    is_last_to_finish,
    multiprocessors,
    stages_that_fit,
    strides_of,
    wait_for_inputs,
)
from headway.backends.cuda.kernels.kv_store import LayerCache
from headway.models.state import KvState

TASK_FIELDS = tl.constexpr(6)
"""First row, tokens, first position, start of the page table, share, and number of shares."""

_PROMPT_QUERIES = 64
_PROGRAMS_PER_MULTIPROCESSOR = 3
_LEAST_SHARE, _MOST_SHARES = 128, 64
_LOG2_E = tl.constexpr(1.44269504)
# Finite, so that a query that sees nothing in a share gives no NaN.
_LOWEST = tl.constexpr(-1e30)


def prompt_block_tokens(state: KvState, query_heads: int) -> int:
    is_narrow = state.head_dim <= (128 if has_small_tiles() else 256)
    queries = _PROMPT_QUERIES if is_narrow else _PROMPT_QUERIES // 2
    return max(1, queries * state.heads // query_heads)


def widest_head() -> int:
    return 256 if has_small_tiles() else 1024


def extra_tasks(state: KvState) -> int:
    """The most that sharing out contexts adds to the number of blocks. It fills the device."""
    return max(1, _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors() // state.heads)


def share_out(blocks: NDArray[np.int32], state: KvState) -> NDArray[np.int32]:
    """Tasks of about equal length, from blocks that have a task's first four fields."""
    tokens, start = blocks[:, 1], blocks[:, 2]
    lengths = tokens + (np.minimum(start, state.window - 1) if state.window else start)
    longest = max(_LEAST_SHARE, -(-int(lengths.sum()) // extra_tasks(state)))
    shares = np.minimum(-(-lengths // longest), _MOST_SHARES)
    tasks = np.empty((shares.sum(), TASK_FIELDS.value), np.int32)
    tasks[:, :4] = blocks.repeat(shares, 0)
    tasks[:, 4] = np.arange(len(tasks)) - (shares.cumsum() - shares).repeat(shares)
    tasks[:, 5] = shares.repeat(shares)
    return tasks


@triton.jit
def _attend(
    queries: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    tasks: tl.tensor,
    tables: tl.tensor,
    cells: tl.tensor,
    arena: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    finished: tl.tensor,
    out: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    CELL: tl.constexpr,
    WINDOW: tl.constexpr,
    GATE_ROW: tl.constexpr,
    GATE_HEAD: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    task = tasks + number * TASK_FIELDS
    wait_for_inputs()
    first_row, tokens, start = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    table, share, shares = tables + tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    if tokens == 0:
        return

    query, column = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    token, head, real = query // GROUP, kv_head * GROUP + query % GROUP, query // GROUP < tokens
    row = (first_row + token).to(tl.int64)
    at = ((row * KV_HEADS * GROUP + head) * DIM)[:, None] + column
    inside = real[:, None] & (column < DIM)
    q = tl.load(queries + at, inside, other=0)

    oldest = tl.maximum(0, start - WINDOW + 1) if WINDOW else 0
    length = tl.cdiv(start + tokens - oldest, shares * KEYS) * KEYS
    first = oldest + share * length
    end = tl.minimum(first + length, start + tokens)

    top, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:
        top = tl.where(share == 0, tl.load(sinks + head) * _LOG2_E, top)
        total = tl.where(share == 0, 1.0, total)
    weighted = tl.zeros((QUERIES, PADDED), tl.float32)
    for base in range(first, end, KEYS):
        position = base + tl.arange(0, KEYS)
        is_held = position < end
        cell = tl.load(cells + tl.load(table + position // PAGE, is_held, other=0)).to(tl.int64)
        line = kv_head * PAGE + position % PAGE
        keys = arena + (cell * CELL + line * DIM)[:, None] + column
        held = is_held[:, None] & (column < DIM)
        k = tl.load(keys, held, other=0)
        v = tl.load(keys + KV_HEADS * PAGE * DIM, held, other=0)
        scores = dot(q, _widen(k, q.dtype).trans(), tl.zeros((QUERIES, KEYS), tl.float32))
        if scales is not None:
            key_scales = scales + cell * (CELL // 4) + line
            scores *= floats(key_scales, is_held)[None, :]
        age = (start + token)[:, None] - position[None, :]
        visible = (age >= 0) & is_held[None, :]
        if WINDOW:
            visible &= age < WINDOW
        scores = tl.where(visible, scores * (scale * _LOG2_E), float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * shrink + tl.sum(weights, 1)
        if scales is not None:
            weights *= floats(key_scales + KV_HEADS * PAGE, is_held)[None, :]
        weighted = dot(weights.to(q.dtype), _widen(v, q.dtype), weighted * shrink[:, None])

    total = tl.maximum(total, 1e-30)
    result = weighted / total[:, None]
    if shares > 1:
        block = (number - share) * KV_HEADS + kv_head
        mass = top + tl.log2(total)
        part = (block + share * KV_HEADS) * QUERIES + query
        tl.store(masses + part, mass, real)
        tl.store(partials + part[:, None] * PADDED + column, result, inside)
        if not is_last_to_finish(finished + block, shares):
            return
        result = _merge(partials, masses, block * QUERIES + query, real, shares, KV_HEADS, PADDED)
    if gates is not None:
        gate = gates + (row * GATE_ROW + head * GATE_HEAD)[:, None] + column
        result *= tl.sigmoid(floats(gate, inside))
    tl.store(out + at, result, inside)


@triton.jit
def _widen(stored: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        stored = stored.to(tl.float32)  # It cannot take bytes straight to bf16.
    return stored.to(FLOAT)


@triton.jit
def _merge(
    partials: tl.tensor,
    masses: tl.tensor,
    first_part: tl.tensor,
    real: tl.tensor,
    shares: tl.tensor,
    KV_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    QUERIES: tl.constexpr = real.shape[0]
    top, total = tl.full((QUERIES, 1), _LOWEST, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    merged, column = tl.zeros((QUERIES, PADDED), tl.float32), tl.arange(0, PADDED)[None, :]
    for share in tl.range(shares, loop_unroll_factor=4 if QUERIES * PADDED <= 4096 else 1):
        part = (first_part + share * KV_HEADS * QUERIES)[:, None]
        mass = tl.load(masses + part, real[:, None], other=0, cache_modifier=".cg")
        at = partials + part * PADDED + column
        partial = tl.load(at, real[:, None], other=0, cache_modifier=".cg")
        higher = tl.maximum(top, mass)
        weight, shrink = tl.exp2(mass - higher), tl.exp2(top - higher)
        top, total = higher, total * shrink + weight
        merged = merged * shrink + partial * weight
    return merged / total


def attend(
    queries: Tensor,
    tasks: Tensor,
    tables: Tensor,
    block_tokens: int,
    cache: LayerCache,
    *,
    scale: float,
    window: int,
    gates: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """A task with no tokens is padding."""
    rows, heads, dim = queries.shape
    _, _, kv_heads, page, _ = cache.arena.shape
    group, padded = heads // kv_heads, max(32, triton.next_power_of_2(dim))
    tile = max(16, triton.next_power_of_2(block_tokens * group))
    programs = len(tasks) * kv_heads
    partials = queries.new_empty(programs, tile, padded, dtype=torch.float32)
    out = queries.new_empty(rows, heads * dim)
    _attend[(programs,)](
        queries,
        gates,
        sinks,
        tasks,
        tables,
        cache.cells,
        cache.arena,
        cache.scales,
        partials,
        partials.new_empty(programs, tile),
        counters(out.device),
        out,
        float(scale),
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PAGE=page,
        CELL=cache.arena.stride(0),
        WINDOW=window,
        **strides_of("GATE", gates),
        QUERIES=tile,
        PADDED=padded,
        **_launch_shape(tile, padded),
        **early_launch(),
    )
    return out


def _launch_shape(queries: int, padded: int) -> dict[str, int]:
    """Wide heads take fewer keys at once, to fit in shared memory."""
    keys = max(16, min(64, (4096 if has_small_tiles() else 8192) // padded))
    warps = 8 if queries * padded > 8192 else 4
    stages = stages_that_fit(3, 4 * keys * padded, besides=2 * queries * (padded + keys))
    return {"KEYS": keys, "num_warps": warps, "num_stages": stages}
