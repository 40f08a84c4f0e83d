"""The models that a command is given: by name, or in a file."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.files import read_yaml
from headway.loader.together import Wanted

logger = logging.getLogger(__name__)

ModelArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL...", help="Each a Hugging Face name, a folder, a GGUF file, or REPO:QUANT."
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A fleet file of models, each with its name and options."),
]


def wanted_models(
    names: list[str] | None, config: Path | None, flags: Options, contents: object = None
) -> list[Wanted]:
    """`contents` are the file's, if the caller has read it."""
    if bool(names) == bool(config):
        raise OptionError("give either one or more models, or a --config file that lists them")
    wanted = _from_file(config, contents) if config else [Wanted(n, n) for n in names or ()]
    if len({each.name for each in wanted}) < len(wanted):
        raise OptionError("a model is given twice; for two names, repeat --served-model-name")
    if len(wanted) == 1:
        return wanted
    if flags.revision:
        raise OptionError("--revision is for one model; give each its own in --config")
    if trace := flags.trace:
        # A trace holds one model's steps.
        files = [trace.with_stem(f"{trace.stem}-{n}") for n in range(1, len(wanted) + 1)]
        return [
            each._replace(own_options={"trace": file, **each.own_options})
            for each, file in zip(wanted, files, strict=True)
        ]
    return wanted


def _from_file(path: Path, contents: object) -> list[Wanted]:
    from headway.fleet.file import parse_fleet

    entries = parse_fleet(contents or read_yaml(path, OptionError), path).models
    if any({"replicas", "resources"} & entry.model_fields_set for entry in entries):
        logger.info("One process has one of each model, so replicas and resources are not used")
    return [Wanted(each.name, each.model, each.own_options, (*each.aliases,)) for each in entries]
