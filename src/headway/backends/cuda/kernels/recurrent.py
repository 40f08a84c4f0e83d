"""Layers that keep a fixed state: a causal convolution, and the gated delta rule.

A program reads its part of a chunk's state once, and writes it at each of the chunk's saves.
A save is a number of tokens and a page. The page is -1 after guesses, which must leave no trace.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.kernels.common import (
    INTERPRETED,
    early_launch,
    floats,
    silu,
    strides_of,
    wait_for_inputs,
)

CHUNK_FIELDS = tl.constexpr(5)
"""First row, first position, page, and the start and end of its saves. Padding has none."""

_CHANNELS, _TOKENS = 128, 16
# A prompt's tokens go one at a time, so a GPU needs many small programs. The interpreter wants few.
_VALUES = 32 if INTERPRETED else 8


class LayerState(NamedTuple):
    """Where one layer keeps its part of each page."""

    arena: Tensor
    """Cells × floats."""
    cells: Tensor
    """Pages × the cells that make one up."""
    offset: int


class DeltaInputs(NamedTuple):
    """Each is rows × heads × dimensions."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor
    time_steps: Tensor


@triton.jit
def _read_chunk(chunks: tl.tensor, cells: tl.tensor, PAGE_CELLS: tl.constexpr) -> tl.tuple:
    chunk = chunks + tl.program_id(0) * CHUNK_FIELDS
    first_row, resumes = tl.load(chunk).to(tl.int64), tl.load(chunk + 1) > 0
    own = cells + tl.load(chunk + 2) * PAGE_CELLS
    return first_row, resumes, own, tl.load(chunk + 3), tl.load(chunk + 4)


