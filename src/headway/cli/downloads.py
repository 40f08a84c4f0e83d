"""`headway pull`, `list` and `remove`."""

from datetime import datetime
from typing import Annotated

import typer

from headway.cli.output import Output
from headway.core.errors import ModelError
from headway.core.sizes import format_size
from headway.web.sheet import Sheet, Table
from headway.weights.hub import download_for_images
from headway.weights.on_disk import find_on_disk, models_on_disk, remove_from_disk
from headway.weights.source import find_model

Names = Annotated[
    list[str], typer.Argument(metavar="MODEL...", help="Each a Hugging Face name, or REPO:QUANT.")
]


def pull(
    models: Names,
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit on the hub.")] = None,
) -> None:
    """Download models into Hugging Face's cache, unless they are there."""
    for model in models:
        path = find_model(model, revision)
        download_for_images(path)
        print(f"{model} is at {path}")


def list_models(
    json: Annotated[bool, typer.Option("--json", help="Write one JSON object.")] = False,
) -> None:
    """List the models in Hugging Face's cache."""
    models = models_on_disk()
    data = [{"name": m.name, "weight_bytes": m.size, "fetched_at": m.fetched_at} for m in models]
    rows = [
        (m.name, format_size(m.size), f"{datetime.fromtimestamp(m.fetched_at):%Y-%m-%d}")
        for m in models
    ]
    sheet = Sheet("Hugging Face's cache", {"models": data})
    if rows:
        sheet.tables.append(Table("Models", "on disk", rows, ("name", "weights", "fetched")))
    else:
        sheet.notes.append("It has no models. `headway pull MODEL` downloads one.")
    Output(json=json).show(sheet)


def remove(models: Names) -> None:
    """Delete models from Hugging Face's cache, which other programs share."""
    found = {model.name: model for model in map(find_on_disk, models)}
    for name, model in found.items():
        try:
            print(f"Removed {name}, which frees {format_size(remove_from_disk(model))}.")
        except OSError as error:
            raise ModelError(f"cannot remove {name}: {error.strerror}") from error
