"""GGUF files against the checkpoints that they were made from."""

import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
import tokenizers

from benchmarks.fidelity import headway_logits, oracle_logits, passages
from headway import SamplingParams
from headway.core.errors import ModelError
from headway.weights.gguf.names import choose_gguf
from headway.weights.source import find_model
from tests.models.test_llama import LLAMA3
from tests.models.test_real_weights import CONVERSATIONS
from tests.support.accuracy import assert_errors_within, token_kls
from tests.support.checkpoints import FAMILIES, SMOL, YARN, write_checkpoint
from tests.support.commands import as_json
from tests.support.engines import native, random_prompt
from tests.support.gguf_files import PIECES, SHAPE, converted, write_file, write_gguf
from tests.support.llama_cpp import convert

PROMPT = random_prompt(90, 0, 200)
CASES = {
    "llama": {"attention_bias": True},
    "qwen2": {"family": "qwen2"},
    "qwen3": FAMILIES["qwen3"],
    "gemma3": {
        "family": "gemma3_text",
        "num_hidden_layers": 6,
        "sliding_window": 20,
        "query_pre_attn_scalar": 32,
    },
}


def logits(file):
    return headway_logits(native(file)._model, PROMPT)


def assert_matches(file, folder, mean_kl=1e-4):
    kls = token_kls(oracle_logits(folder, [PROMPT]), [logits(file)])
    assert_errors_within(kls, mean_kl, 10 * mean_kl)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its keys and tensors."""
    folder = write_checkpoint(tmp_path_factory.mktemp("llama"), **SHAPE | CASES["llama"])
    return converted(folder, "llama")


@pytest.mark.parametrize(
    ("family", "kind", "most"),
    [
        *((family, "F16", 1e-4) for family in CASES),
        ("llama", "BF16", 1e-4),
        ("llama", "Q8_0", 0.002),
        ("llama", "Q4_0", 0.05),
    ],
)
def test_each_dense_family_and_type_matches_its_original(tmp_path, family, kind, most):
    folder = write_checkpoint(tmp_path, **SHAPE | CASES[family])
    file = write_gguf(folder, family, kind)
    assert_matches(file, folder, most)


def rope(**fields):
    return {"rope_parameters": {"rope_theta": 1e4} | fields}


LINEAR = rope(rope_type="linear", factor=4.0)
YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 256,
}
FULL, SLIDING = "full_attention", "sliding_attention"
MEANINGS = {
    "the old linear key": ("llama", {"rope.scale_linear": 4.0}, LINEAR),
    "a factor with no type": ("qwen2", {"rope.scaling.factor": 4.0}, LINEAR),
    "a factor of zero": ("llama", {"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}, {}),
    "no scaling": ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}),
    "YaRN's own keys": (
        "qwen3",
        YARN_KEYS
        | {
            "rope.scaling.yarn_beta_fast": 8.0,
            "rope.scaling.yarn_beta_slow": 2.0,
            "rope.scaling.yarn_truncate": False,
            "rope.scaling.yarn_attn_factor": 1.5,
        },
        rope(**YARN, beta_fast=8.0, beta_slow=2.0, truncate=False, attention_factor=1.5),
    ),
    "a factor that neither library reads": (
        "qwen3",
        YARN_KEYS | {"rope.scaling.yarn_attn_factor": 0.878},
        rope(**YARN),
    ),
    "a factor on top of YaRN's": (
        "llama",
        YARN_KEYS | {"rope.scaling.attn_factor": 1.25},
        rope(**YARN, attention_factor=float(1.25 * (1 + 0.1 * np.log(4)))),
    ),
    "a Llama's window": ("llama", {"attention.sliding_window": 8}, {}),
    "sizes for each layer": ("llama", {"attention.head_count_kv": [2, 2]}, {}),
    "Gemma with no window": (
        "gemma3",
        {"attention.sliding_window": None},
        {"layer_types": [FULL] * 6},
    ),
    "Gemma's period": (
        "gemma3",
        {"attention.sliding_window_pattern": 2},
        {"layer_types": [SLIDING, FULL] * 3},
    ),
    "Gemma's list of layers": (
        "gemma3",
        {"attention.sliding_window_pattern": [False, True, True] * 2},
        {"layer_types": [FULL, SLIDING, SLIDING] * 2},
    ),
    "Gemma's bases": (
        "gemma3",
        {"rope.freq_base": None, "rope.freq_base_swa": 500.0, "rope.scaling.factor": 4.0},
        {
            "rope_parameters": {
                FULL: LINEAR["rope_parameters"],
                SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            }
        },
    ),
}


@pytest.mark.parametrize("case", MEANINGS)
def test_keys_give_the_model_that_the_same_config_does(tmp_path, case):
    family, keys, fields = MEANINGS[case]
    folder = write_checkpoint(tmp_path, **SHAPE | CASES[family] | fields)
    file = write_gguf(folder, family, keys=keys)
    assert_matches(file, folder)


def test_stored_frequencies_and_a_factor_both_apply(tmp_path):
    folder = write_checkpoint(tmp_path, **SHAPE | LINEAR)
    keys, tensors = converted(folder, "llama")
    keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}
    tensors["rope_freqs.weight"] = np.full(16, 2, np.float32)
    file = write_file(tmp_path / "model.gguf", "llama", keys, tensors)
    assert_matches(file, folder)


def test_each_bias_is_optional(llama, tmp_path):
    keys, tensors = llama
    dropped = [name for name in tensors if name.endswith(("attn_output.bias", "0.attn_k.bias"))]
    zeroed = tensors | {name: tensors[name] * 0 for name in dropped}
    absent = {name: data for name, data in tensors.items() if name not in dropped}
    expected = logits(write_file(tmp_path / "zeroed.gguf", "llama", keys, zeroed))
    assert (logits(write_file(tmp_path / "absent.gguf", "llama", keys, absent)) == expected).all()


def test_fused_projections_in_a_split_file_are_the_same_model(llama, tmp_path):
    keys, tensors = llama
    expected = logits(write_file(tmp_path / "whole.gguf", "llama", keys, tensors, "Q8_0"))
    fused = dict(tensors)
    for name in (f"blk.{layer}.attn_%s.{kind}" for layer in "01" for kind in ("weight", "bias")):
        fused[name % "qkv"] = np.concatenate([fused.pop(name % part) for part in "qkv"])
    write_file(tmp_path / "m.gguf", "llama", keys, fused, "Q8_0", split_max_tensors=12)
    first, second = sorted(tmp_path.glob("m-*.gguf"))
    assert (logits(first) == expected).all()
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name} is missing"):
        native(first)
    with pytest.raises(ModelError, match="is one of 2 parts"):
        native(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("keys", "tensor", "named"),
    [
        ({}, "blk.0.ffn_up.scale", "holds blk.0.ffn_up.scale,"),
        ({}, "output.bias", "holds output.bias,"),
        ({}, "blk.2.attn_norm.weight", "holds blk.2.attn_norm.weight,"),
        ({"attention.causal": False}, None, "attention.causal = False is not supported"),
        ({"rope.dimension_count": 16}, None, "rope.dimension_count = 16 is not supported"),
        ({"prism.hadamard.version": 1}, None, "prism.hadamard"),
        ({"rope.scaling.type": "dynamic"}, None, "'dynamic' is not supported"),
        ({"expert_count": 8}, None, "expert_count is not supported"),
        ({"attention.layer_norm_rms_epsilon": None}, None, "has no llama.attention.layer_norm"),
    ],
)
def test_what_would_be_left_out_is_named(llama, tmp_path, keys, tensor, named):
    tensors = llama[1] | ({tensor: np.ones(1, np.float32)} if tensor else {})
    with pytest.raises(ModelError, match=named):
        native(write_file(tmp_path / "model.gguf", "llama", llama[0] | keys, tensors))


def test_gemmas_softcap_applies(tmp_path):
    folder = write_checkpoint(tmp_path, **SHAPE | CASES["gemma3"], final_logit_softcapping=2.0)
    assert_matches(write_gguf(folder, "gemma3", keys={"final_logit_softcapping": 2.0}), folder)


def test_a_file_that_is_cut_or_garbled_loads_or_is_refused_and_never_crashes(llama, tmp_path):
    whole = write_file(tmp_path / "whole.gguf", "llama", *llama).read_bytes()
    header, draws = whole.rindex(b"output.weight") + 40, np.random.default_rng(0)
    for length in (0, 3, 20, *draws.integers(header, size=20), len(whole) - 40):
        (file := tmp_path / f"cut{length}.gguf").write_bytes(whole[:length])
        with pytest.raises(ModelError, match=f"{file.name} is damaged"):
            native(file)
    for at in (*range(4, 40), *draws.integers(header, size=20)):
        (file := tmp_path / f"garbled{at}.gguf").write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        with suppress(ModelError):
            native(file)


def test_a_sentencepiece_vocabulary_its_template_and_a_damaged_file(tmp_path):
    file = write_gguf(write_checkpoint(tmp_path, **SHAPE), "llama", "F16")
    llm, params = native(file), SamplingParams(max_tokens=1)
    spelled = [PIECES[i] for i in llm.generate("ab a\nab", params)[0].prompt_token_ids]
    assert spelled == ["<s>", "▁ab", "▁a", "<0x0A>", "ab"]
    (chat,) = llm.chat([{"role": "user", "content": "a"}], params)
    assert (chat.prompt, chat.prompt_token_ids.count(0)) == ("<s>[user] a\n[assistant] ", 1)
    del llm
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(ModelError, match=r"model\.gguf is damaged"):
        native(file)


@pytest.mark.parametrize("name", ["absent.gguf", "Absent.GGUF"])
def test_a_missing_file_is_not_sought_on_the_hub(name):
    with pytest.raises(ModelError, match=f"{name} does not exist"):
        find_model(name)


def test_a_file_is_known_without_its_suffix_as_ollama_keeps_it(llama, tmp_path):
    file = write_file(tmp_path / "model.gguf", "llama", *llama)
    blob = shutil.copy(file, tmp_path / "sha256-0123")
    np.testing.assert_array_equal(logits(blob), logits(file))
    sized = [as_json("size", each, "--memory", "1GiB") | {"model": ""} for each in (blob, file)]
    assert sized[0] == sized[1]


def test_a_quantisation_is_chosen_by_its_whole_name():
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    names = ["m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "m.q4_k_m.gguf", *parts]
    assert choose_gguf("a/b", names, "f16") == ["m-F16.gguf"]
    assert choose_gguf("a/b", names, "Q4_K_M") == ["m.q4_k_m.gguf"]
    assert choose_gguf("a/b", names, "Q8_0") == parts
    with pytest.raises(ModelError, match=r"no Q4_K among .*Q8_0, BF16, F16, q4_k_m"):
        choose_gguf("a/b", names, "Q4_K")


@pytest.mark.slow
def test_smollm2_from_llama_cpps_own_converter(tmp_path):
    folder = find_model(SMOL)
    convert(folder, tmp_path / "model.gguf", "--outtype", "q8_0")
    llm, original = native(tmp_path / "model.gguf", kv_cache_size="64MiB"), native(SMOL)
    texts, params = passages(SMOL), SamplingParams(max_tokens=1)
    decode = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode
    assert [llm._model.encode_prompt(decode(tokens)) for tokens in texts] == texts
    ours, theirs = (each.chat(CONVERSATIONS, params) for each in (llm, original))
    assert [r.prompt_token_ids for r in ours] == [r.prompt_token_ids for r in theirs]
    actual = [headway_logits(llm._model, tokens) for tokens in texts]
    assert_errors_within(token_kls(oracle_logits(SMOL, texts), actual), 0.01, 0.5)


GEMMA_ROPE = {
    FULL: LINEAR["rope_parameters"],
    SLIDING: {"rope_type": "default", "rope_theta": 500.0},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", rope(**LLAMA3) | {"mlp_bias": True}),
        ("qwen3", rope(**YARN, beta_fast=8.0, truncate=False, attention_factor=1.5)),
        ("gemma3", {"rope_parameters": GEMMA_ROPE}),
    ],
)
def test_random_weights_from_llama_cpps_own_converter(tmp_path, family, fields):
    # The converter takes only tokenizers that it knows.
    folder = write_checkpoint(tmp_path, **SHAPE | CASES[family] | fields | {"vocab_size": 49152})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_model(SMOL) / name, folder)
    file = convert(folder, tmp_path / "model.gguf", "--outtype", "f32")
    assert_matches(file, folder)
