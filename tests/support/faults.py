"""Wrong kernels: a back end is given a program in which one kind of op has been changed."""

from dataclasses import replace

from headway.models import ops


def _slower_rotation(op):
    frequencies = tuple(0.9 * each for each in op.rotary.frequencies)
    return replace(op, rotary=replace(op.rotary, frequencies=frequencies))


def _swapped(first, second):
    return lambda op: replace(op, **{first: getattr(op, second), second: getattr(op, first)})


# Each has a family that it affects, the op, and the change.
FAULTS = {
    "attention's scale": ("llama", ops.Attention, lambda op: replace(op, scale=0.8 * op.scale)),
    "rotation": ("llama", ops.Rotate, _slower_rotation),
    "activation": ("llama", ops.Gate, lambda op: replace(op, activation="sigmoid")),
    "sinks": ("gpt-oss experts", ops.Attention, lambda op: replace(op, sinks=None)),
    "expert's weights": ("experts", ops.Route, lambda op: replace(op, normalise=False)),
    "choice of experts": ("glm experts", ops.Route, lambda op: replace(op, bias=None)),
    "delta rule": ("qwen3.5", ops.DeltaRule, _swapped("betas", "time_steps")),
    "scan": ("nemotron-h", ops.SelectiveScan, _swapped("queries", "keys")),
    "shared keys": ("small gemma4", ops.SharedAttention, lambda op: replace(op, scale=0.3)),
    "soft cap": ("gemma4", ops.Sample, lambda op: replace(op, soft_cap=0.0)),
}


def plant(monkeypatch, backend, fault):
    _, kind, change = FAULTS[fault]
    prepare = backend.prepare

    def prepare_wrongly(self, program, *others):
        changed = tuple(change(op) if isinstance(op, kind) else op for op in program.ops)
        return prepare(self, replace(program, ops=changed), *others)

    monkeypatch.setattr(backend, "prepare", prepare_wrongly)
