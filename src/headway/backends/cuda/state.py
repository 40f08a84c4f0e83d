"""Requests' state on the device.

The scheduler moves memory between cache groups, and a GPU has no lazy paging to do that with. So
the pool is one arena of equal cells, and a page of any group is a list of cells. A cell is the size
of the largest layer's page of keys and values, and holds as many smaller layers' as fit.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from headway.backends.cuda.device import Device
from headway.backends.cuda.kernels.attention import prompt_block_tokens
from headway.backends.cuda.kernels.kv_store import LayerCache
from headway.backends.cuda.kernels.recurrent import LayerState
from headway.backends.slots import SlotChunk
from headway.core.step import PageCopy, PageOp
from headway.models import ops
from headway.models.program import Program
from headway.models.state import CacheGroup, KvDtype, KvGroup, KvState, RecurrentState, pages_for

_ALIGNED_INTS = 4
# Sizes the cells of a model that has only recurrent state.
_WITHOUT_ATTENTION = KvState(heads=8, head_dim=128)


class Cells:
    """How the pages of a model's cache groups are cut into cells."""

    def __init__(self, groups: Sequence[CacheGroup], kv_dtype: KvDtype) -> None:
        self._kv_dtype = kv_dtype
        self._kv_groups = [group for group in groups if isinstance(group, KvGroup)]
        states = [group.state for group in self._kv_groups] or [_WITHOUT_ATTENTION]
        self.bytes_per_token = max(state.bytes_per_token(kv_dtype) for state in states)

    def layers_in_one(self, group: KvGroup) -> int:
        return self.bytes_per_token // group.state.bytes_per_token(self._kv_dtype)

    def in_page(self, group: CacheGroup, block_size: int) -> int:
        if isinstance(group, KvGroup):
            return -(-group.layers // self.layers_in_one(group))
        return -(-group.bytes_per_request // (self.bytes_per_token * block_size))

    def usable_share(self) -> float:
        """The least share of its cells that a page of keys and values fills."""
        shares = [
            group.bytes_per_token(self._kv_dtype) / self.in_page(group, 1) / self.bytes_per_token
            for group in self._kv_groups
        ]
        return min(shares, default=1.0)


class _Pages:
    """The cells that make up each page of one cache group."""

    def __init__(self, group: CacheGroup, cells: int, most_pages: int, device: Device) -> None:
        self.cells_per_page = cells
        self.owned: dict[int, list[int]] = {}
        self.changed: list[int] = []
        pages = (most_pages // _ALIGNED_INTS + 1) * _ALIGNED_INTS
        zeros = torch.zeros(pages * cells, dtype=torch.int32, device=device.place)
        # A kernel wants one layer's cells together, or those of one page of recurrent state.
        by_layer = isinstance(group, KvGroup)
        self.table = zeros.view(cells, pages).T if by_layer else zeros.view(pages, cells)


class State:
    def __init__(
        self,
        program: Program,
        device: Device,
        dtype: torch.dtype,
        kv_dtype: KvDtype,
        block_size: int,
        most_pages: list[int],
    ) -> None:
        """`most_pages` is how many each cache group could have, if it had the pool to itself."""
        self.block_size = block_size
        self.groups = program.cache_groups
        self.kv_states = [group.state for group in self.groups if isinstance(group, KvGroup)]
        """Of the groups that hold keys and values, which come first."""
        layers = [op for op in program.ops if isinstance(op, ops.Attention)]
        self.block_tokens = [
            prompt_block_tokens(state, max(op.queries.heads for op in layers if op.state == state))
            for state in self.kv_states
        ]
        """For each of those, how many consecutive tokens of a prompt attend together."""
        self._device, self._cells = device, Cells(self.groups, kv_dtype)
        self._element = torch.int8 if kv_dtype == "int8" else dtype

        self._pages: list[_Pages] = []
        cells_for_pool = slack = 0
        for group, most in zip(self.groups, most_pages, strict=True):
            cells = self._cells.in_page(group, block_size)
            self._pages.append(_Pages(group, cells, most, device))
            cells_for_pool = max(cells_for_pool, most * cells)
            # A mix of groups can use what rounding left over, up to a page of each. Then
            # page 0, which the warm-up uses without the scheduler's knowing.
            slack += 2 * cells
        count, cell_size = cells_for_pool + slack, self._cells.bytes_per_token * block_size
        self._arena = torch.zeros(count, cell_size, dtype=torch.uint8, device=device.place)
        self._floats = self._arena.view(torch.float32)
        self._free = list(range(count))

        self.caches: dict[int, tuple[int, LayerCache]] = {}
        """By an op's place in the program: its cache group, and its keys and values."""
        self.recurrent: dict[int, LayerState] = {}
        self._place_layers(program)

    def apply(self, page_ops: tuple[PageOp, ...]) -> None:
        for op in page_ops:
            if isinstance(op, PageCopy):
                cells = [self._cells_of(op.group, page) for page in (op.source, op.target)]
                source, target = self._device.upload(cells, torch.int64)
                self._floats.index_copy_(0, target, self._floats.index_select(0, source))
            else:
                self._free += self._pages[op.group].owned.pop(op.page, [])

    def provide(self, chunks: list[SlotChunk]) -> None:
        """Gives cells to the pages that this step is the first to write."""
        for chunk in chunks:
            first = chunk.start // self.block_size
            end = pages_for(chunk.end, self.block_size)
            for group, table in enumerate(chunk.slot.tables):
                if group < len(self.kv_states):
                    written = table[first:end].tolist()
                else:
                    written = [table[0], *chunk.snapshots.get(group, {}).values()]
                for page in written:
                    self._cells_of(group, page)
        for pages in self._pages:
            rows = [[page, *pages.owned[page]] for page in pages.changed if page in pages.owned]
            if rows:
                update = self._device.upload(np.array(rows), torch.int32)
                pages.table[update[:, 0]] = update[:, 1:]
            pages.changed.clear()

    def _place_layers(self, program: Program) -> None:
        for number, group in enumerate(self.groups):
            table = self._pages[number].table
            if isinstance(group, KvGroup):
                places = [at for at, op in enumerate(program.ops) if op.state == group.state]
                for layer, place in enumerate(places):
                    self.caches[place] = number, self._layer_cache(group, table, layer)
                for place, op in enumerate(program.ops):
                    if isinstance(op, ops.SharedAttention) and op.shared == group.state:
                        self.caches[place] = self.caches[max(at for at in places if at < place)]
                continue
            offset = 0
            for place, op in enumerate(program.ops):
                if isinstance(op.state, RecurrentState):
                    self.recurrent[place] = LayerState(self._floats, table, offset)
                    offset += op.state.floats

    def _layer_cache(self, group: KvGroup, table: Tensor, layer: int) -> LayerCache:
        cell, part = divmod(layer, self._cells.layers_in_one(group))
        shape = 2, group.state.heads, self.block_size, group.state.head_dim
        size = prod(shape) * self._element.itemsize
        scale_size = 4 * prod(shape[:3]) if self._element == torch.int8 else 0
        own = self._arena[:, part * (size + scale_size) :]
        values, scales = own[:, :size], own[:, size : size + scale_size]
        return LayerCache(
            values.view(self._element).view(-1, *shape),
            table[:, cell],
            scales.view(torch.float32) if scale_size else None,
        )

    def _cells_of(self, group: int, page: int) -> list[int]:
        pages = self._pages[group]
        if page not in pages.owned:
            pages.owned[page] = [self._free.pop() for _ in range(pages.cells_per_page)]
            pages.changed.append(page)
        return pages.owned[page]
