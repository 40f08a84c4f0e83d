"""Runs a program in fp32, one sequence at a time."""

from functools import cache
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from headway.backends.reference.sampling import describe, draw
from headway.core.step import Chunk, StepPlan, StepResult
from headway.models import ops
from headway.models.program import Program
from headway.weights.checkpoint import Checkpoint

Floats = NDArray[np.float32]


class ReferenceExecutor:
    def __init__(
        self, program: Program, checkpoint: Checkpoint, pages: int, block_size: int
    ) -> None:
        self._program = program
        self._read = cache(checkpoint.floats)
        self._block_size = block_size
        kv = program.kv
        self._kv = np.zeros((kv.layers, pages * block_size, 2, kv.heads, kv.head_dim), np.float32)

    def run(self, plan: StepPlan) -> StepResult:
        outputs = []
        for chunk in plan:
            logits, tokens = self.logits(chunk), chunk.targets
            if chunk.draws:
                tokens.append(draw(logits[-1], chunk.sequence))
            for row, token in zip(logits, tokens, strict=True):
                outputs.append(describe(row, token, chunk.top_logprobs))
        return outputs

    def logits(self, chunk: Chunk) -> Floats:
        """Runs a chunk, and returns a row for each of its outputs."""
        rows: dict[ops.Buffer, Floats] = {}
        for op in self._program.ops:
            match op:
                case ops.Embed():
                    tokens = chunk.sequence.tokens[chunk.start : chunk.end]
                    rows[op.target] = self._read(*op.table.parts)[tokens]
                case ops.RmsNorm():
                    x = rows[op.source]
                    rms = np.sqrt((x * x).mean(axis=-1, keepdims=True) + op.epsilon)
                    rows[op.target] = x / rms * self._read(op.gain)
                case ops.Linear():
                    product = self._multiply(rows[op.source], op.matrix)
                    rows[op.target] = rows[op.target] + product if op.accumulate else product
                case ops.GatedLinear():
                    gate, up = np.split(self._multiply(rows[op.source], op.matrix), 2, axis=-1)
                    rows[op.target] = gate * (1 + np.tanh(gate / 2)) / 2 * up
                case ops.Attention():
                    rows[op.target] = self._attend(op, rows[op.source], chunk)
                case ops.SelectRows():
                    first = chunk.sequence.next_output - chunk.start
                    rows = {buffer: rows[buffer][first:] for buffer in op.buffers}
                case ops.Sample():
                    return self._multiply(rows[op.source], op.head)
                case _:
                    assert_never(op)
        raise ValueError("the program does not end by sampling")

    def _multiply(self, x: Floats, matrix: ops.Matrix) -> Floats:
        product = x @ self._read(*matrix.parts).T
        return product + self._read(*matrix.biases) if matrix.biases else product

    def _attend(self, op: ops.Attention, qkv: Floats, chunk: Chunk) -> Floats:
        kv = self._program.kv
        context = np.arange(chunk.end)
        positions = context[chunk.start :]
        heads = qkv.reshape(len(qkv), -1, kv.head_dim)
        queries, keys, values = np.split(heads, [op.query_heads, op.query_heads + kv.heads], axis=1)
        page, offset = np.divmod(context, self._block_size)
        slots = np.array(chunk.sequence.pages)[page] * self._block_size + offset
        stored = self._kv[op.kv_layer]
        stored[slots[positions]] = np.stack([_rotate(keys, positions, op.rotary), values], axis=1)

        group = op.query_heads // kv.heads
        keys, values = stored[slots].repeat(group, axis=2).transpose(1, 2, 0, 3)
        queries = _rotate(queries, positions, op.rotary).swapaxes(0, 1)
        scores = queries @ keys.swapaxes(1, 2) * op.scale
        scores[:, context > positions[:, None]] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended: Floats = weights / weights.sum(axis=-1, keepdims=True) @ values
        return attended.swapaxes(0, 1).reshape(len(qkv), -1)


def _rotate(heads: Floats, positions: NDArray[np.int_], rotary: ops.Rotary) -> Floats:
    pairs = len(rotary.frequencies)
    angles = positions.astype(np.float32)[:, None, None] * np.array(rotary.frequencies, np.float32)
    low, high, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)
