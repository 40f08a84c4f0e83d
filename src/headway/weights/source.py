"""Finds a checkpoint's folder, downloading it if need be."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headway.core.errors import ModelError
from headway.core.files import read_json_object
from headway.models.config import Config
from headway.models.families import build_program
from headway.weights.checkpoint import WEIGHT_INDEX, weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHT_INDEX,
]


def read_config(folder: Path) -> Config:
    return Config(read_json_object(folder / "config.json", ModelError))


def find_model(model: str, revision: str | None = None) -> Path:
    """A complete copy on disk is used without asking the hub, so starting needs no network."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise ModelError(f"{model} is a file; give the folder that holds config.json")
    with _from_hub(model):
        return _downloaded(model, revision) or _download(model, revision)


def find_config(model: str, revision: str | None = None) -> Config:
    """The config of a file, a folder or a name on the hub. No weights are fetched."""
    path = Path(model).expanduser()
    if path.exists():
        return read_config(path) if path.is_dir() else Config(read_json_object(path, ModelError))
    with _from_hub(model):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        file = try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(file, str):
            file = hf_hub_download(model, "config.json", revision=revision)
    return read_config(Path(file).parent)


def stored_size(model: str, revision: str | None = None) -> int | None:
    """The bytes of a checkpoint's weight files, if they are on disk or the hub lists them."""
    path = Path(model).expanduser()
    if path.is_file():
        return None
    with suppress(ModelError, OSError):
        if folder := path if path.is_dir() else _downloaded(model, revision):
            return sum(file.stat().st_size for file in weight_files(folder))
        with _from_hub(model):
            from huggingface_hub import model_info

            files = model_info(model, revision=revision, files_metadata=True).siblings or []
        shards = [f for f in files if Path(f.rfilename).match("model*.safetensors")]
        return sum(f.size or 0 for f in shards if "/" not in f.rfilename) or None
    return None


@contextmanager
def _from_hub(model: str) -> Iterator[None]:
    if Path(model).is_absolute() or model.startswith((".", "~")) or model.endswith(".json"):
        raise ModelError(f"{model} does not exist")
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise ModelError(
            f"{model} is not a folder, and Hugging Face did not supply it: {reason}"
        ) from error


def _downloaded(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [folder / "tokenizer.json", *weight_files(folder)]
    return folder if all(file.exists() for file in needed) else None


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES))
    # An unsupported model is refused before its gigabytes are fetched.
    build_program(read_config(folder))
    weights = [file.name for file in weight_files(folder)]
    return Path(snapshot_download(model, revision=revision, allow_patterns=weights))
