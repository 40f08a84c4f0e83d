"""The tower of Qwen3.5 and 3.6, which takes a picture whole, at close to its own size."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from headway.core.errors import InvalidRequest, ModelError
from headway.models import ops
from headway.models.config import Config
from headway.models.ops import Buffer, Matrix, Role, Tensor
from headway.models.rotary import rope_settings
from headway.models.stored import StoredTensor, StoredTensors
from headway.models.vision.blocks import (
    CHANNELS,
    Transformer,
    axial_frequencies,
    read_resample,
    side_of,
)
from headway.models.vision.ops import ACROSS, DOWN
from headway.models.vision.tower import (
    BICUBIC,
    Layout,
    Processor,
    Settings,
    Size,
    Tower,
    TowerFamily,
)

_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_MOST_ASPECT = 200
_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}


@dataclass(frozen=True, kw_only=True)
class NearestSize(Processor):
    placeholder = row_token = "<|image_pad|>"
    in_text = "<|vision_start|>{}<|vision_end|>"

    least_pixels: int
    most_pixels: int

    def layout(self, size: Size) -> Layout:
        if max(size) > _MOST_ASPECT * min(size):
            message = f"An image may be at most {_MOST_ASPECT} times as long as it is wide."
            raise InvalidRequest(message, "messages")
        unit, pixels = self.patch * self.merge, size.width * size.height
        tokens = [round(each / unit) for each in size]
        if math.prod(tokens) * unit**2 > self.most_pixels:
            shrink = math.sqrt(pixels / self.most_pixels)
            tokens = [max(1, math.floor(each / shrink / unit)) for each in size]
        elif math.prod(tokens) * unit**2 < self.least_pixels:
            stretch = math.sqrt(self.least_pixels / pixels)
            tokens = [math.ceil(each * stretch / unit) for each in size]
        return Layout([Size(tokens[0] * unit, tokens[1] * unit)], ["", ""])


def qwen3_5(settings: Settings) -> Tower:
    vision = Config(_DEFAULTS | settings.vision.fields, settings.model.origin)
    vision.refuse("deepstack_visual_indexes")
    vision.require("temporal_patch_size", len(_FRAMES))
    model = Transformer(vision, vision.count("num_heads", 16, most=1024), epsilon=1e-6)
    model.embed(settings.processor, side_of(vision, "num_position_embeddings", 2304))
    # A picture is a video of two equal frames.
    second = Matrix(Role.POSITIONS, (Tensor(_FRAMES[1], (model.width, model.pixels.width)),))
    model.ops.append(ops.Linear(model.pixels, model.stream, second, accumulate=True))
    each = axial_frequencies(vision, model.head_dim, 10_000.0)
    rotary = ops.Rotary(each * 2, axes=(DOWN,) * len(each) + (ACROSS,) * len(each))
    model.layers(vision.count("depth", 27, most=1024), rotary)
    merge = vision.count("spatial_merge_size", 2, most=32)
    merged = model.merge(model.normed, merge, averages=False)
    hidden = Buffer("merger", merged.width)
    model.linear("mm.0", merged, hidden, Role.GATE_UP)
    model.ops.append(ops.Activate(hidden.as_heads(1), "exact_gelu"))
    program = model.finish("mm.2", hidden, settings.text, bias=True)
    return Tower(
        program, _processor(settings, model.patch, merge), sections=_sections(settings.text)
    )


def _processor(settings: Settings, patch: int, merge: int) -> NearestSize:
    given, area = settings.processor, (patch * merge) ** 2
    given.require("patch_size", patch)
    given.require("merge_size", merge)
    size, limit = given.section("size"), 2**31
    least = given.count("min_pixels", size.count("shortest_edge", 64 * area, limit), limit)
    most = given.count("max_pixels", size.count("longest_edge", limit, limit), limit)
    most = min(most, settings.most_tokens * area)
    return NearestSize(
        patch=patch,
        merge=merge,
        resample=read_resample(given, BICUBIC),
        most_tokens=max(1, most // area),
        least_pixels=min(least, most),
        most_pixels=most,
    )


def _sections(text: Config) -> tuple[int, ...]:
    rope = rope_settings(text)
    rope.require("mrope_interleaved", True)
    given = Config({"mrope_section": [11, 11, 10]} | rope.fields, text.origin)
    return tuple(given.counts("mrope_section", 3))


def _one_frame(tensor: StoredTensor, wanted: str) -> StoredTensor:
    if wanted not in _FRAMES:
        return tensor
    if tensor.shape[1:3] != (CHANNELS, len(_FRAMES)):
        raise ModelError(f"{tensor.name} has shape {tensor.shape}, and so not two frames")
    columns = np.arange(math.prod(tensor.shape[1:])).reshape(CHANNELS, len(_FRAMES), -1)
    own = columns[:, _FRAMES.index(wanted)].ravel()
    return tensor.reshape(tensor.shape[0], columns.size).permute(own, axis=-1)


def _read_gguf(metadata: Config, tensors: StoredTensors, text: Config) -> dict[str, Any]:
    vision = {
        "depth": metadata.fields.get("block_count"),
        "num_heads": metadata.fields.get("attention.head_count"),
        "num_position_embeddings": tensors["v.position_embd.weight"].shape[0],
        "spatial_merge_size": metadata.fields.get("spatial_merge_size"),
    }
    return {"vision_config": vision}


TOWER = TowerFamily(
    model_types=("qwen3_5", "qwen3_5_moe"),
    text_types=("qwen3_5_text", "qwen3_5_moe_text"),
    projector_type="qwen3vl_merger",
    build=qwen3_5,
    processor=NearestSize,
    spellings={
        _FRAMES[1]: "patch_embed.proj.weight",
        "v.patch_embd": "patch_embed.proj",
        "v.position_embd": "pos_embed",
        "v.blk.N.ln1": "blocks.N.norm1",
        "v.blk.N.attn_qkv": "blocks.N.attn.qkv",
        "v.blk.N.attn_out": "blocks.N.attn.proj",
        "v.blk.N.ln2": "blocks.N.norm2",
        "v.blk.N.ffn_up": "blocks.N.mlp.linear_fc1",
        "v.blk.N.ffn_down": "blocks.N.mlp.linear_fc2",
        "v.post_ln": "merger.norm",
        "mm.0": "merger.linear_fc1",
        "mm.2": "merger.linear_fc2",
    },
    read_gguf=_read_gguf,
    from_safetensors=_one_frame,
)
