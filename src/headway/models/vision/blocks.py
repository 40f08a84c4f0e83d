"""The blocks that vision towers share."""

from math import isqrt

import numpy as np

from headway.core.errors import ModelError
from headway.models import ops
from headway.models.config import Config
from headway.models.decoder import matrix
from headway.models.encoder_ops import ACTIVATIONS, InputAttention, LayerNorm, Return
from headway.models.ops import Buffer, Role, Tensor
from headway.models.program import Program
from headway.models.vision.ops import AddGridPosition, MergePatches, Patches

CHANNELS = 3
SIGLIP_SPELLINGS = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.blk.N.ln1": "encoder.layers.N.layer_norm1",
    "v.blk.N.attn_q": "encoder.layers.N.self_attn.q_proj",
    "v.blk.N.attn_k": "encoder.layers.N.self_attn.k_proj",
    "v.blk.N.attn_v": "encoder.layers.N.self_attn.v_proj",
    "v.blk.N.attn_out": "encoder.layers.N.self_attn.out_proj",
    "v.blk.N.ln2": "encoder.layers.N.layer_norm2",
    "v.blk.N.ffn_up": "encoder.layers.N.mlp.fc1",
    "v.blk.N.ffn_down": "encoder.layers.N.mlp.fc2",
    "v.post_ln": "post_layernorm",
}


def read_resample(processor: Config, default: int) -> int:
    """Also refuses a processor that does other than resize, rescale and normalise."""
    for name in ("do_resize", "do_rescale"):
        processor.require(name, True)
    if abs(255 * processor.number("rescale_factor", 1 / 255) - 1) > 1e-6:
        raise ModelError(f"{processor.origin}: rescale_factor must be 1/255")
    return processor.count("resample", default, most=5, least=0)


def channel_values(processor: Config, name: str) -> tuple[float, ...]:
    values = processor.fields.get(name, [0.5] * CHANNELS)
    if not isinstance(values, list) or len(values) != CHANNELS:
        raise ModelError(f"{processor.origin}: {name} must have {CHANNELS} numbers")
    return tuple(Config({name: each}, processor.origin).number(name) for each in values)


def side_of(config: Config, name: str, default: int) -> int:
    count = config.count(name, default)
    if isqrt(count) ** 2 != count:
        raise ModelError(f"{config.origin}: {name} must be a square number")
    return isqrt(count)


def axial_frequencies(vision: Config, head_dim: int, theta: float) -> tuple[float, ...]:
    """Those of one axis, which turns half of a head."""
    rope = vision.section("rope_parameters")
    rope.require("rope_type", "default", "axial")
    if head_dim % 4:
        raise ModelError(f"{vision.origin}: the tower's heads must be a multiple of 4 wide")
    frequencies = rope.number("rope_theta", theta) ** -(np.arange(head_dim // 4) * 4 / head_dim)
    return tuple(frequencies.astype(np.float32).tolist())


class Transformer:
    """Each method appends its ops. Blocks read `normed`, and add their result to `stream`."""

    def __init__(self, vision: Config, heads: int, epsilon: float) -> None:
        for name in ("num_channels", "in_channels"):
            vision.require(name, CHANNELS)
        self.vision, self.heads, self.epsilon = vision, heads, epsilon
        self.width, self.patch = vision.count("hidden_size"), vision.count("patch_size", most=64)
        self.head_dim = vision.count("head_dim", self.width // heads, most=1024)
        self.pixels = Buffer("pixels", CHANNELS * self.patch**2)
        self.stream, self.normed = Buffer("stream", self.width), Buffer("normed", self.width)
        self.ops: list[ops.Op] = []

    def activation(self, field: str) -> ops.Activation:
        self.vision.require(field, *ACTIVATIONS)
        return ACTIVATIONS[self.vision.text(field, "gelu_pytorch_tanh")]

    def embed(self, processor: Config, side: int) -> None:
        """`side` is that of the table of positions."""
        processor.require("do_normalize", True)
        means, deviations = (channel_values(processor, n) for n in ("image_mean", "image_std"))
        self.ops.append(Patches(self.pixels, means, deviations))
        self.linear("v.patch_embd", self.pixels, self.stream, Role.POSITIONS)
        table = matrix(Role.POSITIONS, self.width, {"v.position_embd": side**2})
        self.ops.append(AddGridPosition(table, self.stream))

    def linear(
        self, name: str, source: Buffer, target: Buffer, role: Role, bias: bool = True
    ) -> None:
        weights = matrix(role, source.width, {name: target.width}, bias)
        adds = target == self.stream and role is not Role.POSITIONS
        self.ops.append(ops.Linear(source, target, weights, adds))

    def norm(self, name: str) -> None:
        gain, bias = (Tensor(f"{name}.{part}", (self.width,)) for part in ("weight", "bias"))
        self.ops.append(LayerNorm(self.stream, self.normed, gain, bias, self.epsilon))

    def layers(self, count: int, rotary: ops.Rotary | None = None) -> None:
        """SigLIP's, with the norm that follows them. Those that rotate store q, k and v as one."""
        inner = self.heads * self.head_dim
        qkv, attended = Buffer("qkv", 3 * inner), Buffer("attended", inner)
        hidden = Buffer("hidden", self.vision.count("intermediate_size"))
        queries, keys, values = qkv.split(*[(self.heads, self.head_dim)] * 3)
        for layer in (f"v.blk.{index}" for index in range(count)):
            self.norm(f"{layer}.ln1")
            if rotary:
                self.linear(f"{layer}.attn_qkv", self.normed, qkv, Role.QKV)
                self.ops += [ops.Rotate(queries, rotary), ops.Rotate(keys, rotary)]
            else:
                parts = {f"{layer}.attn_{part}": inner for part in "qkv"}
                self.ops.append(
                    ops.Linear(self.normed, qkv, matrix(Role.QKV, self.width, parts, True))
                )
            self.ops.append(InputAttention(queries, keys, values, attended, self.head_dim**-0.5))
            self.linear(f"{layer}.attn_out", attended, self.stream, Role.ATTENTION_OUT)
            self.norm(f"{layer}.ln2")
            self.linear(f"{layer}.ffn_up", self.normed, hidden, Role.GATE_UP)
            self.ops.append(ops.Activate(hidden.as_heads(1), self.activation("hidden_act")))
            self.linear(f"{layer}.ffn_down", hidden, self.stream, Role.DOWN)
        self.norm("v.post_ln")

    def merge(self, source: Buffer, side: int, averages: bool) -> Buffer:
        merged = Buffer("merged", self.width * (1 if averages else side**2))
        self.ops.append(MergePatches(source, merged, side, averages))
        return merged

    def finish(self, name: str, source: Buffer, text: Config, bias: bool = False) -> Program:
        """Projects to the language model's width."""
        result = Buffer("result", text.count("hidden_size"))
        self.linear(name, source, result, Role.DOWN, bias)
        return Program((*self.ops, Return(result)), vocab_size=0, max_context=0)


def siglip(vision: Config, processor: Config, merge: int) -> tuple[Transformer, int]:
    """Up to its last norm. Also the side, in pixels, of the square that it takes."""
    heads, size = vision.count("num_attention_heads", most=1024), vision.count("image_size")
    model = Transformer(vision, heads, vision.number("layer_norm_eps", 1e-6))
    if size % (model.patch * merge):
        raise ModelError(f"{vision.origin}: image_size must be a whole number of merged patches")
    model.embed(processor, size // model.patch)
    model.layers(vision.count("num_hidden_layers", most=1024))
    return model, size