@triton.jit
def _locate(
    arena: tl.tensor,
    page_cells: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    CELL: tl.constexpr,
) -> tl.tensor:
    return arena + tl.load(page_cells + at // CELL, mask, other=0).to(tl.int64) * CELL + at % CELL


@triton.jit
def _convolve(
    source: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    chunks: tl.tensor,
    saves: tl.tensor,
    cells: tl.tensor,
    arena: tl.tensor,
    out: tl.tensor,
    offset: int,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    PAGE_CELLS: tl.constexpr,
    CELL: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    wait_for_inputs()
    first_row, resumes, own, first_save, end_save = _read_chunk(chunks, cells, PAGE_CELLS)
    if first_save == end_save:
        return
    tokens = tl.load(saves + end_save - 2)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    lane, rows = tl.arange(0, TOKENS)[:, None], source + first_row * STRIDE + channel
    # Token -1 is the newest that the state remembers.
    history = offset + (TAPS - 1) * WIDTH + channel

    for base in range(0, tokens, TOKENS):
        inside = (base + lane < tokens) & (channel < WIDTH)
        total = tl.zeros((TOKENS, CHANNELS), tl.float32)
        for tap in tl.static_range(TAPS):
            token = base + lane + tap - (TAPS - 1)
            old = inside & (token < 0) & resumes
            x = floats(_locate(arena, own, history + token * WIDTH, old, CELL), old)
            x += floats(rows + token * STRIDE, inside & (token >= 0))
            total += x * floats(weights + channel * TAPS + tap, channel < WIDTH)
        if bias is not None:
            total += floats(bias + channel, channel < WIDTH)
        if SILU:
            total = silu(total)
        tl.store(out + (first_row + base + lane) * WIDTH + channel, total, inside)

    for save in range(first_save, end_save, 2):
        token, page = tl.load(saves + save) - 1 - lane, tl.load(saves + save + 1)
        inside = (lane < TAPS - 1) & (channel < WIDTH) & (page >= 0)
        old = inside & (token < 0) & resumes
        x = floats(_locate(arena, own, history + token * WIDTH, old, CELL), old)
        x += floats(rows + token * STRIDE, inside & (token >= 0))
        tl.debug_barrier()  # The last save overwrites what other threads have been reading.
        at = history - (lane + 1) * WIDTH
        tl.store(_locate(arena, cells + page * PAGE_CELLS, at, inside, CELL), x, inside)


def convolve(
    source: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    then_silu: bool,
    chunks: Tensor,
    saves: Tensor,
    state: LayerState,
) -> Tensor:
    width, _, taps = weights.shape
    out = source.new_empty(len(source), width, dtype=torch.float32)
    _convolve[(len(chunks), triton.cdiv(width, _CHANNELS))](
        source,
        weights,
        bias,
        chunks,
        saves,
        state.cells,
        state.arena,
        out,
        state.offset,
        WIDTH=width,
        STRIDE=source.stride(0),
        TAPS=taps,
        SILU=then_silu,
        PAGE_CELLS=state.cells.shape[1],
        CELL=state.arena.shape[1],
        CHANNELS=_CHANNELS,
        TOKENS=max(_TOKENS, triton.next_power_of_2(taps)),
        **early_launch(),
    )
    return out


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def _delta_rule(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    betas: tl.tensor,
    time_steps: tl.tensor,
    log_decay: tl.tensor,
    step_biases: tl.tensor,
    chunks: tl.tensor,
    saves: tl.tensor,
    cells: tl.tensor,
    arena: tl.tensor,
    out: tl.tensor,
    offset: int,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    QUERY_HEAD: tl.constexpr,
    KEY_ROW: tl.constexpr,
    KEY_HEAD: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    VALUE_HEAD: tl.constexpr,
    BETA_ROW: tl.constexpr,
    BETA_HEAD: tl.constexpr,
    STEP_ROW: tl.constexpr,
    STEP_HEAD: tl.constexpr,
    PAGE_CELLS: tl.constexpr,
    CELL: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    wait_for_inputs()
    first_row, resumes, own, first_save, end_save = _read_chunk(chunks, cells, PAGE_CELLS)
    if first_save == end_save:
        return
    head = tl.program_id(1)
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < KEY_DIM, value < DIM
    # Each program's part is keys × values, so that sums over keys stay mostly within a thread.
    first = tl.program_id(2) * VALUES
    width = VALUES if DIM % VALUES == 0 else tl.minimum(VALUES, DIM - first)
    at = offset + (head * DIM + first) * KEY_DIM + key[:, None] * width + tl.arange(0, VALUES)
    inside = is_key[:, None] & is_value[None, :]
    state = floats(_locate(arena, own, at, inside, CELL), inside & resumes)

    decay_rate, step_bias = tl.exp(tl.load(log_decay + head)), tl.load(step_biases + head)
    key_head = head // (HEADS // KEY_HEADS)
    done = first_save * 0
    for save in range(first_save, end_save, 2):
        until, page = tl.load(saves + save), tl.load(saves + save + 1)
        for token in tl.range(done, until, num_stages=3):
            row = first_row + token
            q = floats(queries + row * QUERY_ROW + key_head * QUERY_HEAD + key, is_key)
            k = floats(keys + row * KEY_ROW + key_head * KEY_HEAD + key, is_key)
            v = floats(values + row * VALUE_ROW + head * VALUE_HEAD + value, is_value)
            beta = tl.load(betas + row * BETA_ROW + head * BETA_HEAD).to(tl.float32)
            step = tl.load(time_steps + row * STEP_ROW + head * STEP_HEAD).to(tl.float32)
            step += step_bias
            softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
            state *= tl.exp(-decay_rate * softplus)
            unit_key = _unit(k)[:, None]
            change = v - tl.sum(state * unit_key, 0)
            state += unit_key * (change / (1 + tl.exp(-beta)))[None, :]
            query = _unit(q) * KEY_DIM**-0.5
            output = tl.sum(state * query[:, None], 0)
            tl.store(out + (row * HEADS + head) * DIM + value, output, is_value)
        done = until
        is_saved = inside & (page >= 0)
        tl.store(_locate(arena, cells + page * PAGE_CELLS, at, is_saved, CELL), state, is_saved)


def delta_rule(
    inputs: DeltaInputs,
    log_decay: Tensor,
    step_bias: Tensor,
    chunks: Tensor,
    saves: Tensor,
    state: LayerState,
) -> Tensor:
    rows, heads, dim = inputs.values.shape
    _, key_heads, key_dim = inputs.keys.shape
    out = inputs.values.new_empty(rows, heads, dim, dtype=torch.float32)
    _delta_rule[(len(chunks), heads, triton.cdiv(dim, _VALUES))](
        *inputs,
        log_decay,
        step_bias,
        chunks,
        saves,
        state.cells,
        state.arena,
        out,
        state.offset,
        KEY_HEADS=key_heads,
        KEY_DIM=key_dim,
        HEADS=heads,
        DIM=dim,
        **strides_of("QUERY", inputs.queries),
        **strides_of("KEY", inputs.keys),
        **strides_of("VALUE", inputs.values),
        **strides_of("BETA", inputs.betas),
        **strides_of("STEP", inputs.time_steps),
        PAGE_CELLS=state.cells.shape[1],
        CELL=state.arena.shape[1],
        KEYS=triton.next_power_of_2(key_dim),
        VALUES=_VALUES,
        num_warps=1,
        **early_launch(),
    )
    return out
