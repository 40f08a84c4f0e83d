"""Takes a server's flags from its config file and the environment, where none is typed."""

import logging
import os
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_type_hints

import typer

from headway.core.errors import OptionError
from headway.core.files import beside, beside_if_there, read_yaml
from headway.core.options import VARIABLE_PREFIX

logger = logging.getLogger(__name__)

_MAY_BE_PATHS = ("model", "draft_model", "chat_template")
_KEYS = ("api_key", "api_keys")
_REST = "headway.rest_of_file"


def take_settings(context: typer.Context, file: Path | None) -> Path | None:
    """The callback of the parameter that names the file. It runs before the others are read."""
    flags, defaults = _flags_of(context), {}
    from_file = _from_file(file, context) if file else ()
    for source, name, value in (*from_file, *_from_environment(flags)):
        defaults[flags[name].name] = _checked(context, flags[name], value, source)
    context.default_map = defaults
    return file


def rest_of_file(context: typer.Context) -> dict[str, Any]:
    """What the file holds besides flags. It is read only once, since it may be a pipe."""
    return dict(context.meta.get(_REST, {}))


def _flags_of(context: typer.Context) -> dict[str, Any]:
    """Those that a file or a variable may set, by their names there."""
    return {
        "model" if each.name == "models" else str(each.name): each
        for each in context.command.params
        if not each.is_eager
    }


def _is_repeated(flag: Any) -> bool:
    return bool(flag.multiple or flag.nargs == -1)


def _checked(context: typer.Context, flag: Any, value: Any, source: str) -> Any:
    values = value if isinstance(value, list) and _is_repeated(flag) else [value]
    if not all(isinstance(each, str) for each in values):
        raise OptionError(f"{source}: expected {'a list' if _is_repeated(flag) else 'one value'}")
    value = values if _is_repeated(flag) else value
    try:
        flag.process_value(context, value)
    except typer.BadParameter as error:
        raise OptionError(f"{source}: {error.message}") from error
    return value


def _from_file(path: Path, context: typer.Context) -> Iterator[tuple[str, str, Any]]:
    from headway.fleet.file import Fleet, as_field, known_settings

    flags, types = _flags_of(context), get_type_hints(context.command.callback)
    written = read_yaml(path, OptionError)
    try:
        given = known_settings(written, [*Fleet.model_fields, *flags])
    except ValueError as error:
        raise OptionError(f"{path}: top level: {error}") from error
    if given.get("version", "1") != "1":
        raise OptionError(f"{path}: version: expected 1; a newer Headway may read it")
    for name in written:
        if as_field(name) in _KEYS and as_field(name) not in given:
            raise OptionError(f"{path}: {name} is empty; leave it out to serve without keys")
    context.meta[_REST] = {name: given[name] for name in given.keys() - flags.keys()}
    # Links stay as they are, since new keys may arrive by a swap of one.
    folder = path.absolute().parent

    def placed(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [placed(name, each) for each in value]
        if isinstance(value, str) and Path in get_args(types.get(name)):
            return str(beside(folder, value))
        may_be_path = isinstance(value, str) and name in _MAY_BE_PATHS
        return beside_if_there(folder, value) if may_be_path else value

    for name in given.keys() & flags.keys():
        yield f"{path}: {name.replace('_', '-')}", name, placed(name, given[name])


def _from_environment(flags: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    names = {VARIABLE_PREFIX + name.upper(): name for name in flags}
    for variable, value in os.environ.items():
        if names.get(variable) in _KEYS and not value:
            logger.warning("%s is empty, so it sets no key", variable)
        # Kubernetes sets HEADWAY_PORT to an address like this if a service is named headway.
        if not variable.startswith(VARIABLE_PREFIX) or not value or value.startswith("tcp://"):
            continue
        if name := names.get(variable):
            listed = [each.strip() for each in value.split(",") if each.strip()]
            yield variable, name, listed if _is_repeated(flags[name]) else value
        elif close := get_close_matches(variable, names, 1, cutoff=0.92):
            logger.warning("%s is not used; did you mean %s?", variable, close[0])
