"""Gives commands the engine's options as flags."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from headway.assembly.options import Options, flag_of

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a folder.")
]
ServedName = Annotated[str | None, typer.Option(help="The name that requests use. Default: MODEL.")]

Command = Callable[..., None]


def engine_flags(*, without: str = "") -> Callable[[Command], Command]:
    """Replaces a command's `options` parameter with a flag for each option outside one group."""
    chosen = [option for option in fields(Options) if option.metadata["group"] != without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            options = Options(**{option.name: given.pop(option.name) for option in chosen})
            command(options=options, **given)

        parameters = [
            p for p in inspect.signature(command).parameters.values() if p.name != "options"
        ]
        for option in chosen:
            flag = flag_of(option.name)
            described = typer.Option(
                f"{flag}/--no-{flag[2:]}" if option.type is bool else flag,
                help=option.metadata["help"],
                rich_help_panel=option.metadata["group"],
            )
            annotation: Any = Annotated[option.type, described]
            parameters.append(
                inspect.Parameter(
                    option.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=option.default,
                    annotation=annotation,
                )
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
