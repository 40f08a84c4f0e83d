"""`size`, `calibrate` and `plan` for encoders, and for models that share a process."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support.commands import as_json, printed, refusal

PROFILE = Path(__file__).with_name("profile-v1.json")
LOAD = ["--prompt-tokens", 16, "--reply-tokens", 48, "--itl-budget-ms", 40]
PLAN = ["plan", "made-up", "--profile", PROFILE, *LOAD]


@pytest.fixture(scope="module")
def calibrated(embedder, tmp_path_factory):
    file = tmp_path_factory.mktemp("calibrated") / "embedder.json"
    assert "a second, in bulk" in printed("calibrate", embedder, "-o", file, "--seconds", 4)
    return file


@pytest.fixture
def one_ms_a_token(calibrated, tmp_path):
    fields = json.loads(calibrated.read_text())
    terms = dict.fromkeys(fields["step_seconds"], 0) | {"token": 0.001}
    fields |= {"model": "search", "step_seconds": terms, "request_seconds": 0}
    (tmp_path / "search.json").write_text(json.dumps(fields))
    return tmp_path / "search.json"


def test_size_counts_what_the_server_counts(application, tiny, embedder, reranker):
    sized = as_json("size", tiny, embedder, reranker, "--memory", "4GiB")
    assert sized["fits"]
    for model, name in zip(sized["models"], application.models.by_name, strict=True):
        needs = application.models.resident(name).needs
        assert model["task"] == application.models.by_name[name].task
        assert model["working_bytes"] == needs.working
        # The kernels pad these awkward widths.
        assert 0.6 * needs.weights < model["weight_bytes"] <= needs.weights
    tight = ["--reserve", 0, "--memory", sized["least_bytes"] - 1]
    assert "take turns" in printed("size", tiny, embedder, reranker, *tight)
    assert as_json("size", embedder)["models"] == sized["models"][1:2]
    assert "--users is for one model" in refusal("size", tiny, embedder, "--users", 2)


def test_an_encoders_capacity_follows_from_its_profile(embedder, calibrated, one_ms_a_token):
    assert json.loads(calibrated.read_text())["max_context"] == 200
    flags = ["--profile", one_ms_a_token, "--prompt-tokens", 100, "--rate", 30]
    plan = as_json("plan", embedder, *flags)
    assert (plan["inputs_per_second"], plan["replicas"]) == (pytest.approx(10), 4)
    assert "cannot be simulated" in refusal("simulate", "--profile", calibrated)


def test_other_models_take_their_share_of_a_replica(one_ms_a_token, short_trials):
    alone, shared = as_json(*PLAN), as_json(*PLAN, "--beside", f"{one_ms_a_token},4,100")
    assert [each["time"] for each in shared["beside"]] == [pytest.approx(0.4)]
    assert 0 < shared["rate_req_s"] < 0.7 * alone["rate_req_s"]
    assert shlex.split(shared["serve_command"])[2:4] == ["made-up", "search"]
    (other,) = as_json(*PLAN, "--beside", f"{PROFILE},0.1,16,48")["beside"]
    assert 0 < other["time"] < 0.2
    assert other["memory"] == 64_000


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ("11,100", "110% of the device's time"),
        ("1,201", "takes 200 tokens"),
        ("1,100,5", "only for a model that generates"),
        ("nan,100", "MODEL,RATE,PROMPT"),
        ("1", "MODEL,RATE,PROMPT"),
    ],
)
def test_a_load_beside_that_cannot_be_is_refused(one_ms_a_token, load, message):
    assert message in refusal(*PLAN, "--beside", f"{one_ms_a_token},{load}")
