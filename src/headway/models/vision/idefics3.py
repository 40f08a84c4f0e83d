"""SmolVLM's tower. A picture is cut into tiles, and each goes through SigLIP by itself."""

from dataclasses import dataclass
from itertools import product
from math import isqrt
from typing import Any

from headway.models.config import Config
from headway.models.stored import StoredTensors
from headway.models.vision.blocks import SIGLIP_SPELLINGS, read_resample, siglip
from headway.models.vision.tower import (
    LANCZOS,
    Layout,
    Processor,
    Settings,
    Size,
    Tower,
    TowerFamily,
)

_FENCE = "<fake_token_around_image>"
_LONGEST_EDGE = 4096
_DEFAULTS = {
    "hidden_size": 1152,
    "image_size": 224,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_hidden_layers": 12,
    "patch_size": 32,
}


@dataclass(frozen=True, kw_only=True)
class Tiles(Processor):
    placeholder = row_token = "<image>"

    side: int
    longest_edge: int
    splits: bool

    def layout(self, size: Size) -> Layout:
        tile, whole = Size(self.side, self.side), [f"{_FENCE}<global-img>", _FENCE]
        shorter = int(self.longest_edge / (size.width / size.height))
        if size.width < size.height:
            shorter = int(self.longest_edge * (size.width / size.height))
        scaled = _like(size, self.longest_edge, max(1, shorter + shorter % 2))
        longer = self._in_tiles(self.longest_edge)
        aspect = scaled.width / scaled.height
        shorter = int(longer / aspect) if scaled.width >= scaled.height else int(longer * aspect)
        tiled = _like(scaled, longer, self._in_tiles(max(1, shorter)))
        if not self.splits or tiled == tile:
            return Layout([scaled, tile], whole)
        places = product(range(tiled.height // self.side), range(tiled.width // self.side))
        texts = [
            "\n" * (row > 0 and column == 0) + f"{_FENCE}<row_{row + 1}_col_{column + 1}>"
            for row, column in places
        ]
        return Layout([scaled, tiled], [*texts, f"\n\n{whole[0]}", whole[1]], tile)

    def _in_tiles(self, length: int) -> int:
        return length + -length % self.side


def _like(shape: Size, longer: int, shorter: int) -> Size:
    return Size(longer, shorter) if shape.width >= shape.height else Size(shorter, longer)


def idefics3(settings: Settings) -> Tower:
    given, merge = settings.processor, settings.model.count("scale_factor", 2, most=32)
    vision = Config(_DEFAULTS | settings.vision.fields, settings.model.origin)
    model, side = siglip(vision, given, merge)
    merged = model.merge(model.normed, merge, averages=False)
    given.section("max_image_size").require("longest_edge", side)
    tokens = (side // model.patch // merge) ** 2
    tiles_each_way = max(1, isqrt(max(0, settings.most_tokens // tokens - 1)))
    longest_edge = given.section("size").count("longest_edge", 4 * side, most=_LONGEST_EDGE)
    processor = Tiles(
        patch=model.patch,
        merge=merge,
        resample=read_resample(given, LANCZOS),
        most_tokens=tokens,
        side=side,
        longest_edge=min(longest_edge, tiles_each_way * side),
        splits=given.flag("do_image_splitting", True),
    )
    return Tower(model.finish("mm.model.fc", merged, settings.text), processor)


def _read_gguf(metadata: Config, tensors: StoredTensors, text: Config) -> dict[str, Any]:
    return {
        "scale_factor": metadata.fields.get("projector.scale_factor"),
        "processor": {"size": {"longest_edge": metadata.fields.get("preproc_image_size")}},
    }


TOWER = TowerFamily(
    model_types=("idefics3", "smolvlm"),
    text_types=("llama",),
    projector_type="idefics3",
    build=idefics3,
    processor=Tiles,
    spellings=SIGLIP_SPELLINGS | {"mm.model.fc": "connector.modality_projection.proj"},
    read_gguf=_read_gguf,
)
