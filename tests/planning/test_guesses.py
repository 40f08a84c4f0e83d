"""Where `simulate` and `plan` get an acceptance rate, and what they make of it."""

import json

import pytest

from headway.loadtest.client import Endpoint
from headway.loadtest.real_text import measured_guesses, send_real_text
from headway.workloads.guessing import Guessing
from headway.workloads.options import WorkloadOptions, make_workload
from tests.support.checkpoints import SMOL, SMOL_360M
from tests.support.commands import as_json, refusal
from tests.support.guesses import make_rows_free

ONE_USER = ["--concurrency", 1, "--requests", 10, "--prompt-tokens", 1, "--reply-tokens", 200]
# As version 2 was first written. Rows are free, so that a reply's steps follow from the rate alone.
PROFILE = {
    "format": "headway-profile",
    "version": 2,
    "model": "any",
    "machine": "any",
    "device": "auto",
    "enforce_eager": False,
    "quantization": "int8",
    "kv_cache_dtype": "auto",
    "threads": None,
    "draft_model": None,
    "max_context": 8192,
    "pool_bytes": 2**30,
    "state_bytes": {"full_per_token": 1024, "sliding_per_token": 0, "window": 0, "recurrent": 0},
    "knee": 12,
    "routed_share": 0.0,
    "step_seconds": {
        "step": 0.02,
        "token_past_knee": 0.002,
        **dict.fromkeys(["token", "output", "context", "pair", "all_experts"], 0.0),
    },
    "between_steps": 0.0,
    "between_steps_per_sequence": 0.0,
    "request_seconds": 0.0,
    "speed_spread": 0.05,
    "guesses": {"acceptance": 0.5, "coverage": 1.0, "seconds": 0.0},
    "error": {"steps": 100, "median": 0.02, "p90": 0.1},
    "noise": [1.0],
}


@pytest.fixture
def profile(tmp_path):
    (tmp_path / "profile.json").write_text(json.dumps(PROFILE))
    return tmp_path / "profile.json"


def tokens_a_step(*flags):
    result = as_json("simulate", *flags)
    return result["output_tok_s"] * result["duration_s"] / result["steps"]


def with_eight_guesses(acceptance):
    return pytest.approx(sum(acceptance**kept for kept in range(9)), rel=0.08)


def write_trace(path, guesses):
    request = {"type": "request", "finish": "length", "priority": 0, "cached_tokens": 0}
    request |= {"prompt_tokens": 1, "output_tokens": 201, "guesses": guesses}
    lines = [
        {"type": "header", "version": 1},
        *(request | {"arrived_at": 9 * n} for n in range(20)),
    ]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_the_flag_comes_before_a_trace_and_a_trace_before_the_profile(profile, tmp_path):
    assert tokens_a_step("--profile", profile, *ONE_USER) == with_eight_guesses(0.5)
    assert tokens_a_step("--profile", profile, *ONE_USER, "--no-speculation") == pytest.approx(1)
    counts = {"drafts": 50, "guessed": 400, "kept": 150, "missed": 50}
    traced = ["--profile", profile, "--workload", write_trace(tmp_path / "trace", counts)]
    assert tokens_a_step(*traced) == with_eight_guesses(0.75)
    assert tokens_a_step(*traced, "--acceptance-rate", 0.25) == with_eight_guesses(0.25)


def test_a_trace_also_says_how_many_steps_had_a_guess(tmp_path):
    trace = write_trace(tmp_path / "trace", {"drafts": 45, "guessed": 90, "kept": 20, "missed": 30})
    assert make_workload(WorkloadOptions(workload=trace)).guessing == Guessing(0.4, 0.25)
    write_trace(trace, {"drafts": 45, "guessed": 90, "kept": -1, "missed": 30})
    assert "line 2: guesses: kept" in refusal("simulate", "--profile", "unit", "--workload", trace)


@pytest.mark.slow
def test_a_plan_counts_the_capacity_that_guesses_add(profile):
    def plan(*flags):
        load = [
            "--prompt-tokens",
            1,
            "--reply-tokens",
            30,
            "--itl-budget-ms",
            100,
            "--max-num-seqs",
            2,
        ]
        return as_json("plan", "any", "--profile", profile, *load, *flags)

    plain, guessing = plan("--no-speculation"), plan("--acceptance-rate", 0.8)
    assert guessing["rate_req_s"] > 2 * plain["rate_req_s"]


def test_a_gpu_takes_an_acceptance_rate_too():
    def steps(*flags):
        return as_json("simulate", "--profile", "h100", "--model", SMOL, *ONE_USER, *flags)["steps"]

    assert steps("--acceptance-rate", 0.8) < steps() / 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--profile", "unit", "--acceptance-rate", 0.5, "--no-speculation"], "needs speculation"),
        (["--profile", "unit", "--draft-model", SMOL], "needs a profile"),
    ],
)
def test_a_rate_that_cannot_apply_is_refused(flags, cause):
    assert cause in refusal("simulate", *flags)


@pytest.mark.slow
def test_calibration_measures_a_draft_on_real_text(serve, tmp_path):
    trace = tmp_path / "trace"
    server = serve(
        SMOL_360M, speculation=True, draft_model=SMOL, trace=trace, kv_cache_size="64MiB"
    )
    make_rows_free(server.model.engine)
    send_real_text(Endpoint(f"127.0.0.1:{server.port}"), seconds=0)
    guesses = measured_guesses([json.loads(line) for line in trace.read_text().splitlines()])
    assert 0.3 < guesses.acceptance < 1
    assert guesses.coverage > 0.8
    assert guesses.seconds > 0
