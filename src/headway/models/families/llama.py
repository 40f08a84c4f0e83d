"""Llama 2, Llama 3, SmolLM, and Mistral, which adds a sliding window."""

from headway.models.config import Config
from headway.models.decoder import Decoder
from headway.models.layout import Layer
from headway.models.program import Program


def llama(config: Config) -> Program:
    model = Decoder(config, Layer.FULL, Layer.SLIDING)
    for layer in model.layers:
        model.norm(f"{layer}.input_layernorm")
        model.attention(layer)
        model.norm(f"{layer}.post_attention_layernorm")
        model.mlp(layer)
    return model.finish()
