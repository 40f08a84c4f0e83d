"""What `--device cuda` says when it cannot run, and the planner on top of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headway.core.errors import OptionError
from tests.planning.test_plan import LOAD, PROFILE
from tests.support.checkpoints import edit_json
from tests.support.commands import as_json
from tests.support.gpu import cuda


@pytest.mark.parametrize("missing", ["torch", "triton", "a GPU"])
def test_it_says_what_to_install(tiny, missing):
    script = f"import sys; sys.modules[{missing!r}] = None; import headway.__main__"
    result = subprocess.run(
        [sys.executable, "-c", script, "serve", tiny, "--device", "cuda"],
        env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode and "Traceback" not in result.stderr
    assert 'pip install ".[cuda]"' in result.stderr or "nvidia-smi" in result.stderr


def test_what_it_lacks_is_refused_by_name(tiny):
    with pytest.raises(OptionError, match="int4: it is not supported with --device cuda"):
        cuda(tiny, quantization="int4")


def test_a_plan_from_a_profile_keeps_to_the_device(tmp_path):
    edit_json(profile := Path(shutil.copy(PROFILE, tmp_path)), device="cuda")
    plan = as_json("plan", "made-up", "--profile", profile, *LOAD, "--itl-budget-ms", 40)
    assert "--device cuda" in plan["serve_command"]
