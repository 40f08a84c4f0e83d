"""Draws a token from each row of scores, without sorting them.

The largest score in each lane of a tile gives a floor that few tokens pass. Those few are gathered
in their order, and the exact thresholds of top-k and top-p are then found among them by bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.core.step import NO_TOKEN

_INFINITY = tl.constexpr(float("inf"))
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_LARGEST_TILE = 8192


@triton.jit
def _draw(
    scores: tl.tensor,
    settings: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0), tl.arange(0, TILE)
    scores, ids = scores + row.to(tl.int64) * VOCABULARY, ids + row.to(tl.int64) * VOCABULARY
    peaks, places = tl.full((TILE,), -_INFINITY, tl.float32), lane
    for first in tl.range(0, VOCABULARY, TILE, loop_unroll_factor=2):
        x = tl.load(scores + first + lane, first + lane < VOCABULARY, other=-_INFINITY)
        x = tl.where(x == x, x, _INFINITY)
        peaks, places = tl.maximum(peaks, x), tl.where(x > peaks, first + lane, places)
    best = tl.max(peaks)
    token = tl.min(tl.where(peaks == best, places, VOCABULARY))
    temperature = tl.load(settings + 5 * row)
    if tl.abs(best) == _INFINITY:
        token = _NO_TOKEN
    elif temperature > 0:
        token = _draw_at_random(scores, settings + 5 * row, ids, peaks, best, VOCABULARY)
    tl.store(tokens + row, token)


@triton.jit
def _draw_at_random(
    scores: tl.tensor,
    settings: tl.tensor,
    ids: tl.tensor,
    peaks: tl.tensor,
    best: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    TILE: tl.constexpr = peaks.shape[0]
    temperature, min_p, top_k = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    top_p, uniform, lane = tl.load(settings + 3), tl.load(settings + 4), tl.arange(0, TILE)
    peaks = tl.exp((peaks - best) / temperature)
    floor, total = min_p, 0.0
    if top_k > 0:
        floor = tl.maximum(floor, _rough_floor(peaks, 1.0, top_k))
    elif top_p < 1:
        sums = tl.zeros((TILE,), tl.float32)
        for first in range(0, VOCABULARY, TILE):
            weights = _weights(scores, first + lane, best, temperature, VOCABULARY)
            sums += tl.where(weights >= min_p, weights, 0)
        total = tl.sum(sums)
        floor = tl.maximum(floor, _rough_floor(peaks, peaks, top_p * total))

    # The weights that pass overwrite scores that have been read.
    count = 0
    for first in range(0, VOCABULARY, TILE):
        weights = _weights(scores, first + lane, best, temperature, VOCABULARY)
        passes = (weights >= floor) & (weights > 0)
        at = count + tl.cumsum(passes.to(tl.int32)) - 1
        count += tl.sum(passes.to(tl.int32))
        tl.store(scores + at, weights, passes)
        tl.store(ids + at, first + lane, passes)
    tl.debug_barrier()

    if top_k > 0:
        floor = _exact_floor(scores, count, top_k, False, TILE)
        total = _sum_from(scores, count, floor, True, TILE)
    if top_p < 1:
        floor = tl.maximum(floor, _exact_floor(scores, count, top_p * total, True, TILE))
    left, chosen = uniform * _sum_from(scores, count, floor, True, TILE), 0
    for first in range(0, count, TILE):
        weights = tl.load(scores + first + lane, first + lane < count, other=0)
        weights = tl.where(weights >= floor, weights, 0)
        is_reached = (weights > 0) & (tl.cumsum(weights) - weights <= left)
        chosen = tl.maximum(chosen, tl.max(tl.where(is_reached, first + lane, -1)))
        left -= tl.sum(weights)
    return tl.load(ids + chosen)


@triton.jit
def _weights(
    scores: tl.tensor,
    at: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    return tl.exp((tl.load(scores + at, at < VOCABULARY, other=-_INFINITY) - best) / temperature)


@triton.jit
def _rough_floor(weights: tl.tensor, amounts: tl.tensor, needed: tl.tensor) -> tl.tensor:
    """A weight from which the amounts add up to what is needed, or 0. It is near the highest."""
    bits = 0
    for bit in range(29, 19, -1):  # Positive floats are in the order of their bits.
        trial = bits | 1 << bit
        is_enough = tl.sum(tl.where(weights >= _as_float(trial), amounts, 0.0)) >= needed
        bits = tl.where(is_enough, trial, bits)
    return _as_float(bits)


@triton.jit
def _exact_floor(
    weights: tl.tensor,
    count: tl.tensor,
    needed: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    bits = 0
    for bit in range(29, -1, -1):
        trial = bits | 1 << bit
        is_enough = _sum_from(weights, count, _as_float(trial), BY_WEIGHT, TILE) >= needed
        bits = tl.where(is_enough, trial, bits)
    return _as_float(bits)


@triton.jit
def _sum_from(
    weights: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Of the weights that are at least the floor, or else their number."""
    sums, lane = tl.zeros((TILE,), tl.float32), tl.arange(0, TILE)
    for first in range(0, count, TILE):
        some = tl.load(weights + first + lane, first + lane < count, other=-1)
        sums += tl.where(some >= floor, some if BY_WEIGHT else 1.0, 0)
    return tl.sum(sums)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.float32, bitcast=True)


def draw(scores: Tensor, settings: Tensor) -> Tensor:
    """`scores` are overwritten. A row's settings are its temperature, which is 0 for the best
    token; min-p; top-k, which is 0 for all; top-p; and a uniform number."""
    rows, vocabulary = scores.shape
    tokens = scores.new_empty(rows, dtype=torch.int32)
    tile = min(_LARGEST_TILE, triton.next_power_of_2(vocabulary) // 2)
    _draw[(rows,)](
        scores,
        settings,
        torch.empty_like(scores, dtype=torch.int32),
        tokens,
        VOCABULARY=vocabulary,
        TILE=tile,
        num_warps=max(1, tile // 512),
    )
    return tokens
