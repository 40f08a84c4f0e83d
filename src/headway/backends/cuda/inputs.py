"""Describes a step to the kernels, in one array of integers that takes one copy to send."""

from array import array
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from headway.backends.cuda.state import State
from headway.core.sequence import Sequence
from headway.core.step import Chunk, Kind, StepPlan

# Triton compiles a kernel again for each alignment of its arguments.
_ALIGNED_INTS = 4


class Inputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    pages: Tensor
    window_pages: Tensor
    """These four have an entry for each row."""
    outputs: Tensor
    """The rows that yield an output."""
    blocks: Tensor
    """For attention: first row, tokens, first position, and where in `tables` the sequence's
    page 0 is, or would be, for full layers and for sliding ones."""
    chunks: Tensor
    """For recurrent layers: first row, first position, first save and last save."""
    saves: Tensor
    """After how many of a chunk's tokens its state goes to which slot. The last is its own."""
    tables: Tensor


class Packed(NamedTuple):
    values: Tensor
    lengths: list[int]

    def views(self, memory: Tensor) -> Inputs:
        """Of a copy of the values. `tables` runs to the end, however long that is."""
        starts = list(accumulate((n + -n % _ALIGNED_INTS for n in self.lengths), initial=0))
        parts = [memory[at : at + n] for at, n in zip(starts, self.lengths[:-1], strict=False)]
        *per_row, blocks, chunks, saves = parts
        shaped = blocks.view(-1, 5), chunks.view(-1, 4), saves.view(-1, 2)
        return Inputs._make([*per_row, *shaped, memory[starts[-2] :]])


def padding(state: State) -> Chunk:
    """A row that reads and writes only the spare pages."""
    full, window, slot = state.spare_pages
    return Chunk(Sequence("", [0], 2, pages=[full], window_pages=[window], slot=slot), 0, 1)


def pack(plan: StepPlan, state: State, block_tokens: int) -> Packed:
    fields: list[list[int]] = [[] for _ in Inputs._fields]
    tokens, positions, pages, window_pages, outputs, blocks, chunks, saves, tables = fields
    size, (full, sliding, recurrent) = state.block_size, map(state.has, Kind)
    for sequence, start, end in plan:
        row, span = len(tokens), range(start, end)
        tokens += sequence.tokens[start:end]
        positions += span
        outputs += range(row + max(0, sequence.next_output - start), len(tokens))
        full_at = window_at = len(tables)
        if full:
            tables += sequence.pages[: (end - 1) // size + 1]
            pages += [tables[full_at + position // size] for position in span]
        if sliding:
            window_at = len(tables) - sequence.window_start
            tables += sequence.window_pages
            window_pages += [tables[window_at + position // size] for position in span]
        for first in range(start, end, block_tokens):
            blocks += row + first - start, min(block_tokens, end - first), first, full_at, window_at
        if recurrent:
            assert sequence.slot is not None
            first_save = len(saves) // 2
            for position, slot in [*sorted(sequence.snapshots.items()), (end, sequence.slot)]:
                saves += position - start, slot
            chunks += row, start, first_save, len(saves) // 2 - 1
    values = array("i")
    for field in fields:
        values.fromlist(field)
        values.fromlist([0] * (-len(field) % _ALIGNED_INTS))
    return Packed(torch.frombuffer(values, dtype=torch.int32), list(map(len, fields)))
