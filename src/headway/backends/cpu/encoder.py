"""Runs an encoder's steps: whole inputs as one ragged batch, and one long input in pieces."""

from typing import NamedTuple

import numpy as np

from headway.backends.cpu import _native
from headway.core.request import Inputs, Tokens, Vectors
from headway.core.step import StepInput, StepResult


class _Slot(NamedTuple):
    tokens: Tokens
    inputs: Inputs
    vectors: list[Vectors]


class _Run(NamedTuple):
    """Consecutive inputs of one request."""

    slot: _Slot
    indices: range


class CpuEncoder:
    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self._whole = _native.Encoder(model)
        self._under_way: _native.Encoder | None = None
        self._slots: dict[int, _Slot] = {}

    def run(self, step: StepInput) -> StepResult:
        for number, request, _ in step.assignments:
            assert request.inputs
            self._slots[number] = _Slot(request.prompt, request.inputs, [])
        runs = []
        for number, start, end in zip(step.slots, step.starts, step.ends, strict=True):
            slot = self._slots[number]
            if slot.inputs.is_between(start) and slot.inputs.is_between(end):
                runs.append(_Run(slot, range(slot.inputs.index(start), slot.inputs.index(end))))
            else:
                self._run_piece(slot, start, end)
        if runs:
            self._whole.advance(_start(self._whole, runs))
            _collect(self._whole, runs)
        return []

    def take_vectors(self, slot: int) -> Vectors:
        return np.concatenate(self._slots.pop(slot).vectors)

    def take_profile(self, enabled: bool = True) -> dict[str, float]:
        """Seconds in each stage of whole inputs since the last call, as `CpuExecutor` gives."""
        return self._whole.take_profile(enabled)

    def _run_piece(self, slot: _Slot, start: int, end: int) -> None:
        index = slot.inputs.index(start)
        first, runs = slot.inputs.start(index), [_Run(slot, range(index, index + 1))]
        if start == first:
            self._under_way = _native.Encoder(self._model)
            _start(self._under_way, runs)
        assert self._under_way
        self._under_way.advance(end - first)
        if end == slot.inputs.ends[index]:
            _collect(self._under_way, runs)
            self._under_way = None  # A long input's working memory goes with it.


def _start(encoder: _native.Encoder, runs: list[_Run]) -> int:
    """Returns the number of tokens."""
    tokens: list[int] = []
    segments: list[int] = []
    lengths: list[int] = []
    unpooled: list[int] = []
    for (prompt, inputs, _), indices in runs:
        own = slice(inputs.start(indices.start), inputs.start(indices.stop))
        tokens += prompt[own].tolist()
        segments += inputs.segments[own].tolist()
        lengths += [inputs.ends[index] - inputs.start(index) for index in indices]
        unpooled += [inputs.unpooled] * len(indices)
    encoder.start(tokens, segments, lengths, unpooled)
    return len(tokens)


def _collect(encoder: _native.Encoder, runs: list[_Run]) -> None:
    count = sum(len(run.indices) for run in runs)
    rows = np.frombuffer(encoder.result(), np.float32).reshape(count, -1)
    for slot, indices in runs:
        slot.vectors.append(rows[: len(indices)])
        rows = rows[len(indices) :]
