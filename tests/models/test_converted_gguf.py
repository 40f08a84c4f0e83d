"""Each family, as llama.cpp's own converter renames, permutes and joins its tensors."""

import json
import shutil

import pytest
import tokenizers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.random_tensors import random_mxfp4
from headway.weights.source import find_model
from tests.executors.test_gguf_types import scores
from tests.models.test_families import PROMPT, oracle
from tests.support.accuracy import REROUTED, assert_errors_within, with_every_expert
from tests.support.checkpoints import FAMILIES, SMOL, edit_json, write_checkpoint, write_tokenizer
from tests.support.engines import native, reference
from tests.support.gguf_files import PIECES, SHAPE
from tests.support.llama_cpp import convert

pytestmark = pytest.mark.slow

NEXT = FAMILIES["qwen3-next experts"] | {"mlp_only_layers": [], "norm_topk_prob": True}
FUSED = ["--fuse-gate-up-exps", "--fuse-qkv"]
GRANITE_HEADS = {"head_dim": 16}  # The converter takes them to be a share of the width.
MAMBA_HEADS = {"mamba_head_dim": 32}
ROTARY_HEADS = {"head_dim": 24}
DENSE_GRANITE = FAMILIES["granite hybrid experts"] | {"num_local_experts": 0}
CASES = {
    "qwen3 experts": (FAMILIES["experts"], "f32", []),
    "qwen3.5": (FAMILIES["qwen3.5"], "f16", ["--no-mtp"]),
    "qwen3.5 experts": (FAMILIES["qwen3.5 experts"], "f32", ["--no-mtp"]),
    "qwen3.5 experts, fused": (FAMILIES["qwen3.5 experts"], "f32", ["--no-mtp", *FUSED]),
    "qwen3-next": (NEXT, "f32", ["--no-mtp"]),
    "gemma4": (FAMILIES["gemma4"], "f32", []),
    "small gemma4": (FAMILIES["small gemma4"], "f16", []),
    "gemma4 experts, fused": (FAMILIES["gemma4 experts"], "f32", FUSED),
    "gpt-oss": (FAMILIES["gpt-oss experts"], "f32", []),
    "ministral3": (FAMILIES["ministral3"], "f32", []),
    "phi3": (FAMILIES["phi3"], "f16", []),
    "granite": (FAMILIES["granite"] | GRANITE_HEADS, "f16", []),
    "granite experts": (FAMILIES["granite experts"] | GRANITE_HEADS, "f32", []),
    "granite hybrid": (FAMILIES["granite hybrid experts"] | GRANITE_HEADS, "f32", []),
    "granite hybrid, dense": (DENSE_GRANITE | GRANITE_HEADS, "f16", []),
    "nemotron-h": (FAMILIES["nemotron-h"] | MAMBA_HEADS, "f16", []),
    "nemotron-h experts": (FAMILIES["nemotron-h experts"] | MAMBA_HEADS, "f32", []),
    "lfm2": (FAMILIES["lfm2"] | {"conv_bias": False}, "f16", []),
    "lfm2 experts": (FAMILIES["lfm2 experts"], "f32", []),
    "deepseek": (FAMILIES["deepseek experts"] | ROTARY_HEADS, "f32", []),
    "glm": (FAMILIES["glm experts"] | ROTARY_HEADS, "f32", []),
}
GEMMA_PIECES = PIECES + [f"<unused{number}>" for number in range(40)]
GLM_TOKENS = {"<repo_name>": "[gMASK]", "<reponame>": "<|user|>", "<file_sep>": "<|observation|>"}
# Rows of these lengths can be quantised.
WHOLE_BLOCKS = {
    "linear_value_head_dim": 16,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}


