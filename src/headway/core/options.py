"""Dataclasses whose fields are also a command's flags."""

from dataclasses import field, fields
from typing import Any, Literal, get_args, get_origin

from headway.core.errors import OptionError

VARIABLE_PREFIX = "HEADWAY_"
"""With a flag's name in capitals, it gives the environment variable that sets the flag."""


def option(
    default: Any, group: str, text: str, least: float | None = None, most: float = 2**30
) -> Any:
    """A whole `least` asks for a whole number."""
    return field(default=default, metadata={"group": group, "help": text, "range": (least, most)})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_options(options: Any) -> None:
    for each in fields(options):
        value, flag = getattr(options, each.name), flag_of(each.name)
        if get_origin(each.type) is Literal and value not in get_args(each.type):
            raise OptionError(
                f"{flag} must be one of {', '.join(get_args(each.type))}, not {value!r}"
            )
        least, most = each.metadata["range"]
        if least is None or (value is None and each.default is None):
            continue
        whole = isinstance(least, int)
        if not (isinstance(value, int if whole else int | float) and least <= value <= most):
            kind = "a whole number" if whole else "a number"
            raise OptionError(f"{flag} must be {kind} from {least} to {most}, not {value!r}")


def as_flags(options: Any) -> list[str]:
    """The flags that give these options."""
    flags = []
    for each in fields(options):
        value = getattr(options, each.name)
        if value == each.default:
            continue
        if isinstance(value, bool):
            flags.append(flag_of(each.name if value else f"no_{each.name}"))
        else:
            flags += [flag_of(each.name), str(value).removesuffix(".0" * isinstance(value, float))]
    return flags
