"""Capture, replay and timing, which only a GPU can do."""

from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.commands import as_json, printed
from tests.support.engines import engine_of, random_prompt
from tests.support.gpu import SCORED, count_replays, cuda, mean_error

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen3.5", "experts"])
def test_replays_follow_a_batch_as_it_shrinks_and_its_pages_as_they_grow(tmp_path, name):
    folder = write_checkpoint(tmp_path, **FAMILIES[name])
    llm = cuda(folder, max_num_seqs=24)
    replayed = count_replays(llm)
    prompts = [random_prompt(7 * i + 1) for i in range(19)]
    params = [replace(SCORED, max_tokens=40 + 9 * i) for i in range(19)]
    assert mean_error(folder, llm.generate(prompts, params), "reply") < 0.03
    assert set(replayed) == {1, 2, 4, 8, 16, 24}


def test_a_replay_gives_what_eager_mode_gives(tiny):
    (graph,), (eager,) = (
        cuda(tiny, enforce_eager=eager).generate(random_prompt(40), SCORED)
        for eager in (False, True)
    )
    assert graph.outputs[0].token_ids == eager.outputs[0].token_ids


def test_serving_takes_no_more_memory_than_the_trial_did(tiny):
    llm = cuda(tiny)
    before = torch.cuda.memory_reserved()
    llm.generate([random_prompt(300, seed) for seed in range(20)], SCORED)
    assert engine_of(llm).executor.graphs.replays
    assert torch.cuda.memory_reserved() - before < 64 * 2**20


def test_calibration_records_the_device_for_the_plan(tiny, tmp_path):
    profile = tmp_path / "profile.json"
    printed("calibrate", tiny, "--device", "cuda", "--seconds", 10, "-o", profile)
    budgets = ["--ttft-budget-ms", 60_000, "--itl-budget-ms", 10_000]
    lengths = ["--prompt-tokens", 4, "--reply-tokens", 4]
    plan = as_json("plan", tiny, "--profile", profile, *budgets, *lengths)
    assert "--device cuda" in plan["serve_command"]
