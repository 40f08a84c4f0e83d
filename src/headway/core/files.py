"""Reading the small text files that people give us."""

import json
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import yaml

from headway.core.errors import HeadwayError


@contextmanager
def open_text(path: Path, failure: type[HeadwayError]) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise failure(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise failure(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_text(path: Path, failure: type[HeadwayError]) -> str:
    with open_text(path, failure) as file:
        return file.read()


def read_json_object(path: Path, failure: type[HeadwayError]) -> dict[str, Any]:
    return parse_json_object(read_text(path, failure), path, failure)


def parse_json_object(text: str, path: Path | str, failure: type[HeadwayError]) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise failure(f"{path} is damaged: it is not valid JSON ({error})") from error
    if not isinstance(fields, dict):
        raise failure(f"{path} is damaged: it does not hold a JSON object")
    return fields


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, so a key of digits stays whole, and refuses a repeated field."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem_mark=node.start_mark)
        return mapping


def read_yaml(path: Path, failure: type[HeadwayError]) -> Any:
    """Its errors quote nothing, since the file may hold keys."""
    try:
        return yaml.load(read_text(path, failure), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        tab = " (it has a tab; indent with spaces)" * (
            "'\\t'" in str(getattr(error, "problem", ""))
        )
        raise failure(f"{path} is not valid YAML{where}{tab}, or repeats a field there") from None


def beside(folder: Path, path: str | Path) -> Path:
    """A path that a file in this folder gives."""
    return folder / os.path.expanduser(path)  # noqa: PTH111  Path's raises for an unknown user.


def beside_if_there(folder: Path, text: str) -> str:
    """For a setting that is either a path or something else, such as a model's name."""
    path = str(beside(folder, text))
    # A folder of GGUF files may have a colon and a quantisation after it.
    candidates = [path, re.sub(r"(?<=[^/]):\w+$", "", path)]
    return path if any(map(os.path.exists, candidates)) else text


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Those that are not blank. Only a line feed ends one: JSON may hold other separators."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
