"""Writes down the calls that would reach the native module, for native/tests/replay.cpp."""

import enum
from itertools import count
from types import SimpleNamespace

import numpy as np

from headway.backends.cpu import _native


def spell(*values):
    return " ".join(map(_spell_one, values))


def _spell_one(value):
    match value:
        case enum.Enum():
            return str(value.value)
        case bool():
            return str(int(value))
        case np.ndarray():
            values = " ".join(map(str, value.ravel().tolist()))
            return spell(value.shape, value.size, values)
        case dict():
            fields = (spell(name, isinstance(each, str), each) for name, each in value.items())
            return spell(len(value), *fields)
        case list() | tuple() | bytes():
            return spell(len(value), *value)
    return str(value)


class Recorder:
    def __init__(self):
        self.lines = []
        self.weights = self
        self._matrices = count()
        self.module = SimpleNamespace(
            Format=_native.Format,
            Model=lambda instruction_set, threads: self,
            Runner=lambda model, *pool: self._begin("runner", *pool),
            StepInput=lambda *fields: SimpleNamespace(
                text=spell(*fields), add_images=self.add_images
            ),
            Sampling=spell,
        )

    def _begin(self, *values):
        self.lines.append(spell(*values))
        return self

    def step(self, step):
        self.lines.append(spell("step", step.text))
        return []

    def __getattr__(self, method):
        def record(*arguments):
            self.lines.append(spell(method, *arguments))
            return next(self._matrices) if method.endswith(("matrix", "stack")) else None

        return record
