"""Turns a program and its checkpoint into a native model with packed weights."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import assert_never

import numpy as np

from headway.backends.cpu import _native
from headway.models import ops
from headway.models.program import Program
from headway.weights.checkpoint import Checkpoint
from headway.weights.precision import Precision, precision_of


def lower(
    program: Program,
    checkpoint: Checkpoint,
    precisions: Mapping[ops.Matrix, Precision],
    instruction_set: str,
    threads: int,
    on_packed: Callable[[int], None],
) -> _native.Model:
    """`on_packed` is told the number of weights in each piece as it is done."""
    model = _native.Model(
        instruction_set, threads, program.kv_heads, program.head_dim, program.window
    )

    def floats(*tensors: ops.Tensor) -> list[float]:
        return list(checkpoint.floats(*tensors).ravel().tolist()) if tensors else []

    @cache
    def buffer(declared: ops.Buffer) -> int:
        return model.add_buffer(declared.width)

    @cache
    def rotary(declared: ops.Rotary) -> int:
        return model.add_rotary(declared.frequencies, declared.scale)

    @cache
    def packed(matrix: ops.Matrix) -> int:
        gated = matrix.role is ops.Role.GATE_UP
        outputs = matrix.outputs // 2 if gated else matrix.outputs
        index = model.add_matrix(outputs, matrix.inputs, _native.Format[precisions[matrix]], gated)
        row = 0
        for part in matrix.parts:
            for slab in checkpoint.slabs(part):
                stored = _native.Format[precision_of(slab.dtype)]
                model.pack(index, row % outputs, row >= outputs, slab.view(np.uint8), stored)
                row += len(slab)
                on_packed(slab.size)
        return index

    def linear(op: ops.Linear | ops.GatedLinear, epilogue: _native.Epilogue) -> None:
        bias = floats(*op.matrix.biases)
        model.linear(buffer(op.source), buffer(op.target), packed(op.matrix), bias, epilogue)

    for op in program.ops:
        match op:
            case ops.Embed():
                model.embed(packed(op.table), buffer(op.target), op.scale)
            case ops.RmsNorm():
                gain = floats(op.gain)
                model.norm(buffer(op.source), buffer(op.target), gain, op.epsilon, op.accumulate)
            case ops.Linear():
                linear(op, _native.Epilogue.add if op.accumulate else _native.Epilogue.store)
            case ops.GatedLinear():
                linear(op, _native.Epilogue[f"{op.activation}_gate"])
            case ops.Attention():
                model.attention(
                    buffer(op.source),
                    buffer(op.target),
                    op.sliding,
                    op.query_heads,
                    op.scale,
                    rotary(op.rotary),
                    op.gated,
                    floats(*op.gains[:1]),
                    floats(*op.gains[1:]),
                    op.epsilon,
                )
            case ops.Convolution():
                model.convolution(buffer(op.source), buffer(op.target), floats(op.weights))
            case ops.DeltaRule():
                model.delta_rule(
                    buffer(op.mixed),
                    buffer(op.projected),
                    buffer(op.target),
                    op.key_heads,
                    op.key_dim,
                    np.exp(floats(op.log_decay)).tolist(),
                    floats(op.step_bias),
                    floats(op.gain),
                    op.epsilon,
                )
            case ops.Experts():
                model.experts(
                    buffer(op.source),
                    buffer(op.scores),
                    buffer(ops.Buffer("an expert's rows", op.source.width)),
                    buffer(ops.Buffer("an expert's hidden", op.experts[0][1].inputs)),
                    buffer(op.target),
                    [packed(gate_up) for gate_up, _ in op.experts],
                    [packed(down) for _, down in op.experts],
                    op.active,
                    op.normalise,
                )
            case ops.SelectRows():
                model.select([buffer(each) for each in op.buffers])
            case ops.Sample():
                model.sample(buffer(op.source), packed(op.head))
            case _:
                assert_never(op)
    return model
