"""Turns a program and its checkpoint into a native model with packed weights.

An op reaches the native code as its name and its fields, so nothing here is particular to one.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from headway.backends.cpu import _native
from headway.backends.cpu.grouping import group_ops
from headway.backends.cpu.packing import OnPacked, Packing
from headway.backends.refusal import refusal
from headway.core import cancellation
from headway.models import ops
from headway.models.state import KvGroup
from headway.weights.cache import WeightCache


def lower(
    packing: Packing,
    on_packed: OnPacked = lambda weights: None,
    cache: WeightCache | None = None,
) -> _native.Model:
    model, program, checkpoint = packing.model, packing.program, packing.checkpoint
    for group in program.cache_groups:
        if isinstance(group, KvGroup):
            state = group.state
            model.add_kv_group(state.heads, state.head_dim, state.vectors, state.window)
    indices = packing.fill(on_packed, cache)

    def flatten(name: str, value: object) -> Iterator[tuple[str, str | list[float]]]:
        """Spells a field as native/fields.h reads it."""
        match value:
            case None:
                pass
            case str():
                yield name, value
            case int() | float():
                yield name, [float(value)]
            case ops.Tensor():
                yield name, checkpoint.floats(value).ravel().tolist()
            case ops.Matrix():
                yield f"{name}.index", [float(indices[value])]
                if value.biases:
                    yield f"{name}.biases", checkpoint.floats(*value.biases).tolist()
            case tuple() if value and all(isinstance(item, int | float) for item in value):
                yield name, [float(item) for item in value]
            case tuple():
                for index, item in enumerate(value):
                    yield from flatten(f"{name}.{index}", item)
            case _:
                assert is_dataclass(value), name
                prefix = f"{name}." if name else ""
                for field in fields(value):
                    yield from flatten(prefix + field.name, getattr(value, field.name))

    for op, deferred in group_ops(program.ops):
        cancellation.checkpoint()
        values = dict(flatten("", op))
        if deferred:
            values["deferred"] = [1.0]
        try:
            model.add_op(type(op).__name__, values)
        except ValueError as error:
            raise refusal("cpu", op, str(error)) from error
    return model
