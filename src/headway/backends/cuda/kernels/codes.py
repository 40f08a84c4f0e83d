"""How a matrix lies on the device, and how a tile of it becomes 16-bit floats in registers.

Codes are laid out so that the 16 bytes that a thread loads are the ones that it must hand to the
tensor cores. Any other layout gives the same result, after a slow trip through shared memory.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.backends.cuda.formats import BLOCK_INPUTS, TYPE_BITS
from headway.backends.cuda.kernels.common import INTERPRETED, capability

BLOCK = tl.constexpr(BLOCK_INPUTS)

_WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# The 16 levels of IQ4 as signed bytes, with the lowest first.
_IQ4_LOW, _IQ4_HIGH = tl.constexpr(-0x091522304052677F), tl.constexpr(0x7159453526190D01)


class Planes(NamedTuple):
    """The parts of a `Format`, for a stack of matrices. Each one's first axis is the matrix."""

    codes: Tensor
    """Outputs × inputs: floats, signed bytes, or the low bits of smaller codes in words."""
    high_bits: Tensor | None = None
    """The rest of a code of 3, 5 or 6 bits."""
    scales: Tensor | None = None
    offsets: Tensor | None = None
    zero_points: Tensor | None = None
    multipliers: Tensor | None = None
    minimums: Tensor | None = None
    """These five are words × outputs. Without zero points, zero is the middle code."""


@cache
def pairs_in_turn() -> int:
    """How many consecutive pairs of inputs one thread gives this card's tensor cores."""
    return 1 if capability()[0] == 9 else 2


def pack_codes(codes: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    """From a byte for each code, to the planes `codes` and `high_bits`."""
    if bits == 8:
        return (codes ^ 0x80).view(torch.int8), None
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % BLOCK_INPUTS))
    low = 4 if bits >= 4 else 2
    high = _pack_words(codes >> low, bits - low) if bits > low else None
    return _pack_words(codes & 2**low - 1, low), high


