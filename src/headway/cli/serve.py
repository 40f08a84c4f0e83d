"""`headway serve`."""

import gc
from dataclasses import replace
from importlib import import_module
from typing import Annotated

import typer

from headway.cli.flags import (
    ApiKey,
    ApiKeys,
    Host,
    Origins,
    Port,
    ServedName,
    flags_for,
)
from headway.cli.models import ConfigFile, ModelArguments, wanted_models
from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.sizes import parse_size
from headway.loader.load import load_any_model
from headway.loader.together import Models, Wanted, load_together
from headway.text.grammars.guide import Guides


def _prepare_to_serve(guides: Guides) -> None:
    import_module("headway.web.site")
    guides.prepare()


def _load(wanted: list[Wanted], flags: Options, max_memory: int | None) -> Models:
    if len(wanted) > 1 or max_memory:
        import_module("headway.web.site")  # Before the process's own memory is measured.
        return load_together(wanted, flags, max_memory, Guides.prepare)
    ((name, source, own),) = wanted
    return Models.alone(name, load_any_model(source, replace(flags, **own), _prepare_to_serve))


@flags_for("options")
def serve(
    models: ModelArguments = None,
    *,
    config: ConfigFile = None,
    max_memory: Annotated[
        str | None,
        typer.Option(
            help="For the whole process, such as 12GiB. Models that do not fit together load on "
            "demand. Default: 80% of what is free.",
            rich_help_panel="Memory",
        ),
    ] = None,
    options: Options,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    served_model_name: ServedName = None,
    api_key: ApiKey = None,
    api_keys: ApiKeys = None,
    allowed_origins: Origins = None,
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's APIs."""
    from headway.server import listener
    from headway.server.headers import check_origins
    from headway.server.keys import Keys

    keys, origins = Keys(api_key, api_keys), allowed_origins or []
    check_origins(origins)
    wanted = wanted_models(models, config, options)
    budget = None if max_memory is None else max(1, parse_size(max_memory))
    if served_model_name and len(wanted) > 1:
        raise OptionError("--served-model-name is for one model; give each its name in --config")
    if served_model_name:
        wanted = [wanted[0]._replace(name=served_model_name)]
    with listener.bind(host, port) as socket:
        listener.warn_if_open(socket, keys)
        # Nearly all that a start allocates is kept, so collecting meanwhile would only slow it.
        gc.disable()
        try:
            loaded = _load(wanted, options, budget)
        finally:
            gc.enable()
        from headway.web.site import create_local_site

        listener.serve(create_local_site(loaded, keys, origins), socket)
