"""The families that are served, and how a config finds its own."""

from importlib import import_module

from headway.core.errors import ModelError
from headway.models.config import Config
from headway.models.families import bert
from headway.models.family import Family
from headway.models.pooling import POOLING, as_embedder, pooling_of
from headway.models.program import Program

# Each of these modules defines FAMILY.
_MODULES = (
    "deepseek_v3",
    "gemma3",
    "gemma4",
    "glm4_moe_lite",
    "gpt_oss",
    "granite",
    "granite_hybrid",
    "granite_moe",
    "lfm2",
    "lfm2_moe",
    "llama",
    "ministral",
    "ministral3",
    "mistral",
    "nemotron_h",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_next",
    "smollm3",
)
_LISTED: list[Family] = [import_module(f"{__name__}.{name}").FAMILY for name in _MODULES]
ENCODERS = {family.model_type: family for family in bert.FAMILIES}
FAMILIES = {family.model_type: family for family in _LISTED} | ENCODERS

# Families that are sized and not served. Publishers leave out fields that equal these.
_GEMMA: dict[str, object] = {"head_dim": 256, "tie_word_embeddings": True}
_OTHER_DEFAULTS: dict[str, dict[str, object]] = {
    "cohere2": {"sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
}
# Multimodal types that hold another type's text model as it is.
_WRAPPERS = ("idefics3", "kimi_k25", "mistral3", "smolvlm")
UNKNOWN_WRAPPER = "unknown_wrapper"
"""The field that names any other such type, whose further parts cannot be counted."""
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", "eos_token_id")


def text_config(config: Config) -> Config:
    """The language model's fields as its family reads them, from a plain or multimodal config."""
    outer_type = config.fields.get("model_type")
    if config.section("text_config").fields:
        config = _unwrap(config)
    model_type = config.text("model_type", "")
    if model_type in FAMILIES:
        config = FAMILIES[model_type].read_config(config)
    else:
        config = Config(_OTHER_DEFAULTS.get(model_type, {}) | config.fields, config.origin)
    if outer_type in (None, model_type, model_type.removesuffix("_text"), *_WRAPPERS):
        return config
    return config.updated({UNKNOWN_WRAPPER: outer_type})


def _unwrap(outer: Config) -> Config:
    inner = outer.section("text_config")
    fields = dict(inner.with_nulls)
    for name in _INHERITED:
        if name in outer.fields and name not in inner.fields:
            fields[name] = outer.fields[name]
    # Either level may tie the head, depending on the class that saved the model.
    if outer.flag("tie_word_embeddings"):
        fields["tie_word_embeddings"] = True
    if "model_type" not in inner.fields and "model_type" in outer.fields:
        wrapper = outer.text("model_type")
        fields["model_type"] = f"{wrapper}_text" if f"{wrapper}_text" in FAMILIES else wrapper
    return Config(fields, outer.origin)


def family_of(config: Config) -> Family:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        served = ", ".join(FAMILIES)
        raise ModelError(
            f"the architecture {model_type!r} is not supported; Headway serves {served}"
        )
    return FAMILIES[model_type]


def is_encoder(config: Config) -> bool:
    """Whether the model gives embeddings or scores, rather than text."""
    return POOLING in config.fields or config.text("model_type", "") in ENCODERS


def build_program(config: Config, max_model_len: int | None = None) -> Program:
    """Some families rotate differently on a server that is limited to short contexts."""
    family = family_of(config)
    config.require("is_causal", True)
    config.refuse("per_layer_config", "transformers_weights")
    program = family.build(config.updated({"max_model_len": max_model_len}))
    if POOLING in config.fields and not program.is_encoder:
        return as_embedder(program, pooling_of(config))
    return program