def _pack_words(codes: Tensor, bits: int) -> Tensor:
    """Four threads share a block's row, and take its inputs in turns. Each has four words.

    A pair's codes have the same place in each half of a word, so one instruction unpacks both.
    """
    rows, blocks, words, turns, threads, pairs, halves = range(7)
    split = codes.view(len(codes), -1, 4, 4 // pairs_in_turn(), 4, pairs_in_turn(), 2)
    by_word = split.permute(rows, blocks, threads, words, halves, turns, pairs)
    shifts = bits * torch.arange(8, dtype=torch.int32, device=codes.device)
    return (by_word.reshape(len(codes), -1, 8).int() << shifts).sum(2).to(_WORD_TYPES[bits])


def pack_runs(entries: Tensor) -> Tensor:
    """Puts each row's entries in words, since only loads of whole words can be fetched ahead."""
    stored = entries.contiguous().view(-1).view(torch.uint8).view(len(entries), -1)
    padded = torch.nn.functional.pad(stored, (0, -stored.shape[1] % 4))
    return padded.view(torch.int32)


@triton.jit
def decode(
    planes: Planes,
    tile: tl.tuple,
    FORMAT: tl.constexpr,
    FLOAT: tl.constexpr,
    WARPS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """`tile` is a matrix, a column of its outputs, the first input, and the matrix's shape.

    Weights beyond that shape are finite.
    """
    # The interpreter has no arithmetic in bf16.
    REAL: tl.constexpr = tl.float32 if INTERPRETED else FLOAT
    if FORMAT.bits >= 8:
        matrix, output, left, outputs, inputs = tile
        row, at = matrix.to(tl.int64) * outputs + output, left + tl.arange(0, BLOCK)[None, :]
        inside = (output < outputs) & (at < inputs)
        weights = tl.load(planes.codes + row * inputs + at, inside, other=0).to(REAL)
    else:
        weights = _levels(planes, tile, FORMAT, FLOAT, REAL, WARPS, PAIRS)
    if FORMAT.bits < 16:
        weights = _scale(weights, planes, tile, FORMAT, FLOAT)
    return weights.to(FLOAT)


@triton.jit
def _scale(
    levels: tl.tensor, planes: Planes, tile: tl.tuple, FORMAT: tl.constexpr, FLOAT: tl.constexpr
) -> tl.tensor:
    SCALE: tl.constexpr = FORMAT.scale_type
    MULTIPLIER: tl.constexpr = FORMAT.multiplier_type
    MIDDLE: tl.constexpr = 2 ** (FORMAT.bits - 1)
    # What a code of zero has become, as a signed byte or in `_levels`.
    FIRST: tl.constexpr = -128 if FORMAT.bits == 8 else 128 if FLOAT.is_bf16() else 1024
    if planes.zero_points is not None:
        levels -= (_runs(planes.zero_points, tile, FORMAT.span, "U8") + FIRST).to(levels.dtype)
    elif FORMAT.levels == "linear" and FORMAT.bits < 8:
        levels -= tl.full((), FIRST + MIDDLE, tl.float32).to(levels.dtype)
    scale = tl.full((), 1, tl.float32)
    if planes.scales is not None:
        scale = _runs(planes.scales, tile, FORMAT.span, SCALE)
    if planes.multipliers is not None:
        scale *= _runs(planes.multipliers, tile, FORMAT.group, MULTIPLIER)
    weights = levels * scale.to(levels.dtype)
    if planes.offsets is not None:
        offset = _runs(planes.offsets, tile, FORMAT.span, SCALE)
        if planes.minimums is not None:
            offset *= _runs(planes.minimums, tile, FORMAT.group, MULTIPLIER)
        # These codes count from zero. Centring them halves the error of a 16-bit scale.
        weights += (offset + MIDDLE * scale).to(levels.dtype)
    return weights


@triton.jit
def _pairs(plane: tl.tensor, tile: tl.tuple, WARPS: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    """Outputs × words × turns × threads × pairs. Each half of a result starts with a code."""
    matrix, output, left, outputs, inputs = tile
    ROWS: tl.constexpr = output.shape[0]
    BITS: tl.constexpr = plane.dtype.element_ty.primitive_bitwidth // 8
    # A warp loads 8 rows at a time and multiplies 16, so it loads rows out of their order.
    loaded = output.reshape(ROWS // 16 // WARPS, WARPS, 2, 8).permute(0, 2, 1, 3).reshape(ROWS, 1)
    row = matrix.to(tl.int64) * outputs + tl.minimum(loaded, outputs - 1)
    at = tl.max_contiguous(left // BLOCK * 16 + tl.arange(0, 16), 4)[None, :]
    words = tl.load(plane + row * (tl.cdiv(inputs, BLOCK) * 16) + at).to(tl.int32)
    words = words.reshape(ROWS // 16 // WARPS, 2, WARPS, 8, 4, 4).permute(0, 2, 1, 3, 5, 4)
    if BITS < 4:
        HALF: tl.constexpr = 2 ** (4 * BITS) - 1
        words = (words & HALF) | (words >> 4 * BITS & HALF) << 16
    pair = PAIRS * tl.arange(0, 4 // PAIRS)[:, None, None] + tl.arange(0, PAIRS)[None, None, :]
    return words.reshape(ROWS, 4, 1, 4, 1) >> BITS * pair[None, None, :, :, :]


@triton.jit
def _levels(
    planes: Planes,
    tile: tl.tuple,
    FORMAT: tl.constexpr,
    FLOAT: tl.constexpr,
    REAL: tl.constexpr,
    WARPS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """Codes become floats by being put among a float's bits, as converting them is far slower."""
    IS_BF16: tl.constexpr = FLOAT.is_bf16()
    pairs = _pairs(planes.codes, tile, WARPS, PAIRS)
    if FORMAT.levels == "iq4":
        codes = tl.join(pairs, pairs >> 16) & 15
        table = tl.where(codes < 8, _IQ4_LOW, _IQ4_HIGH)
        levels = (table >> codes % 8 * 8).to(tl.int8).to(tl.float32).to(REAL)
    elif FORMAT.levels == "e2m1":
        SHIFT: tl.constexpr = 6 if IS_BF16 else 9
        bits = _insert(pairs << SHIFT, 7 << SHIFT, (pairs & 0x80008) << 12)
        levels = _halves(bits, FLOAT) * (2.0**126 if IS_BF16 else 2.0**14)
    else:
        LOW: tl.constexpr = 4 if FORMAT.bits >= 4 else 2
        bits = tl.full(pairs.shape, 0x43004300 if IS_BF16 else 0x64006400, tl.int32)
        if planes.high_bits is not None:
            high = _pairs(planes.high_bits, tile, WARPS, PAIRS) << LOW
            bits = _insert(high, 2**FORMAT.bits - 2**LOW, bits)
        levels = _halves(_insert(pairs, 2**LOW - 1, bits), FLOAT)
    return levels.reshape(pairs.shape[0], BLOCK)


@triton.jit
def _insert(pairs: tl.tensor, MASK: tl.constexpr, into: tl.tensor) -> tl.tensor:
    """Copies the masked bits of each half."""
    mask = tl.full(pairs.shape, MASK * 0x10001, tl.int32)
    if INTERPRETED:
        merged = pairs & mask | into
    else:  # The same, in one instruction.
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", [pairs, mask, into], tl.int32, True, 1
        )
    return merged


@triton.jit
def _halves(pairs: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        halves = _widen(tl.join(pairs, pairs >> 16), "BF16" if FLOAT.is_bf16() else "F16")
    else:  # The same in 16 bits, where the compiler keeps both halves in one register.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
        halves = tl.join(low, high).to(FLOAT, bitcast=True)
    return halves


@triton.constexpr_function
def _bits_of(type_name: str) -> int:
    return TYPE_BITS[type_name]


@triton.jit
def _runs(plane: tl.tensor, tile: tl.tuple, RUN: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """For each weight of a tile, the plane's entry for its run of inputs, in fp32."""
    matrix, output, left, outputs, inputs = tile
    ROWS: tl.constexpr = output.shape[0]
    COUNT: tl.constexpr = (BLOCK + RUN - 1) // RUN
    PER_WORD: tl.constexpr = 32 // _bits_of(TYPE)
    first, words = left // RUN // PER_WORD, tl.cdiv(tl.cdiv(inputs, RUN), PER_WORD)
    run = tl.arange(0, COUNT)[None, :]
    word = tl.zeros((ROWS, COUNT), tl.int32)
    for index in tl.static_range((COUNT + PER_WORD - 1) // PER_WORD):
        line = (
            plane + (matrix.to(tl.int64) * words + tl.minimum(first + index, words - 1)) * outputs
        )
        loaded = tl.load(line + output, output < outputs, other=0)
        word = tl.where(run // PER_WORD == index, loaded, word)
    if COUNT < PER_WORD:
        run += left // RUN
    values = _widen(word >> run % PER_WORD * (32 // PER_WORD), TYPE)
    return values[:, :, None].broadcast_to(ROWS, COUNT, BLOCK // COUNT).reshape(ROWS, BLOCK)


@triton.jit
def _widen(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The value in the lowest of these bits."""
    if TYPE == "F32":
        values = bits.to(tl.float32, bitcast=True)
    elif TYPE == "F16":
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "BF16":
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif TYPE == "F8_E8M0":
        values = ((bits & 255) << 23).to(tl.float32, bitcast=True)
    elif TYPE == "F8_E4M3":
        values = ((bits & 127) << 20 | (bits & 128) << 24).to(tl.float32, bitcast=True) * 2.0**120
    elif TYPE == "U8" or TYPE == "U4":
        values = (bits & 2 ** _bits_of(TYPE) - 1).to(tl.float32)
    else:
        values = (bits << 24 >> 24).to(tl.float32)
    return values
