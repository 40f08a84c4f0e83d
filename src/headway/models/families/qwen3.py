"""Qwen3, dense or with experts: each query and key head is normalised."""

from headway.core.errors import ModelError
from headway.models import ops
from headway.models.config import Config
from headway.models.decoder import Decoder, matrix
from headway.models.layout import Layer
from headway.models.ops import Buffer, Role
from headway.models.program import Program


def qwen3(config: Config) -> Program:
    model = Decoder(config, Layer.FULL, Layer.SLIDING)
    experts = config.count(config.first("num_experts", "num_local_experts"), 0, 4096, least=0)
    dense = config.fields.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise ModelError("config.json: mlp_only_layers must be a list")
    for index, layer in enumerate(model.layers):
        model.norm(f"{layer}.input_layernorm")
        model.attention(layer, head_norms=True)
        model.norm(f"{layer}.post_attention_layernorm")
        if not experts or index in dense or (index + 1) % config.count("decoder_sparse_step", 1):
            model.mlp(layer)
        else:
            _experts(model, f"{layer}.mlp", experts)
    return model.finish()


def _experts(model: Decoder, name: str, count: int) -> None:
    config, scores = model.config, Buffer("scores", count)
    inner = config.count("moe_intermediate_size")
    model.ops += [
        ops.Linear(model.normed, scores, matrix(Role.ROUTER, model.width, {f"{name}.gate": count})),
        ops.Experts(
            model.normed,
            scores,
            model.stream,
            tuple(model.mlp_matrices(f"{name}.experts.{i}", inner) for i in range(count)),
            active=config.count("num_experts_per_tok", most=count),
            normalise=config.flag("norm_topk_prob"),
        ),
    ]
