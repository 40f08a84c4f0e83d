"""Reading the small text files that people give us."""

import json
from pathlib import Path
from typing import Any

from headway.core.errors import HeadwayError


def read_text(path: Path, failure: type[HeadwayError]) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise failure(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise failure(f"{path} is not UTF-8 text; save it as UTF-8") from error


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


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Those that are not blank. Only a line feed ends one: JSON may hold other separators."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
