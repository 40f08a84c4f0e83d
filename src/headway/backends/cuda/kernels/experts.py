"""Choosing each row's experts, grouping the rows by expert, and mixing the results.

No shape depends on the choices, so a graph can hold it all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.kernels.common import early_launch, floats, wait_for_inputs
from headway.backends.cuda.kernels.products import Routed, tile_for
from headway.models import ops

_TILE = tl.constexpr(512)
_LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def _route(
    scores: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    scale: float,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    is_real = expert < EXPERTS
    merits = tl.load(scores + row * EXPERTS + expert, is_real, other=_LOWEST).to(tl.float32)
    if SIGMOID:
        shares = tl.sigmoid(merits)
        merits = shares
    else:
        shares = tl.exp(merits - tl.max(merits))
        shares /= tl.sum(shares)
    if bias is not None:
        merits += floats(bias + expert, is_real)
    # A row that has overflowed must still choose experts that exist.
    merits = tl.where(is_real, tl.where(merits > -1e38, merits, -1e38), _LOWEST)
    rank = tl.full(expert.shape, CHOSEN, tl.int32)
    for place in tl.static_range(CHOSEN):
        is_best = expert == tl.min(tl.where(merits == tl.max(merits), expert, EXPERTS))
        rank, merits = tl.where(is_best, place, rank), tl.where(is_best, _LOWEST, merits)
    is_chosen = rank < CHOSEN
    if NORMALISE:
        shares /= tl.sum(tl.where(is_chosen, shares, 0))
    if expert_scales is not None:
        shares *= floats(expert_scales + expert, is_real)
    tl.store(choices + row * CHOSEN + rank, expert, is_chosen)
    tl.store(weights + row * CHOSEN + rank, shares * scale, is_chosen)


def route(
    op: ops.Route, scores: Tensor, bias: Tensor | None, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's choices, and their weights."""
    choices = scores.new_empty(len(scores), op.choices.width, dtype=torch.int32)
    weights = torch.empty_like(choices, dtype=torch.float32)
    _route[(len(scores),)](
        scores,
        bias,
        expert_scales,
        choices,
        weights,
        float(op.scale),
        EXPERTS=op.scores.width,
        CHOSEN=op.choices.width,
        SIGMOID=op.sigmoid,
        NORMALISE=op.normalise,
        num_warps=1,
        **early_launch(),
    )
    return choices, weights


@triton.jit(do_not_specialize=["room"])
def _group(
    choices: tl.tensor,
    real_rows: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    room: int,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program counts every expert's rows, and then lists those of its own."""
    wait_for_inputs()
    own, pairs = tl.program_id(0), tl.load(real_rows) * CHOSEN
    lane, expert = tl.arange(0, _TILE), tl.arange(0, EXPERTS)
    counts = tl.zeros((EXPERTS,), tl.int32)
    for base in range(0, pairs, _TILE):
        is_real = base + lane < pairs
        counts += tl.histogram(tl.load(choices + base + lane, is_real, other=0), EXPERTS, is_real)
    tiles = tl.cdiv(counts, ROWS)
    # Padding rows choose nothing, and most steps need fewer blocks than the most possible.
    for unused in range(tl.sum(tiles) + own, room, tl.num_programs(0)):
        tl.store(blocks + 3 * unused + tl.arange(0, 4), 0, tl.arange(0, 4) < 3)
    count = tl.sum(tl.where(expert == own, counts, 0))
    if count == 0:
        return
    first = tl.sum(tl.where(expert < own, counts, 0))
    block = blocks + 3 * tl.sum(tl.where(expert < own, tiles, 0))
    for start in range(first, first + count, ROWS):
        tl.store(block, own)
        tl.store(block + 1, start)
        tl.store(block + 2, tl.minimum(start + ROWS, first + count))
        block += 3
    for base in range(0, pairs, _TILE):
        is_own = tl.load(choices + base + lane, base + lane < pairs, other=-1) == own
        tl.store(order + first + tl.cumsum(is_own.to(tl.int32)) - 1, base + lane, is_own)
        first += tl.sum(is_own.to(tl.int32))


def group_by_expert(choices: Tensor, real_rows: Tensor, experts: int) -> Routed:
    """For a result with a row for each choice. Rows from `real_rows` on are left out."""
    pairs = choices.numel()
    tile = tile_for(pairs / experts)
    room = min(pairs, experts + (pairs - experts) // tile.rows) if pairs > experts else pairs
    order, blocks = choices.new_empty(pairs), choices.new_empty(room, 3)
    _group[(experts,)](
        choices,
        real_rows,
        order,
        blocks,
        room,
        CHOSEN=choices.shape[1],
        EXPERTS=max(32, triton.next_power_of_2(experts)),
        ROWS=tile.rows,
        **early_launch(),
    )
    return Routed(order, blocks, tile)


@triton.jit
def _mix(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    total = floats(out + row * WIDTH + column, (column < WIDTH) & ACCUMULATE)
    for choice in tl.static_range(CHOSEN):
        pair = row * CHOSEN + choice
        total += tl.load(weights + pair) * floats(results + pair * WIDTH + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def mix(results: Tensor, weights: Tensor, out: Tensor, accumulate: bool) -> None:
    rows, width = out.shape
    _mix[(rows, triton.cdiv(width, _TILE.value))](
        results,
        weights,
        out,
        CHOSEN=weights.shape[1],
        WIDTH=width,
        ACCUMULATE=accumulate,
        **early_launch(),
    )
