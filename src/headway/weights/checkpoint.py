"""A model as any file format gives it: config, tensors, tokenizer, templates and defaults."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from headway.core.errors import ModelError
from headway.models.config import Config
from headway.models.families import family_of
from headway.models.ops import Tensor
from headway.models.stored import StoredTensor, StoredTensors

_MOST_NAMED = 5


class Tensors(ABC):
    """Opening them reads their headers. Weights are read only when they are decoded."""

    def __init__(
        self, path: Path, files: list[Path], config: Config, stored: StoredTensors
    ) -> None:
        self.path = path
        self._files = {file.resolve(): file.stat() for file in files}
        self.config = config
        self._stored = stored

    @abstractmethod
    def tensor(self, wanted: Tensor) -> StoredTensor:
        """One of a program's tensors, in its stored type and in the program's order."""

    @abstractmethod
    def _is_ignored(self, name: str) -> bool:
        """Whether a stored tensor that the program does not use is known to have no effect."""

    def check(self, tensors: Iterable[Tensor]) -> None:
        """Refuses the checkpoint unless it holds a program's tensors, and nothing unknown."""
        for wanted in tensors:
            stored = self.tensor(wanted)
            if not stored.is_readable:
                raise ModelError(
                    f"{self.path}: {stored.name} is {stored.encoding.name}, a type that Headway "
                    "does not read"
                )
            if stored.shape != wanted.shape:
                raise ModelError(
                    f"{self.path}: {stored.name} has shape {stored.shape}, but the model's config "
                    f"implies {wanted.shape}"
                )
        unused = self._stored.unused().items()
        unknown = [tensor.name for name, tensor in unused if not self._is_ignored(name)]
        if unknown:
            more = len(unknown) - _MOST_NAMED
            names = ", ".join(unknown[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
            raise ModelError(
                f"{self.path} holds {names}, which Headway's {self.config.text('model_type')} "
                "has no use for; replies could be wrong if that were left out"
            )

    def identity(self) -> str:
        """Changes whenever the weights' files or the config do."""
        files = [
            (str(path), state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)
            for path, state in self._files.items()
        ]
        return repr((files, self.config.fields))

    def slabs(self, tensor: Tensor) -> Iterator[NDArray[np.float32]]:
        """A tensor's rows as floats, a few megabytes at a time."""
        return self.tensor(tensor).slabs()

    def floats(self, *tensors: Tensor) -> NDArray[np.float32]:
        """The tensors, end to end."""
        return np.concatenate(
            [(slab + each.offset) * each.factor for each in tensors for slab in self.slabs(each)]
        )


class Checkpoint(Tensors):
    @abstractmethod
    def tokenizer(self) -> tokenizers.Tokenizer:
        """A new one, which the caller may change."""

    @abstractmethod
    def named_tokens(self) -> dict[str, str]:
        """The spellings of `bos_token` and its like, by the names that chat templates use."""

    @abstractmethod
    def chat_templates(self) -> dict[str, str]:
        """By name, such as "default" and "tool_use"."""

    @abstractmethod
    def generation_config(self) -> Config:
        """The end-of-text ids and sampling defaults, under transformers' names."""

    @abstractmethod
    def _is_skipped(self, name: str) -> bool:
        """Whether a stored tensor belongs to a part that is known not to affect the text."""

    def _is_ignored(self, name: str) -> bool:
        return family_of(self.config).ignores(name, self.config) or self._is_skipped(name)
