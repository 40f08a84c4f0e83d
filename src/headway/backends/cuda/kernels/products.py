"""The products that torch lacks: int8 weights, and a different matrix for each group of rows."""

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.kernels.common import dot

# Up to so many rows in a group: a tile's rows, outputs and inputs. With few rows the time goes on
# reading weights, and narrow tiles give every multiprocessor some to read.
TILES = {16: (16, 32, 256), 128: (64, 64, 128), 2**31: (128, 128, 64)}


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    source: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    group = tl.program_id(2)
    first, end = 0, rows
    if starts is not None:
        first, end = tl.load(starts + group), tl.load(starts + group + 1)
    output = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    stored = group.to(tl.int64) * OUTPUTS + output
    for top in range(first + tl.program_id(0) * TILE_ROWS, end, tl.num_programs(0) * TILE_ROWS):
        row = (top + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
        for left in range(0, INPUTS, TILE_INPUTS):
            at = left + tl.arange(0, TILE_INPUTS)
            x = tl.load(source + row * INPUTS + at[None, :], (row < end) & (at < INPUTS), other=0)
            inside = (output < OUTPUTS) & (at[:, None] < INPUTS)
            w = tl.load(weights + stored * INPUTS + at[:, None], inside, other=0)
            if scales is not None:
                w = w.to(tl.float32).to(x.dtype)
            total = dot(x, w, total)
        if scales is not None:
            total *= tl.load(scales + stored, output < OUTPUTS, other=0)
        tl.store(out + row * OUTPUTS + output, total, (row < end) & (output < OUTPUTS))


def multiply(
    source: Tensor, weights: Tensor, scales: Tensor | None, starts: Tensor | None = None
) -> Tensor:
    """`weights` is groups × outputs × inputs. Group g takes the rows from starts[g] to the next."""
    groups, outputs, inputs = weights.shape
    share = triton.cdiv(len(source), groups)
    tile_rows, tile_outputs, tile_inputs = next(TILES[most] for most in TILES if share <= most)
    out = source.new_empty(len(source), outputs)
    _multiply[(triton.cdiv(share, tile_rows), triton.cdiv(outputs, tile_outputs), groups)](
        source,
        weights,
        scales,
        starts,
        out,
        len(source),
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tile_inputs,
        num_warps=8 if tile_rows > 64 else 4,
    )
    return out
