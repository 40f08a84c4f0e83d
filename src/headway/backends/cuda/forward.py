"""Runs a program's ops on the device. Nothing here waits for it, so a graph can capture it all."""

from functools import cache
from typing import assert_never

import torch
from torch import Tensor

from headway.backends.cuda.inputs import Inputs
from headway.backends.cuda.kernels.attention import attend
from headway.backends.cuda.kernels.kv_store import rotate_and_store
from headway.backends.cuda.kernels.recurrent import convolve, delta_rule
from headway.backends.cuda.kernels.rowwise import gated_activation, rms_norm
from headway.backends.cuda.state import State
from headway.backends.cuda.weights import Matrices, Weights
from headway.models import ops


class _Rows:
    """A step's buffers. An addition waits for the next norm, which does it in the same pass."""

    def __init__(self) -> None:
        self.values: dict[ops.Buffer, Tensor] = {}
        self.addends: dict[ops.Buffer, Tensor] = {}

    def __getitem__(self, buffer: ops.Buffer) -> Tensor:
        if buffer in self.addends:
            self.values[buffer] += self.addends.pop(buffer)
        return self.values[buffer]

    def put(self, buffer: ops.Buffer, rows: Tensor, accumulate: bool = False) -> None:
        if accumulate:
            self.values[buffer], self.addends[buffer] = self[buffer], rows
        else:
            self.values[buffer] = rows


def forward(weights: Weights, state: State, inputs: Inputs) -> Tensor:
    """Returns what the output head is to multiply: a row for each output."""
    rows, dtype = _Rows(), weights.dtype

    @cache
    def turns(frequencies: Tensor, scale: float) -> Tensor:
        angles = inputs.positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * scale

    for place, op in enumerate(weights.program.ops):
        matrices, vector = weights.of[place], weights.vectors[place]
        match op:
            case ops.Embed():
                rows.put(op.target, matrices[0].look_up(inputs.tokens) * op.scale)
            case ops.RmsNorm():
                assert vector is not None
                addend, source = rows.addends.pop(op.source, None), rows[op.source]
                wanted = torch.float32 if op.accumulate else dtype
                normed = rms_norm(source, vector, op.epsilon, wanted, addend=addend)
                rows.put(op.target, normed, op.accumulate)
            case ops.Linear():
                rows.put(op.target, matrices[0].times(rows[op.source]), op.accumulate)
            case ops.GatedLinear():
                both = matrices[0].times(rows[op.source])
                rows.put(op.target, gated_activation(both, op.activation))
            case ops.Attention():
                qkv, kv, window = rows[op.source], state.cache(place), weights.program.window
                turn = turns(weights.frequencies[id(op.rotary)], op.rotary.scale)
                pages = inputs.window_pages if op.sliding else inputs.pages
                queries = rotate_and_store(op, qkv, vector, turn, inputs.positions, pages, kv)
                rows.put(
                    op.target, attend(op, qkv, queries, inputs.blocks, inputs.tables, kv, window)
                )
            case ops.Convolution():
                assert vector is not None
                where = inputs.chunks, inputs.saves, state.slots(place)
                rows.put(op.target, convolve(rows[op.source], vector, *where))
            case ops.DeltaRule():
                assert vector is not None
                (dim,), projected = op.gain.shape, rows[op.projected]
                where = inputs.chunks, inputs.saves, state.slots(place)
                recalled = delta_rule(op, rows[op.mixed], projected, vector[dim:], *where)
                gates = projected[:, op.mixed.width :]
                rows.put(
                    op.target, rms_norm(recalled, vector[:dim], op.epsilon, dtype, gates=gates)
                )
            case ops.Experts():
                rows.put(op.target, _mix(op, rows[op.source], rows[op.scores], *matrices), True)
            case ops.SelectRows():
                if not len(inputs.outputs):
                    return rows[op.buffers[0]][:0]
                for buffer in op.buffers if len(inputs.outputs) < len(inputs.tokens) else ():
                    rows.put(buffer, rows[buffer].index_select(0, inputs.outputs))
            case ops.Sample():
                return rows[op.source]
            case _:
                assert_never(op)
    raise ValueError("the program does not end by sampling")


def _mix(op: ops.Experts, x: Tensor, scores: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
    """Sorts the rows by expert, so that shapes never depend on the routing."""
    shares, chosen = scores.float().softmax(1).topk(op.active)
    if op.normalise:
        shares /= shares.sum(1, keepdim=True)
    experts, order = chosen.flatten().sort()
    numbers = torch.arange(len(op.experts) + 1, device=x.device)
    starts = torch.searchsorted(experts, numbers, out_int32=True)
    hidden = gated_activation(gate_up.times(x.index_select(0, order // op.active), starts))
    results = down.times(hidden, starts)
    in_order = torch.empty_like(results).index_copy_(0, order, results)
    return (in_order.view(len(x), op.active, -1) * shares[:, :, None]).sum(1)
