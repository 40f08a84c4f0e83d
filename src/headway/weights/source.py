"""Finds a checkpoint's folder, downloading it if need be."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headway.core.errors import ModelError
from headway.core.files import read_json_object
from headway.models.config import Config
from headway.models.families import build_program
from headway.models.layout import text_config
from headway.weights.checkpoint import WEIGHT_INDEX, Checkpoint, Safetensors, weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHT_INDEX,
]


def read_config(path: Path) -> Config:
    """From a config's file, or the folder that holds it."""
    file = path if path.is_file() else path / "config.json"
    return text_config(Config(read_json_object(file, ModelError)))


def find_model(model: str, revision: str | None = None) -> Path:
    """A complete copy on disk is used without asking the hub, so starting needs no network."""
    path = Path(model).expanduser()
    if path.is_dir() or (path.is_file() and _is_gguf(model)):
        return path
    if path.is_file():
        raise ModelError(f"{model} is not a .gguf file; give the folder that holds config.json")
    with _from_hub(model):
        if _is_gguf(model):
            return _download_gguf(*model.rsplit(":", 1), revision=revision)
        return _downloaded(model, revision) or _download(model, revision)


@contextmanager
def open_model(path: Path) -> Iterator[tuple[Path, Checkpoint]]:
    """A folder with the model's config and tokenizer, for the length of the block; its weights."""
    if path.is_dir():
        build_program(read_config(path))  # An unsupported model may well have other files.
        yield path, Safetensors(path)
        return
    from headway.weights.gguf import config, vocabulary
    from headway.weights.gguf.checkpoint import GgufCheckpoint
    from headway.weights.gguf.file import GgufFile

    file = GgufFile(path)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config.read_config(file)))
        tokenizer, settings = vocabulary.read_tokenizer(file)
        (folder / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        yield folder, GgufCheckpoint(file)


def _is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") or (":" in model and not Path(model).exists())


def choose_gguf(names: list[str], quant: str) -> list[str]:
    """The parts of the one model among these files that has this quantisation."""
    files = sorted(name for name in names if name.endswith(".gguf") and "mmproj" not in name)
    wanted = re.compile(rf"[-._/]{re.escape(quant)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    found = [name for name in files if wanted.search(f"/{name}")]
    if not found:
        raise ModelError(f"there is no {quant} among the GGUF files: {', '.join(files) or 'none'}")
    shortest = min(map(len, found))
    return [name for name in found if len(name) == shortest]


def _download_gguf(repo: str, quant: str, *, revision: str | None) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    from headway.weights.gguf.file import parts_of

    with suppress(ModelError, OSError):
        folder = Path(snapshot_download(repo, revision=revision, local_files_only=True))
        present = [str(file.relative_to(folder)) for file in folder.rglob("*.gguf")]
        if all(map(Path.exists, parts_of(first := folder / choose_gguf(present, quant)[0]))):
            return first
    names = choose_gguf(list_repo_files(repo, revision=revision), quant)
    return Path(snapshot_download(repo, revision=revision, allow_patterns=names), names[0])


def find_config(model: str, revision: str | None = None) -> Config:
    """The config of a file, a folder or a name on the hub. Only a GGUF's weights are fetched."""
    if _is_gguf(model):
        with open_model(find_model(model, revision)) as (folder, _):
            return read_config(folder)
    path = Path(model).expanduser()
    if path.exists():
        return read_config(path)
    with _from_hub(model):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        file = try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(file, str):
            file = hf_hub_download(model, "config.json", revision=revision)
    return read_config(Path(file).parent)


def stored_size(model: str, revision: str | None = None) -> int | None:
    """The bytes of a checkpoint's weight files, if they are on disk or the hub lists them."""
    path = Path(model).expanduser()
    if path.is_file() or _is_gguf(model):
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
    if (
        Path(model).is_absolute()
        or model.startswith((".", "~"))
        or model.lower().endswith((".json", ".gguf"))
    ):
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
