"""Gemma 4's tower, which scales a picture to a fixed number of patches and keeps its shape."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from headway.models import ops
from headway.models.config import Config
from headway.models.decoder import matrix
from headway.models.encoder_ops import InputAttention
from headway.models.ops import Buffer, Role, Tensor
from headway.models.stored import StoredTensor, StoredTensors
from headway.models.vision.blocks import CHANNELS, Transformer, axial_frequencies, read_resample
from headway.models.vision.ops import ACROSS, DOWN, AddAxisPosition, Clamp, Patches, Standardize
from headway.models.vision.tower import (
    BICUBIC,
    Layout,
    Processor,
    Settings,
    Size,
    Tower,
    TowerFamily,
)

# One tensor holds both tables, in this order.
_POSITIONS = {"v.position_embd.across": ACROSS, "v.position_embd.down": DOWN}
_DEFAULTS = {
    "head_dim": 64,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 16,
    "num_key_value_heads": 12,
    "patch_size": 16,
    "position_embedding_size": 10_240,
}


@dataclass(frozen=True, kw_only=True)
class FixedArea(Processor):
    placeholder = row_token = "<|image|>"

    def layout(self, size: Size) -> Layout:
        unit = self.patch * self.merge
        scale = math.sqrt(self.most_tokens * unit**2 / (size.width * size.height))
        tokens = [math.floor(scale * each / unit) for each in size]
        if 0 in tokens:
            longer = min(max(size) // min(size), self.most_tokens)
            tokens = [longer, 1] if size.width > size.height else [1, longer]
        return Layout([Size(tokens[0] * unit, tokens[1] * unit)], ["<|image>", "<image|>"])


class _Layers(Transformer):
    """They have Gemma's norms and no biases. A small model's clamp each product at both ends."""

    def product(self, name: str, source: Buffer, target: Buffer, role: Role) -> None:
        def clamp(end: str, source: Buffer, target: Buffer) -> Clamp:
            return Clamp(
                source, target, *(Tensor(f"{name}.{end}_{m}", (1,)) for m in ("min", "max"))
            )

        if not self.vision.flag("use_clipped_linears"):
            self.linear(name, source, target, role, bias=False)
            return
        clamped = Buffer("clamped", source.width)
        self.ops.append(clamp("input", source, clamped))
        self.linear(name, clamped, target, role, bias=False)
        self.ops.append(clamp("output", target, target))

    def norm(self, name: str, adds: bool = False) -> None:
        ends = (self.normed, self.stream) if adds else (self.stream, self.normed)
        self.ops.append(
            ops.RmsNorm(*ends, Tensor(f"{name}.weight", (self.width,)), self.epsilon, adds)
        )

    def attention(self, layer: str) -> None:
        views, kv_heads = [], self.vision.count("num_key_value_heads")
        each = axial_frequencies(self.vision, self.head_dim, 100.0)
        self.norm(f"{layer}.ln1")
        for part, heads in (("q", self.heads), ("k", kv_heads), ("v", kv_heads)):
            target = Buffer(part, heads * self.head_dim)
            self.product(f"{layer}.attn_{part}", self.normed, target, Role.QKV)
            views.append(view := target.as_heads(heads))
            if part == "v":
                self.ops.append(ops.HeadNorm(view, None, self.epsilon))
                continue
            gain = Tensor(f"{layer}.attn_{part}_norm.weight", (self.head_dim,))
            self.ops.append(ops.HeadNorm(view, gain, self.epsilon))
            for half, axis in zip(
                view.split_heads(self.head_dim // 2), (ACROSS, DOWN), strict=True
            ):
                self.ops.append(ops.Rotate(half, ops.Rotary(each, axes=(axis,) * len(each))))
        queries, keys, values = views
        attended = Buffer("attended", queries.width)
        self.ops.append(InputAttention(queries, keys, values, attended, scale=1.0))
        self.product(f"{layer}.attn_out", attended, self.normed, Role.ATTENTION_OUT)
        self.norm(f"{layer}.attn_post_norm", adds=True)

    def mlp(self, layer: str) -> None:
        gate, up = (Buffer(name, self.vision.count("intermediate_size")) for name in ("gate", "up"))
        self.norm(f"{layer}.ln2")
        self.product(f"{layer}.ffn_gate", self.normed, gate, Role.GATE_UP)
        self.product(f"{layer}.ffn_up", self.normed, up, Role.GATE_UP)
        activation = self.activation("hidden_activation")
        self.ops.append(ops.Gate(up.as_heads(1), gate.as_heads(1), up, activation))
        self.product(f"{layer}.ffn_down", up, self.normed, Role.DOWN)
        self.norm(f"{layer}.ffn_post_norm", adds=True)


def gemma4(settings: Settings) -> Tower:
    given, text = settings.processor, settings.text
    vision = Config(_DEFAULTS | settings.vision.fields, settings.model.origin)
    given.refuse("do_normalize")
    heads, merge = vision.count("num_attention_heads"), vision.count("pooling_kernel_size", 3, 32)
    model = _Layers(vision, heads, vision.number("rms_norm_eps", 1e-6))
    given.require("patch_size", model.patch)
    given.require("pooling_kernel_size", merge)
    model.ops.append(Patches(model.pixels, (0.5,) * CHANNELS, (0.5,) * CHANNELS))
    model.linear("v.patch_embd", model.pixels, model.stream, Role.POSITIONS, bias=False)
    positions = vision.count("position_embedding_size")
    for name, axis in _POSITIONS.items():
        table = matrix(Role.POSITIONS, model.width, {name: positions})
        model.ops.append(AddAxisPosition(table, model.stream, axis))
    for index in range(vision.count("num_hidden_layers", most=1024)):
        model.attention(f"v.blk.{index}")
        model.mlp(f"v.blk.{index}")

    # Dividing the means and the epsilon stands for multiplying the rows by the root of the width.
    merged, root = model.merge(model.stream, merge, averages=True), model.width**0.5
    if vision.flag("standardize"):
        means = Tensor("v.std_bias", (model.width,), factor=1 / root)
        model.ops.append(Standardize(merged, means, Tensor("v.std_scale", (model.width,))))
    model.ops.append(ops.HeadNorm(merged.as_heads(1), None, model.epsilon / model.width))
    most = min(given.count("max_soft_tokens", 280), settings.most_tokens, positions // merge)
    resample = read_resample(given, BICUBIC)
    is_two_way = text.fields.get("use_bidirectional_attention") == "vision"
    return Tower(
        model.finish("mm.input_projection", merged, text),
        FixedArea(patch=model.patch, merge=merge, resample=resample, most_tokens=most),
        two_way="sliding" if is_two_way else "never",
        filler=settings.model.section("text_config").count("pad_token_id", 0, least=0),
    )


def _channels_first(tensor: StoredTensor, wanted: str) -> StoredTensor:
    if wanted != "v.patch_embd.weight" or tensor.shape[-1] % CHANNELS:
        return tensor
    return tensor.permute(np.arange(tensor.shape[-1]).reshape(-1, CHANNELS).T.ravel(), axis=-1)


def _one_axis(tensor: StoredTensor, wanted: str) -> StoredTensor:
    table = wanted.removesuffix(".weight")
    return tensor.select(list(_POSITIONS).index(table)) if table in _POSITIONS else tensor


def _read_gguf(metadata: Config, tensors: StoredTensors, text: Config) -> dict[str, Any]:
    head_dim = tensors["v.blk.0.attn_q_norm.weight"].shape[0]
    vision = {
        "head_dim": head_dim,
        "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // head_dim,
        "pooling_kernel_size": metadata.fields.get("projector.scale_factor"),
        "position_embedding_size": tensors["v.position_embd.weight"].shape[-2],
        "rms_norm_eps": metadata.fields.get("attention.layer_norm_epsilon"),
        "standardize": "v.std_bias" in tensors,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
    }
    # The files do not say. Of the published models, only those with per-layer inputs are causal.
    is_small = text.fields.get("hidden_size_per_layer_input")
    attention = {"use_bidirectional_attention": None if is_small else "vision"}
    return {"vision_config": vision, "text": attention}


_PRODUCTS = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_IN_A_LAYER = {
    **{f"{own}.weight": f"{theirs}.linear.weight" for own, theirs in _PRODUCTS.items()},
    **_PRODUCTS,
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
TOWER = TowerFamily(
    model_types=("gemma4",),
    text_types=("gemma4_text",),
    projector_type="gemma4v",
    build=gemma4,
    processor=FixedArea,
    spellings={
        **{f"v.blk.N.{own}": f"encoder.layers.N.{theirs}" for own, theirs in _IN_A_LAYER.items()},
        "v.position_embd.weight": "patch_embedder.position_embedding_table",
        "v.patch_embd": "patch_embedder.input_proj",
        "v.std_bias": "std_bias",
        "v.std_scale": "std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    },
    aliases={f"{name}.weight": "v.position_embd.weight" for name in _POSITIONS},
    read_gguf=_read_gguf,
    from_safetensors=_channels_first,
    from_either=_one_axis,
)
