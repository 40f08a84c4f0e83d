"""Finds a checkpoint by the name that a user gave, and opens it in its format."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from headway.core.errors import ModelError
from headway.core.files import read_json_object
from headway.models.config import Config
from headway.weights import hub
from headway.weights.checkpoint import Checkpoint
from headway.weights.gguf.names import DEFAULT_QUANT, gguf_in_folder, is_gguf_file, is_gguf_listing
from headway.weights.headers import Listing, read_listing
from headway.weights.safetensors import Safetensors, check_config, read_config, weight_files

_HUB_ADDRESS = re.compile(r"^(https://)?(hf|huggingface)\.co/", re.IGNORECASE)


def split_hub_name(model: str) -> tuple[str, str | None]:
    """The repository, and any quantisation. `latest` is Ollama's tag for the default."""
    repo, _, quant = _HUB_ADDRESS.sub("", model).partition(":")
    return repo, DEFAULT_QUANT if quant.lower() == "latest" else quant or None


def find_model(model: str, revision: str | None = None) -> Path:
    """A complete copy on disk is used without asking the hub, so starting needs no network."""
    if gguf := _find_gguf(model, revision, hub.download_gguf):
        return gguf
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise ModelError(f"{model} is not a GGUF file; give the folder that holds config.json")
    repo = _HUB_ADDRESS.sub("", model)
    with hub.explaining_errors(repo):
        return hub.cached_folder(repo, revision) or hub.download_folder(repo, revision)


def open_checkpoint(path: Path) -> Checkpoint:
    if path.is_dir():
        check_config(path)
        return Safetensors(path)
    # The gguf package is slow to import.
    from headway.weights.gguf.checkpoint import Gguf

    return Gguf(path)


def describe_model(model: str, revision: str | None = None) -> tuple[Config, Checkpoint | None]:
    """The config of a file, a folder or a name on the hub, and its checkpoint if that is at hand.

    No weights are fetched, so the checkpoint of a GGUF file on the hub has only its header.
    """
    with TemporaryDirectory() as folder:
        fetch = partial(hub.fetch_gguf_headers, folder=Path(folder))
        if gguf := _find_gguf(model, revision, fetch):
            header = open_checkpoint(gguf)
            return header.config, header
    path = Path(model).expanduser()
    if not path.exists():
        repo = _HUB_ADDRESS.sub("", model)
        with hub.explaining_errors(repo):
            path = hub.download_config(repo, revision).parent
    if path.is_dir():
        # Weights that are at hand show whether the head is really tied.
        with suppress(ModelError):
            checkpoint = Safetensors(path)
            return checkpoint.config, checkpoint
    return _with_modelopt(read_config(path), path if path.is_dir() else path.parent), None


def _with_modelopt(config: Config, folder: Path) -> Config:
    """Earlier versions of ModelOpt describe the quantisation only in a file of their own."""
    file = folder / "hf_quant_config.json"
    if config.section("quantization_config").fields or not file.exists():
        return config
    scheme = Config(read_json_object(file, ModelError), str(file)).section("quantization")
    return config.updated({"quantization_config": scheme.fields | {"quant_method": "modelopt"}})


def find_config(model: str, revision: str | None = None) -> Config:
    return describe_model(model, revision)[0]


def list_tensors(model: str, revision: str | None = None) -> Listing | None:
    """Of a model's safetensors files, if they are on disk or on the hub."""
    path, repo = Path(model).expanduser(), _HUB_ADDRESS.sub("", model)
    if path.is_file():
        return None
    with suppress(ModelError, OSError):
        if folder := path if path.is_dir() else hub.cached_folder(repo, revision):
            return read_listing(weight_files(folder))
        with hub.explaining_errors(repo):
            return hub.fetch_listing(repo, revision)
    return None


def _find_gguf(
    model: str, revision: str | None, fetch: Callable[[str, str | None, str | None], Path]
) -> Path | None:
    """The file, or its first part, if the name stands for a GGUF model."""
    path = Path(model).expanduser()
    if path.is_file():
        return path if is_gguf_file(path) else None
    if path.is_dir():
        names = [str(file.relative_to(path)) for each in ("*", "*/*") for file in path.glob(each)]
        return gguf_in_folder(path, None) if is_gguf_listing(names) else None

    name, quant = split_hub_name(model)
    if quant and Path(name).expanduser().is_dir():
        return gguf_in_folder(Path(name).expanduser(), quant)
    if not quant and not _has_only_gguf(name, revision):
        return None
    with hub.explaining_errors(name):
        return hub.cached_gguf(name, quant, revision) or fetch(name, quant, revision)


def _has_only_gguf(repo: str, revision: str | None) -> bool:
    """A failure is left to show later, since a config on disk may be all that is wanted."""
    with suppress(ModelError), hub.explaining_errors(repo):
        return hub.has_only_gguf(repo, revision)
    return False
