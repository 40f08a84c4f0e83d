"""Takes GGUF's blocks apart on the device. native/gguf_types.cpp is its like."""

from typing import NamedTuple

import torch
from torch import Tensor


class Unpacked(NamedTuple):
    """Each has a row for each output. Floats may be given as their bytes."""

    codes: Tensor
    """A byte each, counted from zero."""
    scales: Tensor | None = None
    offsets: Tensor | None = None
    zero_points: Tensor | None = None
    multipliers: Tensor | None = None
    minimums: Tensor | None = None


def _spread(source: Tensor, width: int, bits: int) -> Tensor:
    """Most small numbers are stored in runs of `width` bytes: the lowest `bits` of each byte in
    turn, then the next bits of each, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=source.device)[:, None]
    return (source.reshape(len(source), -1, 1, width) >> shifts & (1 << bits) - 1).flatten(1)


def _signed(six_bits: Tensor) -> Tensor:
    return six_bits.view(torch.int8) - 32


def _paired(four_bits: Tensor) -> Tensor:
    return four_bits[:, ::2] | four_bits[:, 1::2] << 4


def _negated(half: Tensor) -> Tensor:
    return -half.contiguous().view(torch.float16)


def _small_block(block: Tensor, has_offset: bool, has_fifth_bit: bool) -> Unpacked:
    codes = _spread(block[:, -16:], 16, 4)
    if has_fifth_bit:
        codes |= _spread(block[:, -20:-16], 1, 1) << 4
    return Unpacked(codes, block[:, :2], block[:, 2:4] if has_offset else None)


def _with_minimums(block: Tensor, has_fifth_bit: bool) -> Unpacked:
    """The last four multipliers and minimums keep their top bits in the first four's bytes."""
    first, rest = block[:, 4:12].reshape(-1, 2, 4), _spread(block[:, 12:16], 4, 4).view(-1, 2, 4)
    multipliers, minimums = torch.cat([first & 63, rest | first >> 6 << 4], 2).unbind(1)
    codes = _spread(block[:, -128:], 32, 4)
    if has_fifth_bit:
        codes |= _spread(block[:, 16:48], 32, 1) << 4
    return Unpacked(codes, block[:, :2], _negated(block[:, 2:4]), None, multipliers, minimums)


def _unpack_blocks(name: str, block: Tensor) -> Unpacked:
    match name:
        case "Q4_0" | "Q4_1" | "Q5_0" | "Q5_1" | "IQ4_NL":
            return _small_block(block, name.endswith("1"), name.startswith("Q5"))
        case "Q4_K" | "Q5_K":
            return _with_minimums(block, name == "Q5_K")
        case "Q8_0":
            return Unpacked(block[:, 2:] ^ 0x80, block[:, :2])
        case "MXFP4":
            return Unpacked(_spread(block[:, 1:], 16, 4), multipliers=block[:, :1])
        case "Q2_K":
            codes, both = _spread(block[:, 16:80], 32, 2), block[:, :16]
            offsets = _negated(block[:, 82:])
            return Unpacked(
                codes, block[:, 80:82], offsets, None, _paired(both & 15), _paired(both >> 4)
            )
        case "Q3_K":
            codes = _spread(block[:, 32:96], 32, 2) | _spread(block[:, :32], 32, 1) << 2
            multipliers = _spread(block[:, 96:104], 8, 4) | _spread(block[:, 104:108], 4, 2) << 4
            return Unpacked(codes, block[:, 108:], multipliers=_signed(multipliers))
        case "Q6_K":
            codes = _spread(block[:, :128], 64, 4) | _spread(block[:, 128:192], 32, 2) << 4
            return Unpacked(codes, block[:, 208:], multipliers=block[:, 192:208])
    assert name == "IQ4_XS"
    multipliers = _spread(block[:, 4:8], 1, 4) | _spread(block[:, 2:4], 1, 2) << 4
    return Unpacked(_spread(block[:, 8:], 16, 4), block[:, :2], multipliers=_signed(multipliers))


def unpack_gguf(name: str, rows: Tensor, block_bytes: int) -> Unpacked:
    by_block = _unpack_blocks(name, rows.view(-1, block_bytes))
    return Unpacked._make(
        None if part is None else part.reshape(len(rows), -1) for part in by_block
    )
