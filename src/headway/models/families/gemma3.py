"""Gemma 3's text model: mostly sliding layers, and a norm after each block as well as before."""

from headway.core.errors import ModelError
from headway.models.config import Config
from headway.models.decoder import Decoder
from headway.models.layout import Layer
from headway.models.program import Program


def gemma3(config: Config) -> Program:
    for name in (
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    ):
        if config.fields.get(name):
            raise ModelError(f"config.json: {name} is not supported")
    model = Decoder(config, Layer.FULL, Layer.SLIDING, gain_offset=1, scale_embedding=True)
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    for layer in model.layers:
        model.norm(f"{layer}.input_layernorm")
        after = f"{layer}.post_attention_layernorm"
        model.attention(layer, head_norms=True, scale=scale, then_norm=after)
        model.norm(f"{layer}.pre_feedforward_layernorm")
        model.mlp(layer, then_norm=f"{layer}.post_feedforward_layernorm")
    return model.finish()
