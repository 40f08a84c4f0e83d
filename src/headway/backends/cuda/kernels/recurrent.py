"""Layers that keep a fixed state: a causal convolution, and the gated delta rule.

A program reads its part of a chunk's state once, and writes it at each of the chunk's saves.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.kernels.common import floats, silu
from headway.models import ops

_CHANNELS, _TOKENS, _VALUES = 128, 16, 32


class LayerState(NamedTuple):
    """Where one layer keeps its part of each slot."""

    arena: Tensor
    """Cells × floats."""
    cells: Tensor
    """Slots × the cells that make one up."""
    offset: int


@triton.jit
def _locate(
    arena: tl.tensor,
    slot_cells: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    CELL: tl.constexpr,
) -> tl.tensor:
    return arena + tl.load(slot_cells + at // CELL, mask, other=0).to(tl.int64) * CELL + at % CELL


@triton.jit(do_not_specialize=["offset"])
def _convolve(
    source: tl.tensor,
    weights: tl.tensor,
    chunks: tl.tensor,
    saves: tl.tensor,
    cells: tl.tensor,
    arena: tl.tensor,
    out: tl.tensor,
    offset: int,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    SLOT_CELLS: tl.constexpr,
    CELL: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    chunk = chunks + tl.program_id(0) * 4
    first_row, resumes = tl.load(chunk).to(tl.int64), tl.load(chunk + 1) > 0
    first_save, last_save = tl.load(chunk + 2), tl.load(chunk + 3)
    tokens = tl.load(saves + 2 * last_save)
    own = cells + tl.load(saves + 2 * last_save + 1) * SLOT_CELLS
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
        tl.store(out + (first_row + base + lane) * WIDTH + channel, silu(total), inside)

    inside = (lane < TAPS - 1) & (channel < WIDTH)
    for save in range(first_save, last_save + 1):
        token = tl.load(saves + 2 * save) - 1 - lane
        old = inside & (token < 0) & resumes
        x = floats(_locate(arena, own, history + token * WIDTH, old, CELL), old)
        x += floats(rows + token * STRIDE, inside & (token >= 0))
        tl.debug_barrier()  # The last save overwrites what other threads have been reading.
        slot = cells + tl.load(saves + 2 * save + 1) * SLOT_CELLS
        tl.store(_locate(arena, slot, history - (lane + 1) * WIDTH, inside, CELL), x, inside)


def convolve(
    source: Tensor, weights: Tensor, chunks: Tensor, saves: Tensor, state: LayerState
) -> Tensor:
    width, _, taps = weights.shape
    out = source.new_empty(len(source), width, dtype=torch.float32)
    _convolve[(len(chunks), triton.cdiv(width, _CHANNELS))](
        source,
        weights,
        chunks,
        saves,
        state.cells,
        state.arena,
        out,
        state.offset,
        WIDTH=width,
        STRIDE=source.stride(0),
        TAPS=taps,
        SLOT_CELLS=state.cells.shape[1],
        CELL=state.arena.shape[1],
        CHANNELS=_CHANNELS,
        TOKENS=max(_TOKENS, triton.next_power_of_2(taps)),
    )
    return out


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit(do_not_specialize=["offset"])
def _delta_rule(
    mixed: tl.tensor,
    projected: tl.tensor,
    rates: tl.tensor,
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
    STRIDE: tl.constexpr,
    SLOT_CELLS: tl.constexpr,
    CELL: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    keys: tl.constexpr = KEY_HEADS * KEY_DIM
    chunk, head = chunks + tl.program_id(0) * 4, tl.program_id(1)
    first_row, resumes = tl.load(chunk).to(tl.int64), tl.load(chunk + 1) > 0
    first_save, last_save = tl.load(chunk + 2), tl.load(chunk + 3)
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < KEY_DIM, value < DIM
    at = offset + (head * DIM + value[:, None]) * KEY_DIM + key[None, :]
    inside = is_value[:, None] & is_key[None, :]
    own = cells + tl.load(saves + 2 * last_save + 1) * SLOT_CELLS
    state = floats(_locate(arena, own, at, inside, CELL), inside & resumes)

    decay_rate, step_bias = tl.exp(tl.load(rates + head)), tl.load(rates + HEADS + head)
    query_at, value_at = head // (HEADS // KEY_HEADS) * KEY_DIM + key, head * DIM + value
    done = first_save * 0
    for save in range(first_save, last_save + 1):
        until = tl.load(saves + 2 * save)
        for token in range(done, until):
            row = first_row + token
            inputs = mixed + row * (2 * keys + HEADS * DIM)
            q = _unit(floats(inputs + query_at, is_key)) * KEY_DIM**-0.5
            k = _unit(floats(inputs + keys + query_at, is_key))[None, :]
            gates = projected + (row + 1) * STRIDE - 2 * HEADS + head
            step = tl.load(gates + HEADS).to(tl.float32) + step_bias
            softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
            state *= tl.exp(-decay_rate * softplus)
            change = floats(inputs + 2 * keys + value_at, is_value) - tl.sum(state * k, 1)
            state += k * (change / (1 + tl.exp(-tl.load(gates).to(tl.float32))))[:, None]
            tl.store(out + row * HEADS * DIM + value_at, tl.sum(state * q[None, :], 1), is_value)
        done = until
        slot = cells + tl.load(saves + 2 * save + 1) * SLOT_CELLS
        tl.store(_locate(arena, slot, at, inside, CELL), state, inside)


def delta_rule(
    op: ops.DeltaRule,
    mixed: Tensor,
    projected: Tensor,
    rates: Tensor,
    chunks: Tensor,
    saves: Tensor,
    state: LayerState,
) -> Tensor:
    """What each head recalls, before its norm. `rates` holds the log decays, then the biases."""
    (heads,), (dim,) = op.log_decay.shape, op.gain.shape
    out = mixed.new_empty(len(mixed), heads * dim)
    _delta_rule[(len(chunks), heads, triton.cdiv(dim, _VALUES))](
        mixed,
        projected,
        rates,
        chunks,
        saves,
        state.cells,
        state.arena,
        out,
        state.offset,
        KEY_HEADS=op.key_heads,
        KEY_DIM=op.key_dim,
        HEADS=heads,
        DIM=dim,
        STRIDE=projected.stride(0),
        SLOT_CELLS=state.cells.shape[1],
        CELL=state.arena.shape[1],
        KEYS=triton.next_power_of_2(op.key_dim),
        VALUES=_VALUES,
    )
    return out
