"""The reference's logits for a few texts, and how far rounding alone would move them.

That distance depends on the weights, so it is measured: each text also goes through the reference
with the rounding of a correct back end. All go through an op together, so that its weights are
decoded once and then let go.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway.backends.reference import layers
from headway.backends.reference.layers import Floats, Recurrence, Rows
from headway.backends.refusal import require_implemented
from headway.check.blocks import written_by
from headway.models import ops
from headway.models.program import Program
from headway.models.state import KvState, RecurrentState, State
from headway.models.stored import StoredTensor
from headway.weights.checkpoint import Checkpoint

# A choice of experts is firm if it survives this many trials, at this multiple of the rounding.
_TRIALS, _TRIAL_NOISE = 32, 3
_SLAB_VALUES = 2**20


class Text(NamedTuple):
    tokens: list[int]
    outputs: list[int]
    """The positions whose logits are wanted, in rising order."""


class Rounding(NamedTuple):
    product_error: float
    """Of a product, as a share of its size."""
    int8_cache: bool


class Expected(NamedTuple):
    """Each has a row for every output of each text in turn."""

    logits: Floats
    rounded_logits: Floats
    is_firm: NDArray[np.bool_]
    """False where experts are so nearly tied that rounding may choose another."""


def expected_logits(
    program: Program, checkpoint: Checkpoint, texts: Sequence[Text], rounding: Rounding
) -> Expected:
    require_implemented("reference", program, layers.IMPLEMENTED, layers.ACTIVATIONS)
    with ThreadPoolExecutor() as threads:
        forward = _Forward(texts, rounding, partial(_decode, checkpoint, threads))
        for op in program.ops:
            forward.run(op)
    exact, rounded = np.split(forward.rows[layers.LOGITS], 2)
    return Expected(exact, _to_bf16(rounded), forward.is_firm)


@dataclass
class _TextState:
    """One op's state for a text, which it is given whole."""

    declared: State | None = None
    rows: int = 0
    is_int8: bool = False
    entries: Floats = field(default_factory=lambda: np.empty(0, np.float32))

    def store_kv(self, entries: Floats) -> None:
        assert isinstance(self.declared, KvState)
        if self.is_int8:
            vectors = np.split(entries, [self.declared.head_dim], axis=-1)
            entries = np.concatenate([_to_int8(each) for each in vectors], axis=-1)
        self.entries = entries

    def read_kv(self, first: int, end: int) -> Floats:
        return self.entries[first:end]

    def recur(self, step: Recurrence) -> Floats:
        assert isinstance(self.declared, RecurrentState)
        state, outputs = np.zeros(self.declared.shape, np.float32), []
        for row in range(self.rows):
            state, output = step(state, row)
            outputs.append(output)
        return np.stack(outputs)


