"""Every kernel compiles ahead of time, with the arguments that real models' shapes give it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from headway.backends.cuda import kernels

pytestmark = [pytest.mark.triton, pytest.mark.slow]

# The least shared memory that a block can have on any card of the generation.
SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_for_each_generation(capability, tmp_path):
    card = capability, SHARED_BYTES[capability]
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_kernels", *map(str, card)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    shared = json.loads(printed)
    sources = "".join(file.read_text() for file in Path(kernels.__file__).parent.glob("*.py"))
    assert set(shared) == set(re.findall(r"^ +(\w+)\[\(.*\)\]\($", sources, re.MULTILINE))
    assert max(shared.values()) <= SHARED_BYTES[capability], shared
