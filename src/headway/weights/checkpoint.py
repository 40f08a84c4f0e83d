"""Reads tensors from a folder of safetensors files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from headway.core.errors import ModelError
from headway.core.files import read_json_object
from headway.models.ops import Tensor

WEIGHT_INDEX = "model.safetensors.index.json"

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
_SLAB_ELEMENTS = 2**22


def weight_files(folder: Path) -> list[Path]:
    index = folder / WEIGHT_INDEX
    if not index.exists():
        return [folder / "model.safetensors"]
    shards = read_json_object(index, ModelError).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"{index} is damaged: it has no weight_map")
    return sorted({folder / Path(str(name)).name for name in shards.values()})


@contextmanager
def _open(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            yield tensors
    except FileNotFoundError as error:
        raise ModelError(f"{file} is missing; Headway reads safetensors weights") from error
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{file} is damaged or incomplete: {error}") from error


class _Entry(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


def slab_rows(tensor: Tensor) -> int:
    return max(64, _SLAB_ELEMENTS // tensor.shape[-1] // 64 * 64)


class Checkpoint(ABC):
    @abstractmethod
    def check(self, tensors: Iterable[Tensor]) -> None: ...

    @abstractmethod
    def dtype(self, tensor: Tensor) -> np.dtype[Any]:
        """The type that keeps the tensor's precision."""

    @abstractmethod
    def slabs(self, tensor: Tensor) -> Iterator[NDArray[Any]]:
        """A tensor's rows as floats, a few megabytes at a time."""

    def floats(self, *tensors: Tensor) -> NDArray[np.float32]:
        """The tensors, end to end."""
        return np.concatenate(
            [slab.astype(np.float32) + each.offset for each in tensors for slab in self.slabs(each)]
        )


class Safetensors(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        for file in weight_files(folder):
            with _open(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    view = tensors.get_slice(name)
                    # A multimodal checkpoint keeps its text model under a further name.
                    self._entries[name.replace("language_model.", "")] = _Entry(
                        file, name, view.get_dtype(), tuple(view.get_shape())
                    )

    def check(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            entry = self._entries.get(tensor.name)
            if entry is None:
                raise ModelError(f"the weights in {self._folder} lack the tensor {tensor.name}")
            if entry.shape != tensor.shape:
                raise ModelError(
                    f"{entry.file}: {tensor.name} has shape {entry.shape}, but config.json "
                    f"implies {tensor.shape}"
                )
            if entry.dtype not in _DTYPES:
                raise ModelError(
                    f"{entry.file}: {tensor.name} is {entry.dtype}; Headway reads BF16, F16 and F32"
                )

    def dtype(self, tensor: Tensor) -> np.dtype[Any]:
        return _DTYPES[self._entries[tensor.name].dtype]

    def slabs(self, tensor: Tensor) -> Iterator[NDArray[Any]]:
        entry = self._entries[tensor.name]
        rows = slab_rows(tensor)
        for first in range(0, tensor.shape[0], rows):
            # Closing the file unmaps it, so what has been read does not stay resident.
            with _open(entry.file) as tensors:
                slab = tensors.get_slice(entry.name)[first : min(first + rows, tensor.shape[0])]
            yield slab
