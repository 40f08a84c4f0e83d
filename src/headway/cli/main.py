"""The `headway` command."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from headway.cli.bench import bench
from headway.cli.calibrate import calibrate
from headway.cli.chat import chat
from headway.cli.check import check
from headway.cli.downloads import list_models, pull, remove
from headway.cli.fleet import fleet
from headway.cli.lab import lab
from headway.cli.plan import plan
from headway.cli.run import run
from headway.cli.serve import serve
from headway.cli.simulate import simulate
from headway.cli.size import size
from headway.core.errors import HeadwayError
from headway.core.logs import LogSettings, log_is_json

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (serve, run, size, check, calibrate, simulate, bench, plan, lab, fleet, chat):
    app.command()(command)
for name, each in (("pull", pull), ("list", list_models), ("remove", remove)):
    app.command(name)(each)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("headway"))
        raise typer.Exit


@app.callback()
def _headway(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Serve language models to many users at once, on your own machine."""


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # The tokenizer's own thread pool would only compete with the engine's.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    LogSettings().apply()
    try:
        app(prog_name="headway")
    except HeadwayError as error:
        if log_is_json():
            logging.getLogger("headway").error("%s", error)
        else:
            print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
