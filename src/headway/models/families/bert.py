"""BERT, and RoBERTa and XLM-R, which differ in their positions and their classifier."""

import re
from dataclasses import replace

from headway.core.errors import ModelError
from headway.models import ops
from headway.models.config import Config
from headway.models.decoder import matrix
from headway.models.encoder_ops import (
    ACTIVATIONS,
    AddPosition,
    AddSegment,
    InputAttention,
    LayerNorm,
)
from headway.models.family import Family
from headway.models.ops import Buffer, Matrix, Role, Tensor
from headway.models.pooling import Dense, pooled, pooling_of
from headway.models.program import Program
from headway.models.stored import StoredTensor, StoredTensors

_UNUSED = re.compile(
    r"((bert|roberta)\.)?(pooler\..*|embeddings\.(position|token_type)_ids)|(cls|lm_head)\..*"
)


def bert(config: Config) -> Program:
    config.refuse("is_decoder", "add_cross_attention")
    config.require("position_embedding_type", "absolute")
    config.require("hidden_act", *ACTIVATIONS)
    is_bert = config.text("model_type") == "bert"
    padding = None if is_bert else config.count("pad_token_id", least=0)
    vocab, positions = config.count("vocab_size"), config.count("max_position_embeddings")
    stream = Buffer("stream", config.count("hidden_size"))

    def table(role: Role, name: str, rows: int) -> Matrix:
        return matrix(role, stream.width, {f"embeddings.{name}_embeddings": rows})

    program: list[ops.Op] = [
        ops.Embed(table(Role.EMBEDDING, "word", vocab), stream),
        AddSegment(table(Role.POSITIONS, "token_type", config.count("type_vocab_size")), stream),
        AddPosition(table(Role.POSITIONS, "position", positions), stream, padding),
        _norm(config, "embeddings", stream),
    ]
    for index in range(config.count("num_hidden_layers", most=1024)):
        program += _attention(config, f"encoder.layer.{index}.attention", stream)
        program += _mlp(config, f"encoder.layer.{index}", stream)

    pooling = pooling_of(config)
    if pooling.task == "score":
        first, last = "classifier.dense", "classifier.out_proj"
        if is_bert:
            first, last = "pooler.dense", "classifier"
        classifier = Dense(first, stream.width, activation="tanh"), Dense(last, 1)
        pooling = replace(pooling, mode="cls", dense=classifier)
    program += pooled(stream, pooling.mode, pooling.dense)
    return Program(tuple(program), vocab, positions if padding is None else positions - padding - 1)


def _norm(config: Config, module: str, stream: Buffer) -> LayerNorm:
    gain, bias = (Tensor(f"{module}.LayerNorm.{p}", (stream.width,)) for p in ("weight", "bias"))
    return LayerNorm(stream, stream, gain, bias, config.number("layer_norm_eps"))


def _attention(config: Config, module: str, stream: Buffer) -> list[ops.Op]:
    width, heads = stream.width, config.count("num_attention_heads", most=1024)
    if width % heads:
        raise ModelError(f"{config.origin}: num_attention_heads must divide hidden_size")
    qkv, attended = Buffer("qkv", 3 * width), Buffer("attended", width)
    queries, keys, values = qkv.split(*[(heads, width // heads)] * 3)
    parts = {f"{module}.self.{name}": width for name in ("query", "key", "value")}
    out = matrix(Role.ATTENTION_OUT, width, {f"{module}.output.dense": width}, bias=True)
    return [
        ops.Linear(stream, qkv, matrix(Role.QKV, width, parts, bias=True)),
        InputAttention(queries, keys, values, attended, keys.head_dim**-0.5),
        ops.Linear(attended, stream, out, accumulate=True),
        _norm(config, f"{module}.output", stream),
    ]


def _mlp(config: Config, layer: str, stream: Buffer) -> list[ops.Op]:
    hidden = Buffer("hidden", config.count("intermediate_size"))
    up = matrix(Role.GATE_UP, stream.width, {f"{layer}.intermediate.dense": hidden.width}, True)
    down = matrix(Role.DOWN, hidden.width, {f"{layer}.output.dense": stream.width}, bias=True)
    return [
        ops.Linear(stream, hidden, up),
        ops.Activate(hidden.as_heads(1), ACTIVATIONS[config.text("hidden_act")]),
        ops.Linear(hidden, stream, down, accumulate=True),
        _norm(config, f"{layer}.output", stream),
    ]


def _find_tensor(wanted: Tensor, tensors: StoredTensors, config: Config) -> StoredTensor:
    """A model with a head has a prefix, and the first checkpoints named their norms otherwise."""
    older = wanted.name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    prefixes = ("", "bert.", "roberta.")
    return tensors.first(*(prefix + name for name in (wanted.name, older) for prefix in prefixes))


def _family(model_type: str, vocab_size: int, pad_token_id: int) -> Family:
    defaults = {
        "add_cross_attention": False,
        "hidden_act": "gelu",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "is_decoder": False,
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "pad_token_id": pad_token_id,
        "position_embedding_type": None,
        "type_vocab_size": 2,
        "vocab_size": vocab_size,
    }
    return Family(
        model_type,
        bert,
        defaults,
        find_tensor=_find_tensor,
        ignores=lambda name, config: bool(_UNUSED.fullmatch(name)),
    )


FAMILIES = [
    _family("bert", 30522, 0),
    _family("roberta", 50265, 1),
    _family("xlm-roberta", 30522, 1),
]
