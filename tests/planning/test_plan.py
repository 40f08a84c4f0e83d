"""`headway plan` and `headway calibrate`."""

import json
import random
import shlex
import shutil
from pathlib import Path

import pytest

from headway.loadtest.fit import fit_steps
from headway.scheduler.cost import Work
from headway.simulator.noise import Noise
from tests.support.checkpoints import edit_json
from tests.support.commands import as_json, printed, refusal

PROFILE = Path(__file__).with_name("profile-v1.json")
TABLE = "batch_size,latency_ms\n8,15.0\n32,25.0\n64,45.0\n128,90.0\n"
LOAD = ["--prompt-tokens", 16, "--reply-tokens", 48]
PLAN = ["plan", "made-up", "--profile", PROFILE, *LOAD, "--itl-budget-ms", 40]


@pytest.mark.parametrize(
    ("capacity", "budget", "expected"),
    [(100, 30, (32, "latency")), (20, 30, (20, "memory")), (100, 10, (0, "latency"))],
)
@pytest.mark.parametrize("text", [TABLE, TABLE.replace(",", ";").replace(".", ",").title()])
def test_the_smaller_of_the_latency_and_memory_limits(tmp_path, text, capacity, budget, expected):
    (tmp_path / "table.csv").write_text(text)
    flags = ["--table", tmp_path / "table.csv", "--capacity", capacity, "--itl-budget-ms", budget]
    result = as_json("plan", *flags)
    assert (result["batch_size"], result["binding"]) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (20, "latency")),
        (["--kv-cache-size", 6 * 64_000], (6, "memory")),
        (["--max-num-seqs", 3], (3, "slots")),
        (["--max-num-seqs", 3, "--max-queue", 1], (3, "queue")),
        (["--itl-budget-ms", 5], (0, "latency")),
    ],
)
def test_each_limit_can_bind(flags, expected, short_trials):
    result = as_json(*PLAN, "--ttft-budget-ms", 2000, *flags)
    assert (result["batch_size"], result["binding"]) == expected


@pytest.mark.slow
def test_the_rate_is_below_saturation_and_the_replicas_cover_the_load():
    result = as_json(*PLAN, "--ttft-budget-ms", 500, "--rate", 100)
    low, high = result["rate_interval"]
    saturation = 1 / (63 * 0.001 + 48 * 0.010 / 20)
    assert 0.6 * saturation < low <= result["rate_req_s"] <= high < 1.06 * saturation
    serving = "--quantization int8 --itl-budget-ms 40 --ttft-budget-ms 500"
    assert result["serve_command"] == f"headway serve made-up {serving}"
    at_low = ["simulate", "--profile", PROFILE, *LOAD, *serving.split(), "--requests", 1000]
    fleet = [*at_low, "--requests", 3000, "--rate", 100, "--replicas"]
    assert as_json(*fleet, result["replicas"])["slo_attainment"] >= 0.9
    assert as_json(*fleet, result["replicas_interval"][0] - 1)["slo_attainment"] < 0.9
    assert as_json(*at_low, "--rate", low)["slo_attainment"] > 0.85
    assert as_json(*at_low, "--rate", 1.3 * high)["slo_attainment"] < 0.85


def test_the_fit_recovers_a_known_machine_and_reports_its_noise():
    rng, steps = random.Random(0), []
    for _ in range(3000):
        rows, start = rng.choice([1, 2, 4, 12, 40]), rng.randrange(2000)
        work = Work(rows, rows, rows * rng.randrange(50, 900))
        work = work.plus_chunk(start, start + rng.choice([1, 1, 50, 300]), 0)
        seconds = 0.01 + 8e-4 * max(0, work.tokens - 12) + 2e-6 * work.context + 3e-7 * work.pairs
        steps.append({**work._asdict(), "seconds": seconds * rng.uniform(0.8, 1.2)})
    fit = fit_steps(steps)
    terms = fit["step_seconds"]
    found = (terms.step, terms.token + terms.token_past_knee, terms.context, terms.pair)
    assert (fit["knee"], found) == (12, pytest.approx((0.01, 8e-4, 2e-6, 3e-7), rel=0.1))
    assert fit["error"].median == pytest.approx(0.1, abs=0.015)


def test_a_pause_that_doubles_a_short_step_is_not_replayed_on_a_long_one():
    rng, steps = random.Random(0), []
    for _ in range(2000):
        work = Work().plus_chunk(0, rng.choice([1, 1, 1, 2, 400]), 1)
        pause = 0.01 * (rng.random() < 0.1)
        steps.append({**work._asdict(), "seconds": 0.005 + 5e-4 * work.tokens + pause})
    fit = fit_steps(steps)
    noise = Noise(fit["noise"], fit["longer_noise"])
    assert max(noise.take(0.006) for _ in range(200)) > 2
    assert 1.02 < max(noise.take(0.2) for _ in range(200)) < 1.1


@pytest.mark.slow
def test_calibrate_then_plan_then_verify_on_a_real_server(tiny, tmp_path, short_trials):
    profile = tmp_path / "profile.json"
    fitted = as_json("calibrate", tiny, "-o", profile, "--seconds", 4, "--quantization", "int8")
    assert fitted["error"]["steps"] > 0
    assert json.loads(profile.read_text()).keys() >= json.loads(PROFILE.read_text()).keys()
    budgets = ["--itl-budget-ms", 5000, "--ttft-budget-ms", 50_000, "--max-num-seqs", 8]
    result = as_json("plan", tiny, "--profile", profile, *LOAD, *budgets, "--verify")
    assert shlex.split(result["serve_command"])[2:5] == [str(tiny), "--quantization", "int8"]
    assert (result["verification"]["completed"], result["verification"]["held"]) == (200, True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"version": 3}, "has version 3"),
        ({"format": None}, "is not a profile"),
        ({"noise": [-1]}, "noise"),
        ({"step_seconds": {}}, "step_seconds.step"),
    ],
)
def test_a_wrong_profile_is_explained(tmp_path, changes, named):
    edit_json(path := Path(shutil.copy(PROFILE, tmp_path)), **changes)
    assert named in refusal("simulate", "--profile", path)


def test_flags_that_contradict_or_would_lose_work_are_refused(tmp_path, short_trials):
    assert "calibrate again" in refusal(*PLAN, "--quantization", "int4")
    assert "overwritten" in refusal(*PLAN, "--html", PROFILE)
    assert "cannot write" in refusal("calibrate", "made-up", "-o", tmp_path / "absent/profile")
    assert "--capacity" in refusal("plan", "--table", PROFILE, "--itl-budget-ms", 5)
    assert "latency (reached first)" in printed(*PLAN)
