"""`headway check`."""

import pytest
from typer.testing import CliRunner

from headway.backends.cpu import _native
from headway.cli.main import app
from headway.core.step import StepInput
from headway.loader.cpu import CpuBackend
from headway.loadtest import speed
from tests.support.commands import as_json, printed, refusal
from tests.support.faults import plant
from tests.support.overlap import Launching
from tests.support.servers import strict_json


@pytest.fixture
def known_machine(monkeypatch):
    """Its bandwidth stops growing at two threads, and every step takes a millisecond."""

    def measure(instruction_set, threads):
        threads = threads if isinstance(threads, int) else len(threads)
        return [1e9 * min(threads, 2), 4e9 * threads, 2e9 * threads]

    monkeypatch.setattr(_native, "measure_hardware", measure)
    monkeypatch.setattr(speed, "_least_seconds", lambda executor, step: executor.run(step) and 1e-3)


@pytest.mark.usefixtures("known_machine")
def test_each_figure_is_a_share_of_its_limit(tiny):
    report = as_json("check", tiny, "--device", "cpu", "--threads", 3, "--quantization", "int8")
    assert report["passed"] is True
    assert [each["passed"] for each in report["kernels"]] == [True] * 4
    limits = [(e["threads"], e["bandwidth_share"], e["arithmetic_share"]) for e in report["limits"]]
    assert limits == [(1, 1, 1), (2, 1, 1), (3, pytest.approx(2 / 3), 1)]
    assert report["limits"][0]["operations_per_second"] == 4e9
    prompts, decodes = report["speeds"][::2], report["speeds"][1::2]
    assert {(e["tokens_per_second"], e["limit"]) for e in prompts} == {(128_000, "arithmetic")}
    assert {(e["tokens_per_second"], e["limit"]) for e in decodes} == {(1000, "bandwidth")}
    assert [each["share"] / decodes[0]["share"] for each in decodes] == pytest.approx([1, 0.5, 0.5])


@pytest.mark.usefixtures("known_machine")
def test_the_report_names_the_model_and_no_folder_above_it(tiny, tmp_path):
    page = tmp_path / "report.html"
    report = printed("check", tiny, "--device", "cpu", "--threads", 1, "--html", page)
    for text in (report, page.read_text()):
        assert f"{tiny.name}: the kernels match the reference" in text
        assert "tokens/s" in text
        assert tiny.parent.name not in text


@pytest.mark.slow
def test_it_measures_this_machine(tiny):
    report = as_json("check", tiny, "--device", "cpu", "--threads", 1)
    assert report["limits"][0]["bytes_per_second"] > 0
    assert [each["work"] for each in report["speeds"] if each["share"] > 0] == ["prompt", "decode"]


def test_wrong_numbers_exit_with_1(tiny, monkeypatch):
    plant(monkeypatch, CpuBackend, "rotation")
    result = CliRunner().invoke(app, ["check", str(tiny), "--device", "cpu", "--json"])
    assert result.exit_code == 1
    assert strict_json(result.stdout)["passed"] is False


def test_bad_input_is_named(tiny, tmp_path):
    assert "config.json" in refusal("check", tmp_path)
    assert "--block-size" in refusal("check", tiny, "--device", "cpu", "--block-size", 3)


def test_steps_are_timed_with_overlap_where_the_engine_has_it():
    class Idle:
        def run(self, step):
            return []

    executor = Launching(Idle())
    assert speed._run_a_round(executor, StepInput()) == executor.launched
    assert executor.overlapped == executor.launched - 1 > 0