def write_known_tokenizer(folder, family):
    """The converter takes only tokenizers that it knows."""
    if family == "gemma4_text":
        model = tokenizers.models.BPE(
            {piece: index for index, piece in enumerate(GEMMA_PIECES)},
            [("a", "b")],
            byte_fallback=True,
        )
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
        write_tokenizer(folder, tokenizer)
        return
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_model(SMOL) / name, folder)
    if family == "glm4_moe_lite":
        for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
            text = file.read_text()
            for unused, wanted in GLM_TOKENS.items():
                text = text.replace(unused, wanted)
            file.write_text(text)


def as_published(config, fields):
    """The converter reads some fields only as older versions of transformers wrote them."""
    # Told the model's type, transformers would give the converter that model's tokenizer.
    config |= {"model_type": "unnamed"}
    family = fields["family"]
    if family == "granitemoehybrid":
        return config | {"layer_types": fields["layer_types"]}
    if family == "nemotron_h":
        config |= {"hybrid_override_pattern": fields["hybrid_override_pattern"]}
        if "E" not in fields["hybrid_override_pattern"]:
            del config["num_experts_per_tok"]
    extra = {
        "glm4_moe_lite": {"first_k_dense_replace": 1},
        "ministral3": {"model_type": "ministral3"},
    }
    return config | extra.get(family, {})


def convert_folder(folder, fields, kind, options=()):
    write_known_tokenizer(folder, fields["family"])
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(json.dumps(as_published(json.loads(config), fields)))
    file = convert(folder, folder / "model.gguf", "--outtype", kind, *options)
    (folder / "config.json").write_text(config)
    return file


def converted(folder, fields, kind, options):
    vocabulary = {"vocab_size": 49152}
    if fields["family"] == "gemma4_text":
        vocabulary = {"vocab_size": len(GEMMA_PIECES)}
        vocabulary |= {"vocab_size_per_layer_input": len(GEMMA_PIECES)}
    write_checkpoint(folder, **SHAPE | fields | vocabulary)
    return convert_folder(folder, fields, kind, options)


@pytest.mark.parametrize("case", CASES)
def test_the_converted_file_matches_transformers(tmp_path, case):
    file, expected = converted(tmp_path, *CASES[case]), oracle(tmp_path)
    assert_errors_within(scores(reference(file), len(PROMPT)) - expected, 0.001, 0.005)
    worst = REROUTED if any("expert" in name for name in CASES[case][0]) else 0.25
    assert_errors_within(scores(native(file), len(PROMPT)) - expected, 0.03, worst)


def test_gpt_oss_in_mxfp4_keeps_its_values_in_both_formats(tmp_path, caplog):
    fields = with_every_expert(FAMILIES["gpt-oss experts"]) | {"intermediate_size": 64}
    floats = write_checkpoint(tmp_path / "floats", **SHAPE | fields | {"vocab_size": 49152})
    packed = shutil.copytree(floats, tmp_path / "packed")
    weights = load_file(floats / "model.safetensors")
    quantised = dict(weights)
    for name in [name for name in weights if name.endswith("_proj")]:
        blocks, scales = random_mxfp4(*quantised.pop(name).mT.shape)
        quantised |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(weights, floats / "model.safetensors", {"format": "pt"})
    save_file(quantised, packed / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected = oracle(floats)
    for model in (packed, convert_folder(packed, fields, "f32")):
        assert_errors_within(scores(reference(model), len(PROMPT)) - expected, 0.001, 0.005)
        assert_errors_within(scores(native(model), len(PROMPT)) - expected, 0.03, 0.25)
    assert "rounded again" not in caplog.text


def test_quantised_tensors_in_the_converters_order_keep_their_values(tmp_path, caplog):
    # With narrow keys, one token of this model magnifies any rounding of the activations.
    wide_keys = {"linear_key_head_dim": 64}
    fields = with_every_expert(FAMILIES["qwen3.5 experts"] | WHOLE_BLOCKS | wide_keys)
    file = converted(tmp_path, fields, "q8_0", ["--no-mtp"])
    assert_errors_within(scores(native(file)) - scores(reference(file)), 0.05, 0.4)
    assert "rounded again" not in caplog.text
