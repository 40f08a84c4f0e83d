"""Fetches checkpoints from Hugging Face, through its own cache."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from headway.core.errors import ModelError
from headway.models.families import is_encoder
from headway.weights.gguf.names import (
    choose_gguf,
    choose_projector,
    gguf_in_folder,
    is_gguf_listing,
    parts_of,
)
from headway.weights.headers import Listing, TensorHeader
from headway.weights.safetensors import WEIGHT_INDEX, check_config, read_config, weight_files
from headway.weights.sentence_transformers import (
    MODULE_CONFIGS,
    MODULES,
    SETTINGS_FILES,
    dense_weights,
    module_files,
)

PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]

_CONFIGS = ["config.json", "tokenizer_config.json", *SETTINGS_FILES, MODULE_CONFIGS]
_SMALL_FILES = [
    *_CONFIGS,
    "generation_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,
    "additional_chat_templates/*.jinja",
    WEIGHT_INDEX,
]


@contextmanager
def explaining_errors(model: str) -> Iterator[None]:
    """For any use of the hub: a failure becomes a ModelError that says what to do."""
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
        raise ModelError(
            f"{model} is not a folder, and Hugging Face did not supply it: {_reason(error)}"
        ) from error


def _reason(error: BaseException) -> str:
    from huggingface_hub import errors, get_token

    # The client wraps some refusals in an error about its cache.
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, errors.HfHubHTTPError):
        cause = cause.__cause__
    if cause is None:
        lines = str(error).strip().splitlines()
        return lines[0] if lines else type(error).__name__

    if get_token():
        advice = "check that the token in HF_TOKEN, or from `hf auth login`, gives access to it"
    else:
        advice = "set HF_TOKEN to a token that gives access to it"
    said = f" The hub says: {cause.server_message}" if cause.server_message else ""
    if isinstance(cause, errors.GatedRepoError):
        return f"the model is gated. Accept its terms on its page, and {advice}.{said}"
    if isinstance(cause, errors.RepositoryNotFoundError):
        return f"no public model has that name. If it is private, {advice}.{said}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"the model has no such revision.{said}"
    if isinstance(cause, errors.EntryNotFoundError):
        return f"it lacks the file {Path(cause.response.url.path).name}.{said}"
    status = cause.response.status_code
    if status in (401, 403):
        return f"access was refused with status {status}; {advice}.{said}"
    return f"it answered with status {status}.{said}"


def _cached_configs(model: str, revision: str | None) -> Path | None:
    """The folder, if it has config.json and all that says how to pool an encoder's rows."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if not all(map(Path.exists, module_files(folder))):
        return None
    # transformers fetches an encoder without these files, and they decide its results.
    is_known = try_to_load_from_cache(model, MODULES, revision=revision) is not None
    return folder if is_known or not is_encoder(read_config(folder)) else None


def _download_small_files(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    if (folder / "config.json").exists() and not _cached_configs(model, revision):
        with suppress(errors.EntryNotFoundError):  # The cache then knows that there is none.
            hf_hub_download(model, MODULES, revision=revision)
    return folder


def _all_weights(folder: Path) -> list[Path]:
    return weight_files(folder) + dense_weights(folder)


def cached_folder(model: str, revision: str | None) -> Path | None:
    folder = _cached_configs(model, revision)
    if folder and all(map(Path.exists, [folder / "tokenizer.json", *_all_weights(folder)])):
        return folder
    return None


def download_folder(model: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    folder = _download_small_files(model, revision, _SMALL_FILES)
    # An unsupported model is refused before its gigabytes are fetched.
    check_config(folder)
    weights = [str(file.relative_to(folder)) for file in _all_weights(folder)]
    return Path(snapshot_download(model, revision=revision, allow_patterns=weights))


def download_config(model: str, revision: str | None) -> Path:
    folder = _cached_configs(model, revision) or _download_small_files(model, revision, _CONFIGS)
    return folder / "config.json"


def fetch_listing(model: str, revision: str | None) -> Listing:
    from huggingface_hub import get_safetensors_metadata

    files = get_safetensors_metadata(model, revision=revision).files_metadata.values()
    described = [each for file in files for each in file.tensors.items()]
    tensors = [TensorHeader(name, each.dtype, tuple(each.shape)) for name, each in described]
    return Listing(sum(tensor.bytes for tensor in tensors), tensors)


def cached_gguf(repo: str, quant: str | None, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(ModelError, OSError, ValueError):
        # Wanting no file, since the client refuses a snapshot that lacks any that is wanted.
        folder = snapshot_download(
            repo, revision=revision, local_files_only=True, ignore_patterns="*"
        )
        first = gguf_in_folder(Path(folder), quant)
        if all(map(Path.exists, parts_of(first))):
            return first
    return None


def download_gguf(repo: str, quant: str | None, revision: str | None) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    listed = list_repo_files(repo, revision=revision)
    names = choose_gguf(repo, listed, quant)
    patterns = [glob.escape(name) for name in (*names, *choose_projector(names[0], listed))]
    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns), names[0])


def download_for_images(model: Path) -> None:
    """What a model in the cache needs to see, which whoever fetched it may have left out."""
    from huggingface_hub import list_repo_files, snapshot_download

    snapshots = [each for each in (model, *model.parents) if each.parent.name == "snapshots"]
    if not snapshots or not (cached := snapshots[0].parents[1]).name.startswith("models--"):
        return
    repo, commit = cached.name.removeprefix("models--").replace("--", "/"), snapshots[0].name
    with explaining_errors(repo):
        listed = list_repo_files(repo, revision=commit)
        names = [name for name in PROCESSOR_FILES if name in listed]
        if model.is_file():
            names = choose_projector(model.name, listed)
        if names:
            snapshot_download(repo, revision=commit, allow_patterns=list(map(glob.escape, names)))


def fetch_gguf_headers(repo: str, quant: str | None, revision: str | None, folder: Path) -> Path:
    """Returns the first part. The files have their true sizes, and hold no weights."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, list_repo_files

    from headway.weights.gguf.remote import copy_header

    names = choose_gguf(repo, list_repo_files(repo, revision=revision), quant)
    for name in names:
        url = hf_hub_url(repo, name, revision=revision)
        size = get_hf_file_metadata(url).size or 0
        copy_header(partial(_fetch_range, url), size, folder / Path(name).name)
    return folder / Path(names[0]).name


def _fetch_range(url: str, start: int, end: int) -> bytes:
    from huggingface_hub import get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True) as reply:
        hf_raise_for_status(reply)
        if reply.status_code != 206:
            raise ModelError(f"{url} cannot be read in part; download it, and give its path")
        return bytes(reply.read())


def has_only_gguf(repo: str, revision: str | None) -> bool:
    """Whether a repository's weights are GGUF files. Many of those also have a config.json."""
    if cached_folder(repo, revision):
        return False
    # Only now, since this is slow to import.
    from huggingface_hub import list_repo_files

    is_cached = cached_gguf(repo, None, revision) is not None
    return is_cached or is_gguf_listing(list_repo_files(repo, revision=revision))
