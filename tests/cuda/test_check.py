"""`headway check` on the GPU back end, and the comparison at its first start."""

import pytest

from headway.check import gpu
from headway.check.compare import Finding
from headway.config.options import Options
from headway.core.errors import OptionError
from headway.loader import check
from headway.loader.cuda import CudaBackend
from headway.loadtest import speed
from headway.models.families import build_program
from headway.weights.source import open_checkpoint
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.commands import as_json
from tests.support.faults import plant
from tests.support.gpu import cuda

pytestmark = [pytest.mark.triton, pytest.mark.slow]


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv(check.SKIP_VARIABLE)
    monkeypatch.setenv("HEADWAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_first_start_refuses_wrong_numbers_and_remembers_nothing(tiny, cache_folder, monkeypatch):
    plant(monkeypatch, CudaBackend, "rotation")
    with pytest.raises(OptionError, match=r"wrong numbers.*headway check"):
        cuda(tiny)
    assert not list(cache_folder.glob("*"))


def test_a_pass_is_remembered_until_something_changes(tiny, tmp_path, cache_folder, monkeypatch):
    compared = []
    right = [Finding("prompts", 0, 1, 0, 1)]
    monkeypatch.setattr(check, "compare_kernels", lambda *given: compared.append(given) or right)

    def compares(folder=tiny, **fields):
        before, options = len(compared), Options(device="cuda", **fields)
        checkpoint = open_checkpoint(folder)
        program = build_program(checkpoint.config)
        check.check_at_first_start(options, CudaBackend(options), program, checkpoint)
        return len(compared) > before

    assert [compares(), compares(), compares(max_num_seqs=7)] == [True, False, False]
    assert not compares(write_checkpoint(tmp_path / "deeper", num_hidden_layers=3))
    assert compares(write_checkpoint(tmp_path / "other", **FAMILIES["qwen3"]))
    assert compares(quantization="int8")
    monkeypatch.setattr(gpu, "_driver_version", lambda: "another")
    assert compares()
    monkeypatch.setenv("HEADWAY_CACHE_DIR", str(tiny / "config.json" / "not a folder"))
    assert [compares(), compares()] == [True, True]


def test_the_command_passes_and_measures_each_batch(tiny, monkeypatch):
    monkeypatch.setattr(speed, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(speed, "_STEPS_A_ROUND", 1)
    report = as_json("check", tiny, "--device", "cuda", "--max-num-seqs", 2)
    assert report["passed"] is True
    assert {"driver", "torch", "Triton"} <= report["setup"].keys()
    measured = [(e["work"], e["sequences"]) for e in report["speeds"] if e["share"] > 0]
    assert measured == [("prompt", 2), ("decode", 1), ("decode", 2)]
