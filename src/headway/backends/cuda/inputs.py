"""Describes a step to the kernels, in one array of integers that takes one copy to send."""

from array import array
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.backends.cuda.kernels.attention import TASK_FIELDS, extra_tasks, share_out
from headway.backends.cuda.kernels.recurrent import CHUNK_FIELDS
from headway.backends.cuda.state import State
from headway.backends.slots import NO_PAGE, SlotChunk
from headway.models.state import pages_for

# Triton compiles a kernel again for each alignment of its arguments.
_ALIGNED_INTS = 4


class Shape(NamedTuple):
    """Room for a step. Steps of one shape have their inputs in the same places."""

    rows: int
    chunks: int
    has_runs: bool
    """Whether a chunk may have several tokens."""


class Inputs(NamedTuple):
    real_rows: Tensor
    """One number. The rows beyond it are padding."""
    tokens: Tensor
    positions: Tensor
    chunks: Tensor
    """For recurrent layers."""
    pages: list[Tensor]
    """For each KV group, the page that each row writes to."""
    tasks: list[Tensor]
    block_tokens: list[int]
    """For each KV group, attention's tasks and the most tokens in one."""
    lists: Tensor
    """The page tables and the saves, which tasks and chunks point into."""


class Layout:
    def __init__(self, shape: Shape, state: State) -> None:
        self.shape, self._state = shape, state
        rows, chunks, has_runs = shape
        self._block_tokens = [tokens if has_runs else 1 for tokens in state.block_tokens]
        lengths = [1, rows, rows, chunks * CHUNK_FIELDS.value, *[rows] * len(state.kv_states)]
        for kv, tokens in zip(state.kv_states, self._block_tokens, strict=True):
            blocks = min(rows, chunks + rows // tokens)
            lengths.append((blocks + extra_tasks(kv)) * TASK_FIELDS.value)
        self._fields, self.size = [], 0
        """`size` leaves out the lists, which come last."""
        for length in lengths:
            self._fields.append(slice(self.size, self.size + length))
            self.size += length + -length % _ALIGNED_INTS

    def views(self, memory: Tensor) -> Inputs:
        real_rows, tokens, positions, chunks, *by_group = (memory[at] for at in self._fields)
        groups = len(by_group) // 2
        return Inputs(
            real_rows,
            tokens,
            positions,
            chunks.view(-1, CHUNK_FIELDS.value),
            pages=by_group[:groups],
            tasks=[tasks.view(-1, TASK_FIELDS.value) for tasks in by_group[groups:]],
            block_tokens=self._block_tokens,
            lists=memory[self.size :],
        )

    def tokens(self, memory: Tensor) -> Tensor:
        return memory[self._fields[1]]

    def pack(self, step: list[SlotChunk]) -> Tensor:
        state = self._state
        groups, size = len(state.kv_states), state.block_size
        tokens, positions, chunks, lists = (array("i") for _ in range(4))
        pages, blocks = ([array("i") for _ in range(groups)] for _ in range(2))
        for chunk in step:
            slot, row, start, end = chunk.slot, len(tokens), chunk.first_run, chunk.end
            tokens += slot.tokens[start:end]
            positions.extend(range(start, end))
            for group, table in enumerate(slot.tables[:groups]):
                pages[group].extend([NO_PAGE] * chunk.replayed)
                pages[group].extend([table[at // size] for at in range(chunk.start, end)])
                block_tokens = self._block_tokens[group]
                for first in range(start, end, block_tokens):
                    count = min(block_tokens, end - first)
                    blocks[group].extend((row + first - start, count, first, len(lists)))
                lists += table[: pages_for(end, size)]
            if len(slot.tables) > groups:
                saves = _saves(chunk, groups)
                own = slot.tables[groups][0]
                chunks.extend((row, start, own, len(lists), len(lists) + len(saves)))
                lists += saves

        for written in pages:
            written.extend([NO_PAGE] * (self.shape.rows - len(tokens)))
        tasks = [
            share_out(np.array(each, np.int32).reshape(-1, 4), kv).ravel()
            for each, kv in zip(blocks, state.kv_states, strict=True)
        ]
        values = np.zeros(self.size + len(lists) + 1, np.int32)
        fields: list[Any] = [[len(tokens)], tokens, positions, chunks, *pages, *tasks]
        for at, field in zip(self._fields, fields, strict=True):
            values[at][: len(field)] = field
        values[self.size : -1] = lists
        return torch.from_numpy(values)


def _saves(chunk: SlotChunk, group: int) -> "array[int]":
    """Guesses leave no trace in the state. Those that were right are run again in the next step."""
    places = sorted(chunk.snapshots.get(group, {}).items())
    places.append((chunk.end - chunk.guesses, chunk.slot.tables[group][0]))
    if chunk.guesses:
        places.append((chunk.end, NO_PAGE))
    return array("i", [n for end, page in places for n in (end - chunk.first_run, page)])
