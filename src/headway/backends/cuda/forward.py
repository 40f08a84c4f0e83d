"""Runs a program's ops on the device. Nothing here waits for it, so a graph can capture it all."""

from functools import cache

import torch
from torch import Tensor

from headway.backends.cuda.inputs import Inputs
from headway.backends.cuda.kernels.attention import attend
from headway.backends.cuda.kernels.experts import group_by_expert, mix, route
from headway.backends.cuda.kernels.kv_store import rotate_and_store
from headway.backends.cuda.kernels.recurrent import DeltaInputs, convolve, delta_rule
from headway.backends.cuda.kernels.rowwise import gate, rms_norm
from headway.backends.cuda.state import State
from headway.backends.cuda.weights import Weights
from headway.backends.fusion import FusedAttention, FusedConvolution, FusedDeltaRule, GatedLinear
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

    def heads(self, view: ops.View) -> Tensor:
        """Rows × heads × dimensions, over the buffer's own memory."""
        whole = self[view.buffer]
        shape = len(whole), view.heads, view.head_dim
        strides = whole.stride(0), view.stride, 1
        return whole.as_strided(shape, strides, whole.storage_offset() + view.start)

    def put(self, buffer: ops.Buffer, rows: Tensor, accumulate: bool = False) -> None:
        if accumulate:
            self.values[buffer], self.addends[buffer] = self[buffer], rows
        else:
            self.values[buffer] = rows
            self.addends.pop(buffer, None)


def forward(weights: Weights, state: State, inputs: Inputs, given: Tensor | None) -> Tensor:
    """Returns what the output head is to multiply. Every row is kept, so that shapes are fixed."""
    rows, dtype = _Rows(), weights.dtype

    @cache
    def tabulate(frequencies: Tensor, scale: float) -> Tensor:
        angles = inputs.positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * scale

    def cos_sin(rotary: ops.Rotary | None) -> Tensor | None:
        return tabulate(weights.frequencies[id(rotary)], rotary.scale) if rotary else None

    def tasks_of(group: int) -> tuple[Tensor, Tensor, int]:
        return inputs.tasks[group], inputs.lists, inputs.block_tokens[group]

    for place, op in enumerate(weights.program.ops):
        matrices, tensors = weights.matrices[place], weights.tensors[place]
        match op:
            case ops.Embed():
                looked_up = matrices[0].look_up(inputs.tokens, dtype, op.scale)
                rows.put(op.target, looked_up, op.accumulate)
            case ops.AppendHidden():
                assert given is not None
                rows.put(op.target, torch.cat([rows[op.source].to(dtype), given], 1))
            case ops.RmsNorm():
                addend, source = rows.addends.pop(op.source, None), rows[op.source]
                normed = torch.empty_like(source, dtype=torch.float32 if op.accumulate else dtype)
                rms_norm(
                    source[:, None], tensors["gain"], op.epsilon, normed[:, None], addend=addend
                )
                rows.put(op.target, normed, op.accumulate)
            case ops.Linear():
                rows.put(op.target, matrices[0].times(rows[op.source].to(dtype)), op.accumulate)
            case GatedLinear():
                rows.put(op.target, matrices[0].gated(rows[op.source].to(dtype), op.activation))
            case ops.HeadNorm():
                heads = rows.heads(op.view)
                rms_norm(heads, tensors.get("gain"), op.epsilon, heads)
            case ops.Rotate():
                _rotate(rows.heads(op.view), cos_sin(op.rotary))
            case ops.Activate():
                gate(rows.heads(op.view), None, op.activation, rows.heads(op.view))
            case ops.Gate():
                values = rows.heads(op.values)
                gated = values.new_empty(values.shape, dtype=dtype)
                gate(rows.heads(op.gates), values, op.activation, gated)
                rows.put(op.target, gated.flatten(1))
            case ops.ScaleRows():
                values = rows[op.buffer][:, None]
                gate(rows[op.factors][:, None].expand_as(values), values, "identity", values)
            case ops.Scale():
                rows[op.buffer].mul_(tensors["factor"])
            case ops.ScaleByPosition():
                factors = 1 + op.strength * (inputs.positions // op.period).log1p()
                rows.heads(op.view).mul_(factors[:, None, None])
            case FusedAttention():
                group, kv = state.caches[place]
                queries = rotate_and_store(
                    rows.heads(op.queries).to(dtype),
                    rows.heads(op.keys).to(dtype),
                    rows.heads(op.values).to(dtype),
                    inputs.positions,
                    inputs.pages[group],
                    kv,
                    query_gain=tensors.get("query_gain"),
                    key_gain=tensors.get("key_gain"),
                    epsilon=op.epsilon or 0.0,
                    cos_sin=cos_sin(op.rotary),
                )
                attended = attend(
                    queries,
                    *tasks_of(group),
                    kv,
                    scale=op.scale,
                    window=op.window,
                    gates=rows.heads(op.gates) if op.gates else None,
                    sinks=tensors.get("sinks"),
                )
                rows.put(op.target, attended)
            case ops.SharedAttention():
                group, kv = state.caches[place]
                queries = rows.heads(op.queries).to(dtype)
                no_heads, written = queries[:, :0], (inputs.positions, inputs.pages[group], kv)
                queries = rotate_and_store(queries, no_heads, no_heads, *written)
                read = *tasks_of(group), kv
                rows.put(op.target, attend(queries, *read, scale=op.scale, window=op.shared.window))
            case FusedConvolution():
                where = inputs.chunks, inputs.lists, state.recurrent[place]
                source, taps = rows.heads(op.source)[:, 0], tensors["weights"]
                rows.put(op.target, convolve(source, taps, tensors.get("bias"), op.silu, *where))
            case FusedDeltaRule():
                where = inputs.chunks, inputs.lists, state.recurrent[place]
                views = op.queries, op.keys, op.values, op.betas, op.time_steps
                parts = DeltaInputs._make(map(rows.heads, views))
                output = delta_rule(parts, tensors["log_decay"], tensors["step_bias"], *where)
                if op.epsilon is not None:
                    heads, output = output, torch.empty_like(output, dtype=dtype)
                    gates = rows.heads(op.gates) if op.gates else None
                    rms_norm(heads, tensors["gain"], op.epsilon, output, gates=gates)
                rows.put(op.target, output.flatten(1))
            case ops.Route():
                extras = tensors.get("bias"), tensors.get("expert_scales")
                choices, shares = route(op, rows[op.scores], *extras)
                rows.put(op.choices, choices)
                rows.put(op.weights, shares)
            case ops.Experts():
                (gate_ups, downs), source = matrices, rows[op.source].to(dtype)
                routed = group_by_expert(rows[op.choices], inputs.real_rows, len(op.downs))
                from_rows = routed._replace(fanout=op.choices.width)
                results = downs.times(
                    gate_ups.gated(source, op.activation, from_rows), routed=routed
                )
                if not op.accumulate:
                    rows.put(op.target, torch.empty_like(source))
                # Not `rows[op.target]`, so that an addition goes on waiting for the next norm.
                mix(results, rows[op.weights], rows.values[op.target], op.accumulate)
            case ops.SelectRows():
                pass
            case ops.Sample():
                return rows[op.source].to(dtype)
            case _:
                raise NotImplementedError(type(op).__name__)
    raise ValueError("the program does not end by sampling")


def _rotate(heads: Tensor, cos_sin: Tensor | None) -> None:
    assert cos_sin is not None
    pairs = cos_sin.shape[1] // 2
    cos, sin = cos_sin[:, None, :pairs], cos_sin[:, None, pairs:]
    low, high = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    heads[..., : 2 * pairs] = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
