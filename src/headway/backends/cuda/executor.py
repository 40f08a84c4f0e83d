"""Queues steps on the device, and reads their results."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.backends.cuda.draws import LastDraws
from headway.backends.cuda.graphs import Graphs
from headway.backends.cuda.penalties import Penalties
from headway.backends.cuda.sampling import read_outputs, sample
from headway.backends.cuda.state import State
from headway.backends.cuda.weights import Weights
from headway.backends.slots import OutputRow, SlotChunk, Slots
from headway.core.step import DRAW, StepInput, StepResult
from headway.models.state import KvDtype

LOGIT_ROWS = 256


class CudaExecutor:
    def __init__(
        self, weights: Weights, block_size: int, most_pages: list[int], kv_dtype: KvDtype = "auto"
    ) -> None:
        program, device = weights.program, weights.device
        self._weights, self._device = weights, device
        self._state = State(program, device, weights.dtype, kv_dtype, block_size, most_pages)
        self._slots = Slots(replays=bool(self._state.recurrent))
        self._last_draws = LastDraws()
        self._penalties = Penalties(device, program.vocab_size, self._last_draws)
        self.graphs = Graphs(weights, self._state, self._last_draws)
        self._keeps_every_row = False
        self._given: Tensor | None = None
        self._read_hidden: Callable[[], NDArray[np.float32]] = lambda: np.zeros(0, np.float32)

    def run(self, step: StepInput) -> StepResult:
        return self.launch(step)()

    def launch(self, step: StepInput) -> Callable[[], StepResult]:
        self._state.apply(step.page_ops)
        chunks, outputs = self._slots.apply(step)
        if not chunks:
            return list
        self._last_draws.refer(chunks)
        self._state.provide(chunks)
        hidden = self.graphs.run(chunks, self._given if self._weights.given_width else None)
        # The device is at work by now, so what follows costs it no time.
        selected = self._select(hidden, chunks, every_row=False)
        read_hidden = self._read_hidden
        if self._keeps_every_row:
            read_hidden = self._device.download(self._select(hidden, chunks, True).float())
        elif self._weights.given_width:
            read_hidden = self._device.download(selected.float())
        # Even a step with no output is waited for, so that the cost model sees its time.
        read_words = self._device.download(self._sample(selected, outputs))

        def read() -> StepResult:
            results = read_outputs(read_words(), outputs)
            self._last_draws.settle(outputs, results)
            self._read_hidden = read_hidden
            return results

        return read

    def keep_every_row(self, keep: bool) -> None:
        self._keeps_every_row = keep

    def last_hidden(self) -> NDArray[np.float32]:
        return self._read_hidden().ravel()

    def give_hidden(self, rows: NDArray[np.float32]) -> None:
        self._given = self._device.upload(rows, self._weights.dtype)

    def _select(self, hidden: Tensor, chunks: list[SlotChunk], every_row: bool) -> Tensor:
        """The rows that yield an output, or else all those that the step asked for."""
        rows, first = [], 0
        for chunk in chunks:
            first += chunk.replayed
            count = chunk.end - chunk.start
            rows += [first + offset for offset in (range(count) if every_row else chunk.outputs)]
            first += count
        if len(rows) == first or not rows:
            return hidden[: len(rows)]
        return hidden.index_select(0, self._device.upload(rows, torch.int32))

    def _sample(self, hidden: Tensor, outputs: list[OutputRow]) -> Tensor:
        if not outputs:
            return hidden.new_empty(0, 1, dtype=torch.int32)
        self._penalties.count([output for output in outputs if output.target == DRAW])
        listed = max(output.top_logprobs for output in outputs)
        parts = []
        for first in range(0, len(outputs), LOGIT_ROWS):
            some = outputs[first : first + LOGIT_ROWS]
            logits = self._weights.head.times(hidden[first : first + len(some)], torch.float32)
            if cap := self._weights.program.sample.soft_cap:
                logits.div_(cap).tanh_().mul_(cap)
            parts.append(sample(logits, some, listed, self._penalties, self._device))
        words = parts[0] if len(parts) == 1 else torch.cat(parts)
        self._last_draws.remember(words[:, 0].contiguous(), outputs)
        return words
