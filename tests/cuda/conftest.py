from dataclasses import replace

import numpy as np
import pytest
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It rewires triton.language at every call of a helper. Once a launch and module is enough."""
    rewire, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def rewire_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = rewire(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        with np.errstate(all="ignore"):  # Padding rows hold whatever was in their memory.
            launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", rewire_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    # It works out whether each sum overflows, and then looks only in debug mode.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
