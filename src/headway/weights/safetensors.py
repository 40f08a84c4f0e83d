"""A folder as transformers saves it, with its weights in safetensors files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokenizers
from safetensors import SafetensorError, safe_open

from headway.core.errors import ModelError
from headway.core.files import read_json_object
from headway.models.config import Config
from headway.models.families import build_program, family_of, text_config
from headway.models.ops import Tensor
from headway.models.pooling import POOLING
from headway.models.stored import FLOAT_ENCODINGS, Encoding, StoredTensor, StoredTensors
from headway.weights.checkpoint import Checkpoint
from headway.weights.mapping import MappedFile
from headway.weights.quantised.config import read_scheme
from headway.weights.quantised.formats import ACTIVATION_SCALES, ARRAY_TYPES, join_quantised
from headway.weights.sentence_transformers import dense_weights, read_pooling
from headway.weights.template_files import find_templates
from headway.weights.tokenizer_files import read_named_tokens, read_tokenizer

WEIGHT_INDEX = "model.safetensors.index.json"

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SKIPPED = re.compile(
    # The parts that see and hear, and the layers that guess further tokens.
    r"(model\.)?(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|mtp)\..*"
    r"|(model\.)?(embed_vision|embed_audio|connector)\..*"
    r"|(model\.)?image_newline"
    # Older versions of transformers saved tables that they then computed afresh.
    r"|.*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
)


def is_text_model(name: str) -> bool:
    """Whether a tensor is not of a part that is known not to affect the text."""
    return not _SKIPPED.fullmatch(name)


def read_config(path: Path) -> Config:
    """From a config's file, or the folder that holds it."""
    file = path if path.is_file() else path / "config.json"
    given = Config(read_json_object(file, ModelError))
    # A config under another name is not the one that the files beside it describe.
    pooling = read_pooling(file.parent, given) if file.name == "config.json" else None
    return text_config(given).updated({POOLING: pooling} if pooling else {})


def check_config(folder: Path) -> None:
    """Refuses a model that is not served, whatever other files it has or lacks."""
    config = read_config(folder)
    build_program(config)
    read_scheme(config)


def weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / WEIGHT_INDEX
    if whole.exists() or not index.exists():
        return [whole]
    shards = read_json_object(index, ModelError).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"{index} is damaged: it has no weight_map")
    return sorted({folder / Path(str(name)).name for name in shards.values()})


def read_tensors(path: Path) -> Iterator[StoredTensor]:
    if not path.exists():
        raise ModelError(f"{path} is missing; Headway reads safetensors weights")
    try:
        with safe_open(path, framework="numpy"):
            pass  # The library checks the header, but gives out only copies of the tensors.
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or incomplete: {error}") from error
    file = MappedFile(path)
    header_end = 8 + int.from_bytes(file.data[:8], "little")
    header = json.loads(file.data[8:header_end])
    header.pop("__metadata__", None)
    for name, entry in header.items():
        (start, end), shape = entry["data_offsets"], tuple(entry["shape"])
        encoding = FLOAT_ENCODINGS.get(entry["dtype"])
        if encoding is None and entry["dtype"] in ARRAY_TYPES:
            encoding = Encoding(entry["dtype"], 1, ARRAY_TYPES[entry["dtype"]].itemsize)
        elif encoding is None:
            # A type that is not read is kept as plain bytes, so that it can be refused by name.
            encoding, shape = Encoding(entry["dtype"], 1, 1), (end - start,)
        yield file.tensor(name, encoding, shape, header_end + start)


def _same_values(first: StoredTensor, second: StoredTensor) -> bool:
    if first.shape != second.shape:
        return False
    return all(map(np.array_equal, first.slabs(), second.slabs()))


class Safetensors(Checkpoint):
    def __init__(self, folder: Path) -> None:
        config = read_config(folder)
        self._family = family_of(config)
        tensors: dict[str, StoredTensor] = {}
        files, later_layers = weight_files(folder), dense_weights(folder)
        for file in files:
            for tensor in read_tensors(file):
                # A multimodal checkpoint keeps its text model under a further name.
                name = tensor.name.replace("language_model.", "").replace("text_model.", "")
                if name in tensors:
                    raise ModelError(f"the weights in {folder} hold {name} twice")
                tensors[name] = tensor
        if POOLING in config.fields and _TABLE.removeprefix("model.") in tensors:
            tensors = {f"model.{name}": tensor for name, tensor in tensors.items()}
        for file in later_layers:
            tensors |= {f"{file.parent.name}.{each.name}": each for each in read_tensors(file)}
        try:
            join_quantised(tensors, read_scheme(config))
        except ModelError as error:
            raise ModelError(f"{folder}: {error}") from error
        if config.flag("tie_word_embeddings") and _HEAD in tensors:
            # As in transformers, a stored head that differs from the table is used all the same.
            if _TABLE not in tensors:
                tensors[_TABLE] = tensors.pop(_HEAD)
            elif _same_values(tensors[_TABLE], tensors[_HEAD]):
                del tensors[_HEAD]
            else:
                config = config.updated({"tie_word_embeddings": False})
        super().__init__(folder, files + later_layers, config, StoredTensors(tensors, str(folder)))

    def tensor(self, wanted: Tensor) -> StoredTensor:
        return self._family.find_tensor(wanted, self._stored, self.config)

    def tokenizer(self) -> tokenizers.Tokenizer:
        return read_tokenizer(self.path)

    def named_tokens(self) -> dict[str, str]:
        return read_named_tokens(self.path)

    def chat_templates(self) -> dict[str, str]:
        return find_templates(self.path)

    def generation_config(self) -> Config:
        file = self.path / "generation_config.json"
        return Config(read_json_object(file, ModelError) if file.exists() else {}, str(file))

    def _is_skipped(self, name: str) -> bool:
        if not is_text_model(name) or ACTIVATION_SCALES.fullmatch(name):
            return True
        if name == _HEAD and POOLING in self.config.fields:
            return True
        # AutoGPTQ gave every module a bias, of zeros where the model has none.
        tensor = self._stored[name]
        return name.endswith(".bias") and tensor.is_readable and not tensor.decode().any()
