"""The whole engine on the cuda executor, against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headway import SamplingParams
from headway.backends.cuda.device import Device
from tests.support.accuracy import EVERY_EXPERT
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.commands import as_json
from tests.support.engines import engine_of, random_prompt
from tests.support.gguf_blocks import write_mixed_gguf
from tests.support.gpu import SCORED, SMALL_HYBRID, count_replays, cuda, mean_error
from tests.support.programs import EDITS, edit_programs, vary_attention

pytestmark = [pytest.mark.triton, pytest.mark.slow]

EARLY_GROWTH = FAMILIES["ministral3"]["rope_parameters"] | {"original_max_position_embeddings": 16}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    **{name: FAMILIES[name] for name in ("mistral", "qwen2", "qwen3", "experts", "gemma3")},
    "ministral3": FAMILIES["ministral3"] | {"rope_parameters": EARLY_GROWTH},
    **{name: FAMILIES[name] for name in ("lfm2", "lfm2 experts", "gpt-oss experts")},
    **{name: FAMILIES[name] for name in ("gemma4", "small gemma4", "gemma4 experts")},
    "qwen3.5": SMALL_HYBRID,
    "qwen3.5 experts": FAMILIES["qwen3.5 experts"]
    | {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
}
# Three rows are padded to four. The last prompt outlasts a window and a share of attention.
PROMPTS = [random_prompt(length) for length in (1, 15, 170)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_checkpoint(tmp_path_factory.mktemp("family"), **fields)
        for name, fields in MODELS.items()
    }


@pytest.mark.parametrize("name", MODELS)
def test_every_family_in_ragged_chunks_and_padded_decode_steps(folders, name):
    llm = cuda(folders[name])
    replayed = count_replays(llm)
    results = llm.generate(PROMPTS, replace(SCORED, prompt_logprobs=0))
    assert mean_error(folders[name], results, "prompt") < 0.03
    assert mean_error(folders[name], results, "reply") < 0.03
    assert 4 in replayed


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("qwen3.5", ["rotation before the norms", "the gate before the norm", "other activations"]),
        ("qwen3.5", ["no rotation", "no activations"]),
        ("experts", ["keys as values", "experts with gelu"]),
    ],
)
def test_ops_that_are_not_fused(folders, monkeypatch, name, edits):
    for edit in edits:
        edit_programs(monkeypatch, EDITS[edit][1])
    results = cuda(folders[name], max_num_seqs=1, max_num_batched_tokens=16).generate(
        random_prompt(20), replace(SCORED, prompt_logprobs=0, max_tokens=4)
    )
    assert mean_error(folders[name], results, "prompt") < 0.03
    assert mean_error(folders[name], results, "reply") < 0.03


def test_three_head_sizes_and_two_windows_share_the_arena(folders, monkeypatch):
    edit_programs(monkeypatch, vary_attention)
    llm = cuda(folders["gemma3"], max_num_seqs=2, max_num_batched_tokens=40)
    replayed = count_replays(llm)
    params = replace(SCORED, prompt_logprobs=0, max_tokens=4)
    results = llm.generate([random_prompt(70), random_prompt(9)], params)
    assert mean_error(folders["gemma3"], results, "prompt") < 0.03
    assert mean_error(folders["gemma3"], results, "reply") < 0.03
    assert replayed


@pytest.mark.parametrize("fields", [MODELS["llama"], EVERY_EXPERT], ids=["llama", "experts"])
def test_int8_weights_stay_in_8_bits(tmp_path, fields):
    folder = write_checkpoint(tmp_path, **fields)
    llm, wide = (cuda(folder, quantization=q, enforce_eager=True) for q in ("int8", "none"))
    assert llm._model.weight_bytes < 0.6 * wide._model.weight_bytes
    results = llm.generate(random_prompt(70), replace(SCORED, prompt_logprobs=0, max_tokens=4))
    assert mean_error(folder, results, "prompt") < 0.05
    assert mean_error(folder, results, "reply") < 0.05


@pytest.mark.parametrize(("name", "head_dim"), [("qwen3", 64), ("small gemma4", 96)])
def test_an_8_bit_cache_with_outliers_among_its_keys(tmp_path, name, head_dim):
    folder = write_checkpoint(tmp_path, **FAMILIES[name] | {"head_dim": head_dim})
    tensors = load_file(file := folder / "model.safetensors")
    # Scores stay as they were, since these channels turn together.
    for key, gain in tensors.items():
        if key.endswith(("q_norm.weight", "k_norm.weight")):
            gain[:: len(gain) // 2] *= 8 if "k_norm" in key else 1 / 8
    save_file(tensors, file, {"format": "pt"})
    llm = cuda(folder, kv_cache_dtype="int8", enforce_eager=True)
    results = llm.generate(random_prompt(70), replace(SCORED, prompt_logprobs=0, max_tokens=3))
    assert mean_error(folder, results, "prompt") < 0.04
    assert mean_error(folder, results, "reply") < 0.05
    # A page of one layer: 16 tokens' keys and values, for two heads, each with a scale.
    assert engine_of(llm).executor._state._arena[0].nbytes == 16 * 2 * 2 * (head_dim + 4)


def test_a_gguf_file_whose_every_product_mixes_types_keeps_its_size(tmp_path):
    file = write_mixed_gguf(tmp_path)
    llm = cuda(file, enforce_eager=True)
    results = llm.generate(random_prompt(30), replace(SCORED, prompt_logprobs=0, max_tokens=3))
    assert mean_error(file, results, "prompt") < 0.03
    assert llm._model.weight_bytes < 1.05 * file.stat().st_size
    assert as_json("size", file, "--hardware", "l4")["weight_bytes"] == llm._model.weight_bytes


def test_a_card_without_bf16_uses_fp16_and_eager_mode_records_nothing(folders, monkeypatch):
    monkeypatch.setattr(Device, "has_bf16", False)
    llm = cuda(folders["qwen3.5"], enforce_eager=True)
    executor = engine_of(llm).executor
    assert (executor._weights.dtype, executor.graphs.replays) == (torch.float16, {})
    assert mean_error(folders["qwen3.5"], llm.generate(PROMPTS[:2], SCORED), "reply") < 0.005


@pytest.mark.parametrize(("name", "pool"), [("gemma3", "90KB"), ("qwen3.5", "66KB")])
def test_cached_prefixes_and_memory_that_changes_hands_in_a_tight_pool(folders, name, pool):
    llm = cuda(folders[name], kv_cache_size=pool)
    (first,) = llm.generate(random_prompt(70), SCORED)
    (second,) = llm.generate(first.prompt_token_ids + random_prompt(9), SCORED)
    assert second.num_cached_tokens >= 48
    assert mean_error(folders[name], [second], "reply") < 0.03

    crowd = [random_prompt(6, seed) for seed in range(4)]
    results = llm.generate(crowd, replace(SCORED, max_tokens=30))
    assert engine_of(llm).scheduler.preemptions > 0
    assert mean_error(folders[name], results, "reply") < 0.03


def test_the_pool_is_what_the_device_has_free(tiny, monkeypatch):
    def pool_bytes(free):
        monkeypatch.setattr(type(device), "free_memory", lambda self: free)
        llm = cuda(tiny, kv_cache_size=None, max_num_seqs=256, enforce_eager=True)
        return engine_of(llm).scheduler.config.pages * llm._model.footprint.unit(16)

    device = engine_of(cuda(tiny, enforce_eager=True)).executor._device
    small, large = pool_bytes(550 * 2**20), pool_bytes(560 * 2**20)
    assert large - small == pytest.approx(10 * 2**20, rel=0.05)
    with pytest.raises(ValueError, match=r"there is no room for .* of weights"):
        pool_bytes(2**20)


def test_a_latency_budget_shrinks_steps(tiny):
    def steps(budget):
        llm, inputs = cuda(tiny, itl_budget_ms=budget, enforce_eager=True), []
        launch = engine_of(llm).executor.launch
        engine_of(llm).executor.launch = lambda step: inputs.append(step) or launch(step)
        llm.generate([[5], random_prompt(16)], SamplingParams(max_tokens=4, ignore_eos=True))
        return [len(step.tokens) for step in inputs]

    assert np.max(steps(0.001)) < np.max(steps(1e6))
