"""A GGUF file's metadata and tensors, in one part or several."""

import re
from pathlib import Path
from typing import Any

import gguf

from headway.core.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def parts_of(path: Path) -> list[Path]:
    match = _PART.search(path.name)
    if not match:
        return [path]
    stem, count = path.name[: match.start()], int(match[2])
    return [path.with_name(f"{stem}-{n:05}-of-{count:05}.gguf") for n in range(1, count + 1)]


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        readers = []
        for part in parts_of(path):
            try:
                readers.append(gguf.GGUFReader(part))
            except FileNotFoundError as error:
                raise ModelError(f"{part} is missing") from error
            except (OSError, ValueError, LookupError, OverflowError) as error:
                raise ModelError(f"{part} is damaged, incomplete or not GGUF: {error}") from error
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self._fields[key].contents() if key in self._fields else default
        except UnicodeDecodeError as error:
            raise ModelError(f"{self.path} is damaged: {key} is not UTF-8") from error

    def need(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ModelError(f"{self.path} has no {key}")
        return value
