"""The config that a GGUF file's metadata stands for."""

import re
from dataclasses import replace
from typing import Any

from headway.core.errors import ModelError
from headway.models.config import Config
from headway.models.families import FAMILIES
from headway.models.family import Family
from headway.models.gguf import GgufLayout
from headway.models.stored import StoredTensors
from headway.weights.gguf.file import GgufFile

_REQUIRED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_OPTIONAL = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
}
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
_PER_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def find_family(file: GgufFile) -> tuple[Family, GgufLayout]:
    architecture = file.need("general.architecture")
    known = {
        name: (family, replace(family.gguf, architecture=name))
        for family in FAMILIES.values()
        if family.gguf
        for name in (family.gguf.architecture, *family.gguf.other_architectures)
    }
    if not isinstance(architecture, str) or architecture not in known:
        raise ModelError(
            f"{file.path}: this {architecture!r} model is not supported as GGUF; Headway reads "
            f"{', '.join(known)}"
        )
    return known[architecture]


def read_config(file: GgufFile, family: Family, layout: GgufLayout) -> Config:
    """An absent key has llama.cpp's default, which is not always transformers'."""
    origin, architecture = str(file.path), layout.architecture
    metadata = Config(_same_in_all_layers(file.section(architecture)), origin)
    metadata.require("attention.causal", True)
    if not {"num_experts", "num_experts_per_tok"} & family.defaults.keys():
        metadata.refuse("expert_count")
        file.need(f"{architecture}.feed_forward_length")
    if file.section("prism.hadamard"):
        raise ModelError(f"{origin}: weights rotated by prism.hadamard are not supported")
    if (table := file.tensors.get("token_embd.weight")) is None:
        raise ModelError(f"{origin} lacks the tensor token_embd.weight")

    def stores(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in file.tensors)

    for key in _REQUIRED:
        file.need(f"{architecture}.{key}")
    fields = {name: metadata.fields.get(key) for key, name in (_REQUIRED | _OPTIONAL).items()}
    guessing_layers = metadata.count("nextn_predict_layers", 0, least=0)
    fields |= {
        "gguf_tensors": file.tensors.keys(),
        "model_type": family.model_type,
        "rms_norm_eps": file.need(f"{architecture}.{metadata.first(*_EPSILONS)}"),
        "num_hidden_layers": metadata.count("block_count") - guessing_layers,
        "dtype": _DTYPES.get(table.encoding.name, "int8"),
        "vocab_size": table.shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": stores(r"blk\.\d+\.attn_(q|k|v|qkv|output)\.bias"),
        "mlp_bias": stores(r"blk\.\d+\.ffn_(gate|up|down)\.bias"),
        "rope_parameters": _read_rope(file, metadata),
    }
    fields |= layout.read_fields(metadata, Config(fields, origin))
    config = family.read_config(Config(fields, origin))
    if layout.rotates_whole_heads and "partial_rotary_factor" not in family.defaults:
        per_head = config.count("hidden_size") // config.count("num_attention_heads")
        for key in ("rope.dimension_count", "rope.dimension_count_swa"):
            metadata.require(key, config.count("head_dim", per_head))
    return config


def _same_in_all_layers(metadata: dict[str, Any]) -> dict[str, Any]:
    """Some sizes may be listed for each layer. Lists that vary are refused where they are read."""
    for key in _PER_LAYER:
        sizes = metadata.get(key)
        if isinstance(sizes, list) and sizes and sizes.count(sizes[0]) == len(sizes):
            metadata[key] = sizes[0]
    return metadata


def _read_rope(file: GgufFile, metadata: Config) -> dict[str, Any]:
    given = metadata.fields
    rope = {
        "rope_theta": metadata.number("rope.freq_base", 10_000.0),
        "gguf_attn_factor": given.get("rope.scaling.attn_factor"),
        "mrope_section": given.get("rope.dimension_sections"),
    }
    if (divisors := file.tensors.get("rope_freqs.weight")) is not None:
        rope["gguf_divisors"] = divisors.decode().tolist()
    if "rope_factors_long.weight" in file.tensors:
        tensors = StoredTensors(file.tensors, metadata.origin)
        for length in ("long", "short"):
            rope[f"{length}_factor"] = tensors[f"rope_factors_{length}.weight"].decode().tolist()
        return rope | {
            "rope_type": "longrope",
            "attention_factor": 1.0,  # The file gives it as `attn_factor`.
            "original_max_position_embeddings": given.get("rope.scaling.original_context_length"),
        }
    kind = metadata.text("rope.scaling.type", "linear")
    factor = given.get(metadata.first("rope.scaling.factor", "rope.scale_linear"))
    if kind == "none" or (kind == "linear" and not factor):
        return rope
    rope |= {"rope_type": kind, "factor": factor or 1.0}
    if trained := given.get("rope.scaling.original_context_length"):
        rope["original_max_position_embeddings"] = trained
    if kind == "yarn":
        for name in ("beta_fast", "beta_slow", "truncate"):
            rope[name] = given.get(f"rope.scaling.yarn_{name}")
        if multiplier := given.get("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        # The converter writes two fields under this key. YaRN's own is never below 1; the other,
        # `attn_factor`, is ignored by transformers and llama.cpp alike.
        key = "rope.scaling.yarn_attn_factor"
        if given.get(key) and metadata.number(key) >= 1:
            rope["attention_factor"] = metadata.number(key)
    return rope
