"""API keys. No message here may quote the keys file, since any part of it could be a key."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from headway.core.errors import OptionError
from headway.core.files import read_yaml
from headway.core.request import Tenant
from headway.server.reloading import Reloader

PRIORITY_RANGE = 100


class Caller(BaseModel):
    """What a key permits. The defaults describe a server with one key or none."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    name: str = ""
    share: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1.0
    max_concurrent: Annotated[int, Field(ge=1)] | None = None
    best_priority: int = -PRIORITY_RANGE
    metrics_only: bool = False

    def tenant(self, user: str) -> Tenant:
        return Tenant(self.name, user, self.share, self.max_concurrent)

    def priority(self, wanted: int) -> int:
        return min(max(wanted, self.best_priority), PRIORITY_RANGE)


class _NamedKey(Caller):
    name: Annotated[str, Field(min_length=1, max_length=64)]
    key: Annotated[
        list[Annotated[str, Field(pattern=r"^[!-~]+$")]], Field(min_length=1, repr=False)
    ]
    """Several while one replaces another."""
    best_priority: Annotated[int, Field(ge=-PRIORITY_RANGE, le=PRIORITY_RANGE)] = 0

    @field_validator("key", mode="before")
    @classmethod
    def _one_or_several(cls, key: object) -> object:
        return [key] if isinstance(key, str) else key


class _KeysFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal["1"] = "1"
    keys: Annotated[list[_NamedKey], Field(min_length=1)]


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so the time taken says nothing about them."""
    return hashlib.sha256(key).digest()


class Keys:
    def __init__(self, api_key: str | None = None, file: Path | None = None) -> None:
        if api_key is not None and not api_key.strip():
            raise OptionError("--api-key is empty")
        self._api_key, self._file = api_key, file
        self.reloader = Reloader("keys", [file] if file else [], self._load)

    def _load(self) -> None:
        callers = {_digest(self._api_key.strip().encode()): Caller()} if self._api_key else {}
        names = set()
        for entry in _read_keys(self._file) if self._file else []:
            digests = [_digest(key.encode()) for key in entry.key]
            if entry.name in names or any(digest in callers for digest in digests):
                raise OptionError(
                    f"{self._file}: the name or the key of {entry.name!r} is used twice"
                )
            names.add(entry.name)
            callers |= dict.fromkeys(digests, entry)
        self._callers = callers

    @property
    def required(self) -> bool:
        return bool(self._callers)

    def caller(self, key: bytes) -> Caller | None:
        return self._callers.get(_digest(key)) if self._callers else Caller()


def _read_keys(file: Path) -> list[_NamedKey]:
    try:
        return _KeysFile.model_validate(read_yaml(file, OptionError)).keys
    except ValidationError as error:
        problem = error.errors()[0]
        names, message = problem["loc"], problem["msg"]
        if problem["type"] in ("extra_forbidden", "model_type"):
            model = _NamedKey if len(names) > 1 else _KeysFile
            names, message = (
                names[:2] if len(names) > 1 else (),
                f"expected only the fields {', '.join(model.model_fields)}",
            )
        where = ", ".join(f"entry {n + 1}" if isinstance(n, int) else n for n in names[:3])
        raise OptionError(f"{file}: {where or 'top level'}: {message}") from None
