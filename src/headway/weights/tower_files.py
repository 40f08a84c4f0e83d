"""A vision tower's tensors and settings: in its model's folder, or in an `mmproj` file."""

import re
from collections.abc import Collection
from pathlib import Path

from headway.core.errors import ModelError
from headway.core.files import read_json_object
from headway.models.config import Config
from headway.models.ops import Tensor
from headway.models.stored import StoredTensor, StoredTensors
from headway.models.vision import TOWERS
from headway.models.vision.tower import Settings, TowerFamily
from headway.weights import hub
from headway.weights.checkpoint import Checkpoint, Tensors
from headway.weights.gguf.names import choose_projector
from headway.weights.safetensors import read_tensors, weight_files

# Versions of transformers have nested the tower under different names.
_IN_SAFETENSORS = re.compile(
    r"(?:model\.)?(?:(?:vision_tower\.|visual\.|vision_model\.)+(.*)"
    r"|((?:connector|multi_modal_projector|embed_vision)\..*))"
)
_LAYER = re.compile(r"(?<=^v\.blk\.)\d+")
_PULL = "if the model is from the hub, run `headway pull` on it"
_VISION_KEYS = {
    "hidden_size": "embedding_length",
    "image_size": "image_size",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "num_attention_heads": "attention.head_count",
    "num_hidden_layers": "block_count",
    "patch_size": "patch_size",
}


class TowerFiles(Tensors):
    family: TowerFamily
    settings: Settings

    def tensor(self, wanted: Tensor) -> StoredTensor:
        name = self.family.aliases.get(wanted.name, wanted.name)
        tensor = self.family.from_either(self._find(name, wanted.name), wanted.name)
        # The embedding of patches is stored as a convolution.
        return tensor.reshape(*wanted.shape) if len(tensor.shape) == 4 else tensor

    def _find(self, name: str, wanted: str) -> StoredTensor:
        return self._stored[name]

    def _is_ignored(self, name: str) -> bool:
        return any(part in f".{name}" for part in self.family.unused)


class _InFolder(TowerFiles):
    def __init__(self, folder: Path, family: TowerFamily, settings: Settings) -> None:
        self.family, self.settings, files = family, settings, weight_files(folder)
        tensors = {
            found[1] or found[2]: tensor
            for file in files
            for tensor in read_tensors(file)
            if (found := _IN_SAFETENSORS.fullmatch(tensor.name))
        }
        super().__init__(folder, files, settings.model, StoredTensors(tensors, str(folder)))

    def _find(self, name: str, wanted: str) -> StoredTensor:
        layer, pattern = _LAYER.search(name), _LAYER.sub("N", name)
        spellings = self.family.spellings
        own = max((each for each in spellings if f"{pattern}.".startswith(f"{each}.")), key=len)
        theirs = spellings[own].replace(".N.", f".{layer[0]}.") if layer else spellings[own]
        return self.family.from_safetensors(self._stored[theirs + pattern[len(own) :]], wanted)


class _Projector(TowerFiles):
    def __init__(self, path: Path, family: TowerFamily, text: Config, most_tokens: int) -> None:
        from headway.weights.gguf.file import GgufFile  # The gguf package is slow to import.

        file = GgufFile(path)
        kind = file.get("clip.vision.projector_type") or file.get("clip.projector_type")
        if kind != family.projector_type:
            raise ModelError(f"{path} is of type {kind!r:.40}, not {family.projector_type!r}")
        metadata = Config(file.section("clip.vision"), str(path))
        metadata.require("projection_dim", text.count("hidden_size"))
        stored = StoredTensors(_with_up_first(file.tensors, metadata), str(path))
        own = family.read_gguf(metadata, stored, text)
        vision = {name: metadata.fields.get(key) for name, key in _VISION_KEYS.items()}
        vision["intermediate_size"] = stored["v.blk.0.ffn_up.weight"].shape[0]
        own["vision_config"] = vision | own.get("vision_config", {})
        model = Config(own | {"model_type": family.model_types[0]}, str(path))
        colours = {name: metadata.fields.get(name) for name in ("image_mean", "image_std")}
        processor = Config(colours | own.get("processor", {}), str(path))
        self.family = family
        self.settings = Settings(model, processor, text.updated(own.get("text", {})), most_tokens)
        super().__init__(path, [path], model, stored)

    def _is_ignored(self, name: str) -> bool:
        return name.startswith(("a.", "mm.a."))  # The same file may hold an audio tower.


def _with_up_first(tensors: dict[str, StoredTensor], metadata: Config) -> dict[str, StoredTensor]:
    """Earlier converters gave each of an MLP's matrices the other's name."""
    up = tensors.get("v.blk.0.ffn_up.weight")
    if not up or up.shape[-1] == metadata.count("embedding_length"):
        return tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("|".join(other), lambda m: other[m[0]], name): t for name, t in tensors.items()}


def open_tower(
    checkpoint: Checkpoint, tokens: Collection[str], most_tokens: int, projector: Path | None
) -> TowerFiles | None:
    """None for a model that has no tower. `tokens` are those that its vocabulary adds."""
    path, text = checkpoint.path, checkpoint.config
    families = [each for each in TOWERS if text.text("model_type") in each.text_types]
    family = next((each for each in families if each.processor.placeholder in tokens), None)
    if projector and not family:
        raise ModelError(f"Headway has no vision tower for {path}")
    if not family:
        return None
    if projector or path.is_file():
        return _Projector(Path(projector or _find_projector(path)), family, text, most_tokens)
    model = Config(read_json_object(path / "config.json", ModelError), str(path / "config.json"))
    if (
        model.fields.get("model_type") not in family.model_types
        or "vision_config" not in model.fields
    ):
        return None
    return _InFolder(path, family, Settings(model, _read_processor(path), text, most_tokens))


def _find_projector(model: Path) -> Path:
    """Beside the model, or one folder up where each quantisation has its own."""
    files = [*model.parent.glob("*mmproj*"), *model.parent.parent.glob("*mmproj*")]
    if not (found := choose_projector(model.name, map(str, files))):
        raise ModelError(f"there is no mmproj file beside {model.name}; see --mmproj, or {_PULL}")
    return Path(found[0])


def _read_processor(folder: Path) -> Config:
    older, newer = (folder / name for name in hub.PROCESSOR_FILES)
    if newer.exists():
        whole = Config(read_json_object(newer, ModelError), str(newer))
        if (nested := whole.section("image_processor")).fields:
            return nested
    if not older.exists():
        raise ModelError(f"{older} is missing; {_PULL}")
    return Config(read_json_object(older, ModelError), str(older))
