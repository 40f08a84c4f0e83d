"""The models in Hugging Face's cache, by the names that `serve` takes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from headway.core.errors import ModelError
from headway.weights.gguf.names import models_among, quant_of
from headway.weights.source import split_hub_name

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo


class OnDisk(NamedTuple):
    repo: str
    quant: str | None
    """None stands for the repository's safetensors."""
    files: list["CachedFileInfo"]

    @property
    def name(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo

    @property
    def size(self) -> int:
        """Revisions share the files that did not change."""
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())

    @property
    def fetched_at(self) -> float:
        return max(file.blob_last_modified for file in self.files)


def models_on_disk() -> list[OnDisk]:
    cache = _scan()
    models = [model for repo in cache.repos for model in _models_of(repo)] if cache else []
    return sorted(models, key=lambda model: model.name.lower())


def find_on_disk(name: str) -> OnDisk:
    """A name that could mean several downloads is refused."""
    repo, quant = split_hub_name(name)
    own = [model for model in models_on_disk() if model.repo.lower() == repo.lower()]
    exact = [model for model in own if (model.quant or "").lower() == (quant or "").lower()]
    if exact or (len(own) == 1 and not quant):
        return (exact or own)[0]
    if own:
        raise ModelError(f"name one of {', '.join(model.name for model in own)}")
    raise ModelError(f"{name} is not in Hugging Face's cache; `headway list` shows what is")


def remove_from_disk(model: OnDisk) -> int:
    """Returns the bytes freed. A repository's last model takes its remaining files with it."""
    cache = _scan()
    assert cache
    (repo,) = (each for each in cache.repos if each.cache_id == f"model/{model.repo}")
    if len(list(_models_of(repo))) == 1:
        # A copy of a repository has the same commits, so the search is kept to this one.
        own = replace(cache, repos=frozenset([repo]))
        strategy = own.delete_revisions(*(each.commit_hash for each in repo.revisions))
    else:
        strategy = cache.delete_files(*model.files)
    strategy.execute()
    return strategy.expected_freed_size


def _scan() -> "HFCacheInfo | None":
    from huggingface_hub import CacheNotFound, scan_cache_dir

    with suppress(CacheNotFound):
        return scan_cache_dir()
    return None


def _models_of(repo: "CachedRepoInfo") -> Iterator[OnDisk]:
    """A config that `size` fetched is not a model."""
    by_quant: defaultdict[str | None, list[CachedFileInfo]] = defaultdict(list)
    for revision in repo.revisions if repo.repo_type == "model" else ():
        for file in revision.files:
            name = str(file.file_path.relative_to(revision.snapshot_path))
            if models_among([name]):
                by_quant[quant_of(name)].append(file)
            elif Path(name).suffix == ".safetensors":
                by_quant[None].append(file)
    return (OnDisk(repo.repo_id, quant, files) for quant, files in by_quant.items())
