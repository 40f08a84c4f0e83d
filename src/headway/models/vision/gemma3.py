"""Gemma 3's tower: SigLIP over a picture that is squeezed into a square."""

from dataclasses import dataclass
from typing import Any

from headway.core.errors import ModelError
from headway.models import ops
from headway.models.config import Config
from headway.models.ops import Tensor
from headway.models.stored import StoredTensor, StoredTensors
from headway.models.vision.blocks import SIGLIP_SPELLINGS, read_resample, side_of, siglip
from headway.models.vision.tower import (
    BILINEAR,
    Layout,
    Processor,
    Settings,
    Size,
    Tower,
    TowerFamily,
)

_GAIN, _PROJECTION = "mm.soft_emb_norm.weight", "mm.input_projection"
_DEFAULTS = {
    "hidden_size": 768,
    "image_size": 224,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "patch_size": 16,
}


@dataclass(frozen=True, kw_only=True)
class Square(Processor):
    placeholder, row_token = "<start_of_image>", "<image_soft_token>"

    side: int

    def layout(self, size: Size) -> Layout:
        return Layout([Size(self.side, self.side)], ["\n\n<start_of_image>", "<end_of_image>\n\n"])


def gemma3(settings: Settings) -> Tower:
    given, vision = settings.processor, Config(_DEFAULTS | settings.vision.fields)
    given.refuse("do_pan_and_scan")
    tokens_each_way = side_of(settings.model, "mm_tokens_per_image", 256)
    merge = max(1, vision.count("image_size") // vision.count("patch_size") // tokens_each_way)
    model, side = siglip(vision, given, merge)
    if side != model.patch * merge * tokens_each_way:
        raise ModelError(f"{vision.origin}: mm_tokens_per_image does not fit image_size")
    for name in ("height", "width"):
        given.section("size").require(name, side)
    merged = model.merge(model.normed, merge, averages=True)
    model.ops.append(ops.RmsNorm(merged, merged, Tensor(_GAIN, (model.width,)), model.epsilon))
    processor = Square(
        patch=model.patch,
        merge=merge,
        resample=read_resample(given, BILINEAR),
        most_tokens=tokens_each_way**2,
        side=side,
    )
    return Tower(model.finish(_PROJECTION, merged, settings.text), processor, two_way="always")


def _with_offset(tensor: StoredTensor, wanted: str) -> StoredTensor:
    return tensor.map(lambda values: values + 1) if wanted == _GAIN else tensor


def _transposed(tensor: StoredTensor, wanted: str) -> StoredTensor:
    return tensor.transpose() if wanted.startswith(_PROJECTION) else tensor


def _read_gguf(metadata: Config, tensors: StoredTensors, text: Config) -> dict[str, Any]:
    patches = metadata.count("image_size") // metadata.count("patch_size")
    return {"mm_tokens_per_image": (patches // metadata.count("projector.scale_factor", 4)) ** 2}


TOWER = TowerFamily(
    model_types=("gemma3",),
    text_types=("gemma3_text",),
    projector_type="gemma3",
    build=gemma3,
    processor=Square,
    spellings=SIGLIP_SPELLINGS
    | {
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        f"{_PROJECTION}.weight": "multi_modal_projector.mm_input_projection_weight",
    },
    read_gguf=_read_gguf,
    from_safetensors=_with_offset,
    from_either=_transposed,
    unused=(".head.",),
)
