"""The fleet file: models, and each one's replicas, resources and options."""

import os
import re
from dataclasses import asdict, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.files import beside, beside_if_there, read_yaml
from headway.core.sizes import parse_size
from headway.routing.router import Routing

MAX_MODELS, MAX_REPLICAS = 64, 1024

_Count = Annotated[int, Field(ge=1, le=MAX_REPLICAS)]
_Seconds = Annotated[float, Field(ge=0, le=86_400)]
_Size = Annotated[int, BeforeValidator(lambda text: parse_size(str(text)))]
_NOTHING = ("", "null", "~")


def as_field(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")


def known_settings(given: Any, known: list[str]) -> Any:
    """Keys may be spelt as flags are, and one with no value counts as left out."""
    if not isinstance(given, dict):
        raise ValueError(f"expected some of the keys {', '.join(known)}")
    spelt = {as_field(key): value for key, value in given.items()}
    if len(spelt) < len(given):
        raise ValueError("a key is given twice, in two spellings")
    for key in spelt.keys() - known:
        close = get_close_matches(key, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
        raise ValueError(f"{key!r:.60} is not a key here; {hint}")
    return {key: value for key, value in spelt.items() if value not in _NOTHING}


class _Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        return known_settings(given, list(cls.model_fields))


class Replicas(_Section):
    min: _Count = 1
    max: _Count = 1
    target: Annotated[int, Field(ge=1)] | None = None
    """Requests for each replica, above which more are started."""
    up_after: _Seconds = 15
    down_after: _Seconds = 300

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min, {self.min}, is above max, {self.max}")
        return self


class Resources(_Section):
    cores: Annotated[float, Field(ge=0.01, le=1024)] | None = None
    gpu_memory: _Size | None = None
    """Asks for a GPU of this size. Ray counts cards, and does not know their memory."""
    custom: dict[str, Annotated[float, Field(gt=0)]] = Field(default={})

    @field_validator("cores")
    @classmethod
    def _as_ray_takes_them(cls, cores: float) -> float:
        if cores > 1 and not cores.is_integer():
            raise ValueError("above 1, it must be a whole number")
        return cores

    @field_validator("custom")
    @classmethod
    def _not_built_in(cls, custom: dict[str, float]) -> dict[str, float]:
        if taken := custom.keys() & {"CPU", "GPU", "memory", "object_store_memory"}:
            raise ValueError(f"{min(taken)} is not a custom resource")
        return custom


class Entry(_Section):
    model: Annotated[str, Field(max_length=4096)]
    name: Annotated[str, Field(max_length=256)] = ""
    aliases: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[])
    replicas: Replicas = Replicas()
    resources: Resources = Resources()
    options: Options = Options()
    _given_options: list[str] = PrivateAttr(default=[])

    @property
    def own_options(self) -> dict[str, Any]:
        """Those that the file sets."""
        return {name: getattr(self.options, name) for name in self._given_options}

    @model_validator(mode="wrap")
    @classmethod
    def _note_given_options(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        entry = validate(given)
        options = known_settings(given, list(cls.model_fields)).get("options", {})
        entry._given_options = list(cls._serves_flags(options))
        return entry

    @field_validator("replicas", mode="before")
    @classmethod
    def _number_or_range(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return given
        if not (span := re.fullmatch(r"(\d+)(?: *- *(\d+))?", str(given))):
            raise ValueError("expected a number, a range such as 1-4, or min and max")
        return {"min": span[1], "max": span[2] or span[1]}

    @field_validator("options", mode="before")
    @classmethod
    def _serves_flags(cls, given: Any) -> Any:
        return known_settings(given, [each.name for each in fields(Options)])


class Fleet(_Section):
    version: Literal["1"] = "1"
    routing: Routing = "prefix"
    restart_wait: _Seconds = 120
    """How long a request waits when its model has no replica that can take it over."""
    models: Annotated[list[Entry], Field(min_length=1, max_length=MAX_MODELS)]


def read_fleet(path: Path) -> Fleet:
    return parse_fleet(read_yaml(path, OptionError), path)


def parse_fleet(given: object, path: Path) -> Fleet:
    try:
        fleet = Fleet.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = "".join(f"[{n}]" if isinstance(n, int) else f".{n}" for n in problem["loc"])
        cause = problem["msg"].removeprefix("Value error, ")
        raise OptionError(f"{path}: {key.lstrip('.') or 'top level'}: {cause}") from error
    names = set()
    for index, entry in enumerate(fleet.models):
        entry.name = entry.name or entry.model
        for name in (entry.name, *entry.aliases):
            if name in names:
                raise OptionError(f"{path}: models[{index}].name: {name!r} is used twice")
            names.add(name)
        _resolve_paths(entry, path.resolve().parent)
    return fleet


def fleet_text(model: str, replicas: int, options: Options, gpu_memory: int | None) -> str:
    """The file for one model. Paths are made absolute, since it may be saved anywhere."""

    def placed(text: str) -> str:
        return str(Path(text).resolve()) if os.path.exists(text) else text  # noqa: PTH110

    given = {name: v for name, v in asdict(options).items() if v != getattr(Options, name)}
    for name in given.keys() & {"chat_template", "draft_model"}:
        given[name] = placed(given[name])
    entry = {"model": placed(model), "name": model[-256:], "replicas": replicas, "options": given}
    if gpu_memory:
        entry["resources"] = {"gpu_memory": f"{gpu_memory // 2**20}MiB"}
    elif options.threads:
        entry["resources"] = {"cores": options.threads}
    return yaml.safe_dump({"version": 1, "models": [entry]}, sort_keys=False, allow_unicode=True)


def _resolve_paths(entry: Entry, folder: Path) -> None:
    """They are relative to the file, and a replica has another working folder and home."""

    def placed(path: Path | None) -> Path | None:
        return path and beside(folder, path)

    options = entry.options
    template, draft = options.chat_template, options.draft_model
    entry.model = beside_if_there(folder, entry.model)
    entry.options = replace(
        entry.options,
        chat_template=template and beside_if_there(folder, template),
        draft_model=draft and beside_if_there(folder, draft),
        trace=placed(options.trace),
        mmproj=placed(options.mmproj),
        allowed_local_media_path=placed(options.allowed_local_media_path),
    )
