"""`headway size` against published figures, transformers' own models, and the real server."""

import json

import pytest
import torch
import transformers

from headway import SamplingParams
from tests.support.commands import as_json, printed, refusal
from tests.support.engines import engine_of, native, random_prompt

GIB = 2**30
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
QWEN_27B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}
MAMBA = {
    "hybrid_override_pattern": "M-*ME",
    "mamba_num_heads": 8,
    "mamba_head_dim": 4,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
}
LAYER = 2 * 8 * 128 * 2
FIXED = ["--memory", "80GiB", "--weights", "16GiB", "--reserve", 0]


@pytest.fixture
def config(tmp_path):
    def write(**fields):
        # A Llama has none of the fields that tests add, and would ignore them.
        if fields:
            fields.setdefault("model_type", "not_served")
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | fields))
        return tmp_path / "config.json"

    return write


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (1000 * 131_072, 0, 0)),
        (
            {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
            (1000 * 70_272, 0, 0),
        ),
        ({"text_config": LLAMA_8B | QWEN_27B}, (1000 * 16 * 4096, 0, 598.5 * 2**20 / 4)),
        ({"sliding_window": 100}, (0, 100 * 32 * LAYER, 0)),
        ({"sliding_window": 4096}, (0, 1000 * 32 * LAYER, 0)),
        ({"model_type": "qwen2", "sliding_window": 100}, (1000 * 32 * LAYER, 0, 0)),
        (
            {"sliding_window": 100, "sliding_window_pattern": 4, "num_kv_shared_layers": 4},
            (1000 * 7 * LAYER, 100 * 21 * LAYER, 0),
        ),
        (
            {
                "layer_types": ["sliding_attention", "full_attention"] * 16,
                "sliding_window": 100,
                "global_head_dim": 512,
                "num_global_key_value_heads": 1,
            },
            (1000 * 16 * 2048, 100 * 16 * LAYER, 0),
        ),
        (MAMBA, (1000 * LAYER, 0, 2 * (512 * 2 + 96 * 3 * 2))),
        (
            MAMBA | {"mamba_ssm_cache_dtype": "float32"},
            (1000 * LAYER, 0, 2 * (512 * 4 + 96 * 3 * 2)),
        ),
    ],
)
def test_bytes_that_a_request_holds(config, fields, expected):
    held = as_json("size", config(**fields), "--context", 1000, *FIXED)["bytes_per_request"]
    assert tuple(held.values()) == (*expected, sum(expected))


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "mistral",
        "mixtral",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "qwen3_5_text",
        "qwen3_next",
        "gemma3_text",
        "gpt_oss",
        "deepseek_v3",
        "nemotron_h",
        "mamba2",
    ],
)
def test_parameters_are_those_of_transformers_model(tmp_path, family):
    settings = transformers.AutoConfig.for_model(family)
    settings.save_pretrained(tmp_path)
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(settings).num_parameters()
    sized = as_json("size", tmp_path, "--context", 100, "--memory", "1GB")
    assert sized["parameters"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_the_server_holds_exactly_that_many_users_without_preemption(tiny, kv_dtype):
    flags = ["--context", 100, "--memory", "1MB", "--kv-cache-dtype", kv_dtype]
    sized = as_json("size", tiny, *flags)
    assert sized["weight_bytes"] == (tiny / "model.safetensors").stat().st_size
    for users in (sized["max_users"], sized["max_users"] + 1):
        llm = native(tiny, kv_cache_size=sized["kv_cache_bytes"], kv_cache_dtype=kv_dtype)
        prompts = [random_prompt(5, seed) for seed in range(users)]
        llm.generate(prompts, SamplingParams(max_tokens=95, ignore_eos=True))
        fits = as_json("size", tiny, *flags, "--users", users)["fits"]
        assert fits == (engine_of(llm).scheduler.preemptions == 0) == (users == sized["max_users"])


def test_each_replica_holds_its_own_weights_and_devices_are_not_one_pool(config):
    size = ["size", config(), "--context", 8192, "--users", 100, *FIXED]
    apart = as_json(*size, "--replicas", 2)
    assert [(each["max_users"], each["fits"]) for each in apart["replicas"]] == [
        (64, False),
        (128, True),
    ]
    assert apart["devices_needed"] == 2
    assert as_json(*size, "--replicas", 2, "--devices", 1)["max_users"] == 48
    assert as_json(*size, "--replicas", 3, "--devices", 2)["max_users"] == 48 + 64
    assert as_json(*size, "--replicas", 8, "--weights", "81GiB")["max_users"] == 0


def test_more_devices_than_replicas_split_each_replica(config):
    size = ["size", config(), "--context", 8192, *FIXED]
    split = as_json(*size, "--devices", 2)
    assert split == as_json(*size, "--tensor-parallel-size", 2)
    assert (split["max_users"], split["servable"], as_json(*size)["servable"]) == (144, False, True)
    # Eight heads cannot be shared among sixteen cards, so each is held twice.
    assert as_json(*size, "--devices", 16)["bytes_per_request"]["total"] == 2 * GIB
    assert "take 4" in refusal(*size, "--replicas", 2, "--devices", 3)


@pytest.mark.parametrize(
    ("preset", "mebibytes"), [("a10", 23_028), ("l4", 23_034), ("l40s", 46_068), ("t4", 15_360)]
)
def test_a_preset_has_the_memory_that_its_card_reports(config, preset, mebibytes):
    assert as_json("size", config(), "--hardware", preset)["memory_bytes"] == mebibytes * 2**20


@pytest.mark.parametrize(
    ("fields", "flags", "cause"),
    [
        ({"vocab_size": 9}, [], "'not_served' is not supported"),
        ({}, ["--hardware", "m4-max"], "no back end"),
        ({}, ["--hardware", "l4", "--quantization", "int4"], "--quantization int4"),
        ({"model_type": "granitemoehybrid"}, ["--gpu"], "cuda back end"),
    ],
)
def test_what_headway_could_not_serve_is_marked(config, fields, flags, cause):
    sized = as_json("size", config(**fields), "--context", 10, *FIXED, *flags)
    assert not sized["servable"]
    assert cause in " ".join(sized["not_servable_because"])


def test_another_model_takes_its_weights_and_its_users_state(config):
    sized = as_json("size", config(), "--context", 8192, *FIXED, "--beside", f"{config()},10,8192")
    assert sized["other_models_bytes"] == pytest.approx(16.06e9 + 10 * GIB, rel=0.001)
    assert sized["max_users"] == 39


def test_the_bandwidth_ceiling_and_where_compute_takes_over(config):
    size = ["size", config(), *FIXED, "--bandwidth", 1000, "--tflops", 100]
    long = as_json(*size, "--context", 8192, "--users", 4)
    assert long["decode_ceiling_tok_s"] == pytest.approx(1e12 / (20 * GIB))
    assert long["total_decode_ceiling_tok_s"] == pytest.approx(4e12 / (20 * GIB))
    assert long["compute_bound_batch"] is None
    assert as_json(*size, "--context", 1)["compute_bound_batch"] == pytest.approx(115, abs=1)


def test_experts_are_all_resident_but_one_user_reads_only_its_own(config):
    path = config(num_local_experts=8, num_experts_per_tok=2, vocab_size=32000)
    sized = as_json("size", path, "--context", 1, "--hardware", "h200")
    assert sized["parameters"] == pytest.approx(46.7e9, rel=0.002)
    assert sized["active_parameters"] == pytest.approx(12.9e9, rel=0.002)
    assert sized["decode_ceiling_tok_s"] == pytest.approx(4800 / (2 * 12.9), rel=0.02)


def test_state_that_the_config_cannot_give_is_asked_for(config):
    path = config(layer_types=["conv", "full_attention"] * 16)
    size = ["size", path, "--context", 10, "--memory", "80GB"]
    assert "--state-size" in refusal(*size)
    assert "--weights" in refusal(*size, "--state-size", "1MB")
    held = as_json(*size, "--state-size", "1MB", "--weights", "1GB")["bytes_per_request"]
    assert (held["full"], held["recurrent"]) == (10 * 16 * LAYER, 10**6)
    assert "--state-size" in refusal("size", config(mamba_d_state=16), *size[2:])


def test_this_machine_is_measured_and_the_table_says_that_it_is_a_bound(tiny):
    text = printed("size", tiny)
    assert "measured" in text
    assert "Decode ceiling" in text
    assert "a bound, not a benchmark" in text
