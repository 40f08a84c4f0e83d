"""Gives commands the fields of option classes as flags."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from headway.core.options import flag_of

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A Hugging Face name, a folder, a GGUF file, or REPO:QUANT."
    ),
]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
ServedName = Annotated[str | None, typer.Option(help="The name that requests use. Default: MODEL.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="HEADWAY_API_KEY", help="A key that clients must send.")
]
ApiKeys = Annotated[
    Path | None, typer.Option(help="A YAML file of named keys and their limits. It is reloaded.")
]
Origins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ORIGIN", help="A site whose pages may call this server, or *. Repeatable."
    ),
]

Command = Callable[..., None]


def flags_for(parameter: str, *without: str) -> Callable[[Command], Command]:
    """Replaces a parameter with a flag for each field of its class, but for some or a group."""

    def decorate(command: Command) -> Command:
        parameters = dict(inspect.signature(command).parameters)
        kind = parameters.pop(parameter).annotation
        chosen = [f for f in fields(kind) if not {f.name, f.metadata["group"]} & {*without}]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            given[parameter] = kind(**{option.name: given.pop(option.name) for option in chosen})
            command(**given)

        for option in chosen:
            flag = flag_of(option.name)
            described = typer.Option(
                f"{flag}/--no-{flag[2:]}" if option.default is True else flag,
                help=option.metadata["help"],
                rich_help_panel=option.metadata["group"],
            )
            annotation: Any = Annotated[option.type, described]
            parameters[option.name] = inspect.Parameter(
                option.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=option.default,
                annotation=annotation,
            )
        run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        run.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return run

    return decorate
