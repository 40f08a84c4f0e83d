"""Reads from a config which kind each layer is, for more families than are served."""

import re
from enum import StrEnum

from headway.core.errors import ModelError
from headway.models.config import Config


class Layer(StrEnum):
    FULL = "full"
    SLIDING = "sliding"
    DELTA = "delta"
    MAMBA = "mamba"
    MLP = "mlp"
    EXPERTS = "experts"
    UNKNOWN = "unknown"


_NAMED = {
    "full_attention": Layer.FULL,
    "attention": Layer.FULL,
    "sliding_attention": Layer.SLIDING,
    "chunked_attention": Layer.SLIDING,
    "linear_attention": Layer.DELTA,
    "mamba": Layer.MAMBA,
    "mamba2": Layer.MAMBA,
    "mlp": Layer.MLP,
    "moe": Layer.EXPERTS,
}
_LETTERS = {"*": Layer.FULL, "M": Layer.MAMBA, "-": Layer.MLP, "E": Layer.EXPERTS}
_RECURRENT_FIELD = re.compile(r"mamba|ssm_|state_size|conv_|lru_|rwkv|linear_(attn|key|num)")

# Publishers leave out fields that equal their family's default.
_GEMMA: dict[str, object] = {"head_dim": 256, "tie_word_embeddings": True}
_FAMILY_DEFAULTS: dict[str, dict[str, object]] = {
    "cohere2": {"sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA
    | {
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "rope_local_base_freq": 10_000.0,
        "rope_theta": 1_000_000.0,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
    },
    "qwen3_5_text": {"full_attention_interval": 4, "partial_rotary_factor": 0.25},
    "qwen3_next": {"full_attention_interval": 4},
}
_SHARED_FIELDS = (
    "dtype",
    "torch_dtype",
    "quantization_config",
    "tie_word_embeddings",
    "eos_token_id",
)


def text_config(config: Config) -> Config:
    """The language model's fields, whether or not a multimodal config wraps them."""
    inner = config.section("text_config").fields or config.fields
    outer = {name: config.fields.get(name) for name in (*_SHARED_FIELDS, "model_type")}
    given = Config(outer).fields | inner
    return Config(_FAMILY_DEFAULTS.get(Config(given).text("model_type", ""), {}) | given)


def read_layers(config: Config) -> list[Layer]:
    """Layers that may keep state of a kind that is not understood are UNKNOWN."""
    given = config.fields
    if "hybrid_override_pattern" in given:
        return [_LETTERS.get(c, Layer.UNKNOWN) for c in config.text("hybrid_override_pattern")]
    if (names := given.get("layer_types", given.get("layers_block_type"))) is not None:
        if not isinstance(names, list) or len(names) != given.get("num_hidden_layers", len(names)):
            raise ModelError("config.json: layer_types must list every layer's type")
        layers = [_NAMED.get(str(name), Layer.UNKNOWN) for name in names]
        # Some families call every recurrent layer "linear attention".
        if "linear_num_value_heads" not in given:
            layers = [Layer.MAMBA if kind is Layer.DELTA else kind for kind in layers]
        return layers
    count = config.count("num_hidden_layers", most=1024)

    def full_every(name: str, otherwise: Layer) -> list[Layer]:
        return [otherwise if (i + 1) % config.count(name) else Layer.FULL for i in range(count)]

    if "full_attention_interval" in given:
        return full_every("full_attention_interval", Layer.DELTA)
    if given.get("model_type") == "mamba2":
        return [Layer.MAMBA] * count
    if any(map(_RECURRENT_FIELD.search, given)):
        return [Layer.UNKNOWN] * count
    is_qwen = config.text("model_type", "").startswith("qwen")
    if not given.get("sliding_window") or not config.flag("use_sliding_window", not is_qwen):
        return [Layer.FULL] * count
    if "sliding_window_pattern" in given:
        return full_every("sliding_window_pattern", Layer.SLIDING)
    # Qwen3's mixture of experts has the field, and ignores it.
    first = (
        0
        if given.get("model_type") == "qwen3_moe"
        else config.count("max_window_layers", 0, least=0)
    )
    return [Layer.SLIDING if i >= first else Layer.FULL for i in range(count)]
