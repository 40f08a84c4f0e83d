"""The real Codex and opencode, with no network but loopback."""

import re
import shutil

import pytest
from huggingface_hub import hf_hub_download

from headway.weights.source import find_model
from tests.support.checkpoints import write_checkpoint
from tests.support.guides import ROOT, only_loopback

MODEL = "HuggingFaceTB/SmolLM3-3B"


def write_stand_in(folder):
    """Random weights, with the model's own tokenizer and chat template."""
    write_checkpoint(folder, vocab_size=128256, max_position_embeddings=32768, eos_token_id=128012)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(hf_hub_download(MODEL, name), folder / name)
    return folder


@pytest.mark.slow
def test_each_agent_runs_a_command_and_reports_its_result(reader, real_models, tmp_path):
    if real_models:
        find_model(MODEL)
    else:
        reader.replacements = {
            MODEL: write_stand_in(tmp_path / "model"),
            "headway serve": f"PYTHONPATH={ROOT} python -m tests.support.scripted_agent serve",
        }
    with only_loopback() as reader.prefix:
        reader.follow("docs/guides/coding-agent.md")
    log = reader.servers[0][1].read_text()
    print(log)
    for command, route in (("codex exec", "responses"), ("opencode run", "messages")):
        after_the_tool = reader.output(command).partition("The launch code is tulip42.\n")[2]
        assert "tulip42" in after_the_tool
        turns = re.findall(rf'/v1/{route}" status=(\d+) .* prompt=(\d+) cached=(\d+)', log)
        assert len(turns) >= 2
        assert {status for status, _, _ in turns} == {"200"}
        assert int(turns[1][2]) >= int(turns[0][1]) - 32
