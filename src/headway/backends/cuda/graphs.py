"""Records the layers of a step for a range of shapes, since launching them costs more than most."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headway.backends.cuda.draws import LastDraws
from headway.backends.cuda.forward import forward
from headway.backends.cuda.inputs import Layout, Shape
from headway.backends.cuda.state import State
from headway.backends.cuda.weights import Weights
from headway.backends.slots import SlotChunk
from headway.models.state import pages_for

_MOST_ROWS = 2048


def graph_shapes(slots: int, most_tokens: int) -> list[Shape]:
    """Smallest first. Steps in which every chunk is one token have shapes of their own."""

    def up_to(most: int, *sizes: int) -> list[int]:
        return [size for size in sizes if size < most] + [min(most, _MOST_ROWS)]

    streams = up_to(min(slots, most_tokens), 1, 2, 4, 8, *range(16, 129, 16), *range(160, 513, 32))
    tokens = up_to(most_tokens, 4, 8, 16, 32, *range(64, 512, 64), *range(512, _MOST_ROWS, 128))
    shapes = [Shape(rows, rows, False) for rows in streams]
    return shapes + [Shape(rows, min(rows, slots), True) for rows in tokens]


class Graphs:
    """Runs a step's layers by replaying a graph if one fits, and otherwise op by op."""

    def __init__(self, weights: Weights, state: State, last_draws: LastDraws) -> None:
        self._weights, self._state, self._last_draws = weights, state, last_draws
        self._device = weights.device
        self._layouts: list[Layout] = []
        self.replays: dict[Shape, Callable[[], Tensor]] = {}

    def capture(self, shapes: list[Shape], max_model_len: int) -> None:
        """All the graphs read one buffer of inputs, and share their working memory."""
        state, device = self._state, self._device
        self._layouts = [Layout(shape, state) for shape in shapes]
        # Twice a page table has room for a save at every page.
        lists = 2 * len(state.groups) * (pages_for(max_model_len, state.block_size) + 2)
        room = max(layout.size + layout.shape.chunks * lists for layout in self._layouts)
        self._inputs = torch.zeros(room + 1, dtype=torch.int32, device=device.place)
        given = max(shape.rows for shape in shapes), self._weights.given_width
        self._given = torch.zeros(given, dtype=self._weights.dtype, device=device.place)
        memory = device.new_graph_memory()
        # Largest first, so that the others fit in the memory that it leaves.
        for layout in sorted(self._layouts, key=lambda layout: -layout.shape.rows):
            self._send(layout.pack([]))
            given_rows = self._given[: layout.shape.rows]
            work = partial(forward, self._weights, state, layout.views(self._inputs), given_rows)
            self.replays[layout.shape] = device.capture(work, memory)

    def run(self, chunks: list[SlotChunk], given: Tensor | None) -> Tensor:
        """Starts the layers. Their result has every row, and may end with padding."""
        rows = sum(chunk.end - chunk.first_run for chunk in chunks)
        shape = Shape(rows, len(chunks), rows > len(chunks))
        for layout in self._layouts:
            if all(room >= needed for room, needed in zip(layout.shape, shape, strict=True)):
                values = layout.pack(chunks)
                if len(values) > len(self._inputs):
                    break
                self._send(values)
                self._last_draws.fill_in(layout.tokens(self._inputs))
                if given is not None:
                    self._given[:rows] = given
                return self.replays[layout.shape]()
        layout = Layout(shape, self._state)
        inputs = layout.views(self._device.upload(layout.pack(chunks), torch.int32))
        self._last_draws.fill_in(inputs.tokens)
        return forward(self._weights, self._state, inputs, given)

    def _send(self, values: Tensor) -> None:
        self._inputs[: len(values)].copy_(self._device.staged(values), non_blocking=True)
