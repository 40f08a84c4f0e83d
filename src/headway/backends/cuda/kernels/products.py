"""Products with quantised weights or with a matrix for each expert, and rows of a table."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.formats import BLOCK_INPUTS, Format
from headway.backends.cuda.kernels.codes import BLOCK, Planes, decode, pairs_in_turn
from headway.backends.cuda.kernels.common import (
    counters,
    dot,
    early_launch,
    floats,
    gated,
    is_last_to_finish,
    multiprocessors,
    stages_that_fit,
    wait_for_inputs,
)


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    programs: int
    """How many keep a multiprocessor busy. With fewer, each sum is split among several."""


# With few rows the time goes on reading weights, and narrow tiles give every multiprocessor some.
TILES = [
    Tile(16, 64, 4, 4, 4),
    Tile(32, 64, 4, 4, 3),
    Tile(64, 64, 4, 3, 2),
    Tile(128, 128, 8, 3, 1),
]
_LEAST_SPLIT = 256


class Routed(NamedTuple):
    """Which expert multiplies which rows of a result. Row i has the source row i // `fanout`."""

    order: Tensor
    """The result's rows, sorted by expert."""
    blocks: Tensor
    """An expert, and a start and an end in `order` that are at most a tile's rows apart."""
    tile: Tile
    fanout: int = 1


def tile_for(rows: float) -> Tile:
    return next((tile for tile in TILES if rows <= tile.rows), TILES[-1])


@triton.jit(do_not_specialize=["rows", "fanout"])
def _multiply(
    source: tl.tensor,
    planes: Planes,
    bias: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    finished: tl.tensor,
    out: tl.tensor,
    rows: int,
    fanout: int,
    outputs: int,
    inputs: int,
    out_stride: int,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WARPS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    wait_for_inputs()
    block, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    if blocks is None:
        matrix, row = tl.zeros((), tl.int32), block * ROWS + tl.arange(0, ROWS)
        is_row, source_row = row < rows, row
    else:
        matrix = tl.load(blocks + 3 * block)
        first, end = tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
        if first >= end:
            return
        is_row = first + tl.arange(0, ROWS) < end
        row = tl.load(order + first + tl.arange(0, ROWS), is_row, other=0)
        source_row = row // fanout

    # The weights are the left operand, which is the one that tensor cores take from registers.
    top = tl.program_id(1) * OUTPUTS
    output, total = top + tl.arange(0, OUTPUTS)[:, None], tl.zeros((OUTPUTS, ROWS), tl.float32)
    lines, steps = source + source_row.to(tl.int64)[None, :] * inputs, tl.cdiv(inputs, BLOCK)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        at = step * BLOCK + tl.arange(0, BLOCK)[:, None]
        x = tl.load(lines + at, is_row[None, :] & (at < inputs), other=0)
        left = step * BLOCK
        weights = decode(
            planes, (matrix, output, left, outputs, inputs), FORMAT, x.dtype, WARPS, PAIRS
        )
        total = dot(weights, x, total)

    if splits > 1:
        tile = block * tl.num_programs(1) + tl.program_id(1)
        within = tl.arange(0, OUTPUTS)[:, None] + OUTPUTS * tl.arange(0, ROWS)[None, :]
        parts = partials + tile * splits * OUTPUTS * ROWS + within
        tl.store(parts + split * OUTPUTS * ROWS, total, is_row[None, :])
        if not is_last_to_finish(finished + tile, splits):
            return
        # In a fixed order, so that the sum does not depend on which program came last.
        total = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for each in tl.range(splits, loop_unroll_factor=4):
            part = parts + each * OUTPUTS * ROWS
            total += tl.load(part, is_row[None, :], other=0, cache_modifier=".cg")

    if bias is not None:
        total += floats(bias + matrix * outputs + output, output < outputs)
    targets = out + row.to(tl.int64)[:, None] * out_stride
    if ACTIVATION is None:
        column = top + tl.arange(0, OUTPUTS)[None, :]
        tl.store(targets + column, total.trans(), is_row[:, None] & (column < outputs))
    else:
        gates, values = total.trans().reshape(ROWS, OUTPUTS // 2, 2).split()
        column = top // 2 + tl.arange(0, OUTPUTS // 2)[None, :]
        inside = is_row[:, None] & (column < outputs // 2)
        tl.store(targets + column, gated(gates, values, ACTIVATION), inside)


def multiply(
    source: Tensor,
    planes: Planes,
    held: Format,
    bias: Tensor | None,
    out: Tensor,
    routed: Routed | None = None,
    activation: str | None = None,
) -> None:
    """With an activation, the outputs are a gate and its up in turn, and each pair gives one."""
    outputs, inputs = planes.codes.shape[1], source.shape[1]
    tile = routed.tile if routed else tile_for(len(source))
    blocks = len(routed.blocks) if routed else triton.cdiv(len(source), tile.rows)
    columns = triton.cdiv(outputs, tile.outputs)
    wanted = tile.programs * multiprocessors() // (blocks * columns)
    splits = max(1, min(wanted, inputs // _LEAST_SPLIT))
    room = blocks * columns * splits * tile.outputs * tile.rows if splits > 1 else 4
    stage_bytes = 2 * tile.rows * BLOCK_INPUTS + tile.outputs * (held.row_bytes(BLOCK_INPUTS) + 8)
    _multiply[(blocks, columns, splits)](
        source,
        planes,
        bias,
        routed and routed.order,
        routed and routed.blocks,
        source.new_empty(room, dtype=torch.float32),
        counters(source.device),
        out,
        len(source),
        routed.fanout if routed else 1,
        outputs,
        inputs,
        out.stride(0),
        FORMAT=held,
        ACTIVATION=activation,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        WARPS=tile.warps,
        PAIRS=pairs_in_turn(),
        num_warps=tile.warps,
        num_stages=stages_that_fit(tile.stages, stage_bytes),
        **early_launch(),
    )


@triton.jit(do_not_specialize=["rows"])
def _look_up(
    tokens: tl.tensor,
    planes: Planes,
    out: tl.tensor,
    scale: float,
    rows: int,
    outputs: int,
    inputs: int,
    FORMAT: tl.constexpr,
    FLOAT: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row, left = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1) * BLOCK
    token = tl.load(tokens + row, row < rows, other=0)
    weights = decode(
        planes, (tl.zeros((), tl.int32), token, left, outputs, inputs), FORMAT, FLOAT, 1, PAIRS
    )
    at = left + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (at < inputs)
    tl.store(out + row.to(tl.int64) * inputs + at, weights.to(tl.float32) * scale, inside)


def look_up(
    tokens: Tensor, planes: Planes, held: Format, inputs: int, dtype: torch.dtype, scale: float
) -> Tensor:
    out = tokens.new_empty(len(tokens), inputs, dtype=torch.float32)
    _look_up[(triton.cdiv(len(tokens), 16), triton.cdiv(inputs, BLOCK_INPUTS))](
        tokens,
        planes,
        out,
        scale,
        len(tokens),
        planes.codes.shape[1],
        inputs,
        FORMAT=held,
        FLOAT=tl.bfloat16 if dtype == torch.bfloat16 else tl.float16,
        PAIRS=pairs_in_turn(),
    )
    return out