class _Forward:
    """The first half of its rows are exact, and the second half are the same tokens, rounded."""

    def __init__(
        self, texts: Sequence[Text], rounding: Rounding, read: Callable[..., Floats]
    ) -> None:
        self._rounding, self._read = rounding, read
        self._rng = np.random.default_rng(0)
        self._texts = [*texts, *texts]
        self._states: dict[tuple[State, int], _TextState] = {}
        lengths = [len(text.tokens) for text in self._texts]
        self._owners = np.repeat(np.arange(len(lengths)), lengths)
        starts = np.cumsum([0, *lengths[:-1]]).tolist()
        self.rows = Rows(
            [token for text in self._texts for token in text.tokens],
            np.concatenate([np.arange(length) for length in lengths]),
            [
                at + row
                for at, text in zip(starts, self._texts, strict=True)
                for row in text.outputs
            ],
        )
        self.is_firm = np.ones(len(self.rows.outputs) // 2, bool)

    def run(self, op: ops.Op) -> None:
        if state := op.shared if isinstance(op, ops.SharedAttention) else op.state:
            self._run_by_text(op, state)
        elif isinstance(op, ops.Linear | ops.Experts | ops.Sample):
            self._run_product(op)
        else:
            layers.run(op, self.rows, _TextState(), self._read)
        if isinstance(op, ops.SelectRows):
            self._owners = self._owners[self.rows.outputs]
        elif isinstance(op, ops.Route):
            self._find_near_ties(op)
        elif isinstance(op, ops.Embed | ops.HeadLinear):
            self._add_noise(self.rows[op.target])
        for buffer in written_by(op):
            rounded = _second_half(self.rows[buffer])
            rounded[:] = _to_bf16(rounded)

    def _run_by_text(self, op: ops.Op, declared: State) -> None:
        (target,), results = written_by(op), []
        for number in range(len(self._texts)):
            own = self._owners == number
            buffers = {buffer: values[own] for buffer, values in self.rows.buffers.items()}
            rows = Rows([], self.rows.positions[own], [], buffers)
            if op.state:
                is_int8 = self._rounding.int8_cache and 2 * number >= len(self._texts)
                self._states[declared, number] = _TextState(declared, own.sum(), is_int8)
            layers.run(op, rows, self._states[declared, number], self._read)
            results.append(rows[target])
        self.rows[target] = np.concatenate(results)

    def _run_product(self, op: ops.Linear | ops.Experts | ops.Sample) -> None:
        """Noise on the inputs and the result stands for rounding the inputs and the weights."""
        target = layers.LOGITS if isinstance(op, ops.Sample) else op.target
        own = Rows([], self.rows.positions, [], dict(self.rows.buffers))
        own[op.source] = self.rows[op.source].copy()
        self._add_noise(own[op.source])
        accumulates = not isinstance(op, ops.Sample) and op.accumulate
        if accumulates:
            own[target] = np.zeros_like(own[target])
        layers.run(op, own, _TextState(), self._read)
        self._add_noise(own[target])
        self.rows.buffers[target] = own[target] + self.rows[target] if accumulates else own[target]

    def _add_noise(self, values: Floats) -> None:
        rounded = _second_half(values)
        rounded += self._noise_like(rounded) * self._rounding.product_error

    def _noise_like(self, values: Floats) -> Floats:
        size = np.sqrt((values * values).mean(axis=1, keepdims=True))
        noise: Floats = size * self._rng.standard_normal(values.shape, np.float32)
        return noise

    def _find_near_ties(self, op: ops.Route) -> None:
        exact, rounded = np.split(self.rows[op.scores], 2)
        chosen, chosen_if_rounded = np.split(np.sort(self.rows[op.choices]), 2)
        self.is_firm &= (chosen == chosen_if_rounded).all(axis=1)
        for _ in range(_TRIALS):
            trial = Rows([], self.rows.positions, [])
            trial[op.scores] = exact + _TRIAL_NOISE * self._noise_like(rounded - exact)
            layers.run(op, trial, _TextState(), self._read)
            self.is_firm &= (np.sort(trial[op.choices]) == chosen).all(axis=1)


def _decode(checkpoint: Checkpoint, threads: ThreadPoolExecutor, *tensors: ops.Tensor) -> Floats:
    """As `Checkpoint.floats`, but on several threads and with no second copy."""
    if len(tensors[0].shape) != 2:
        return checkpoint.floats(*tensors)
    values = np.empty((sum(each.shape[0] for each in tensors), tensors[0].shape[1]), np.float32)

    def fill(first: int, rows: StoredTensor, tensor: ops.Tensor) -> None:
        values[first : first + rows.shape[0]] = (rows.decode() + tensor.offset) * tensor.factor
        rows.release(rows.blocks)

    jobs, first = [], 0
    for tensor in tensors:
        for rows in checkpoint.tensor(tensor).row_slices(_SLAB_VALUES):
            jobs.append(threads.submit(fill, first, rows, tensor))
            first += rows.shape[0]
    for job in jobs:
        job.result()
    return values


def _second_half(values: Floats) -> Floats:
    return values[len(values) // 2 :]


def _to_bf16(values: Floats) -> Floats:
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)


def _to_int8(vectors: Floats) -> Floats:
    scales = np.maximum(np.abs(vectors).max(axis=-1, keepdims=True), 1e-30) / 127
    rounded: Floats = np.round(vectors / scales) * scales
    return rounded
