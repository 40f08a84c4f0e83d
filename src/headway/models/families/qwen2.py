"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from headway.models.config import Config
from headway.models.decoder import Decoder
from headway.models.layout import Layer
from headway.models.program import Program


def qwen2(config: Config) -> Program:
    model = Decoder(config, Layer.FULL, Layer.SLIDING)
    for layer in model.layers:
        model.norm(f"{layer}.input_layernorm")
        model.attention(layer, input_bias=True)
        model.norm(f"{layer}.post_attention_layernorm")
        model.mlp(layer)
    return model.finish()
