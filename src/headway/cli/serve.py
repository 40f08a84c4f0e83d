"""`headway serve`."""

import gc
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from headway.cli.flags import (
    ApiKey,
    ApiKeys,
    Host,
    Origins,
    Port,
    flags_for,
)
from headway.cli.models import ModelArguments, wanted_models
from headway.cli.settings import rest_of_file, take_settings
from headway.config.options import Options
from headway.config.serving import Serving
from headway.core.errors import OptionError
from headway.core.sizes import parse_size
from headway.loader.load import load_any_model
from headway.loader.together import Models, Wanted, load_together
from headway.text.grammars.guide import Guides


def _prepare_to_serve(guides: Guides) -> None:
    import_module("headway.web.site")
    guides.prepare()


def _named(wanted: list[Wanted], names: list[str]) -> list[Wanted]:
    if len(wanted) > 1:
        raise OptionError(
            "--served-model-name is for one model. Repeat the flag for each of its names, or give "
            "several models their names in --config"
        )
    first, *others = dict.fromkeys([*names, *wanted[0].aliases])
    return [wanted[0]._replace(name=first, aliases=tuple(others))]


def _load(wanted: list[Wanted], flags: Options, max_memory: int | None) -> Models:
    if len(wanted) > 1 or max_memory:
        import_module("headway.web.site")  # Before the process's own memory is measured.
        models = load_together(wanted, flags, max_memory, Guides.prepare)
    else:
        ((name, source, own, _),) = wanted
        model = load_any_model(source, replace(flags, **own), _prepare_to_serve)
        models = Models.alone(name, model)
    return replace(models, aliases={alias: each.name for each in wanted for alias in each.aliases})


@flags_for("serving")
@flags_for("options")
def serve(
    context: typer.Context,
    models: ModelArguments = None,
    *,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A YAML file of flags, and of models with their own names and options.",
            envvar="HEADWAY_CONFIG",
            is_eager=True,
            callback=take_settings,
        ),
    ] = None,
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
    handover_socket: Annotated[
        Path | None,
        typer.Option(help="A server that is started with the same path replaces this one."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name that requests use. Repeatable. Default: MODEL."),
    ] = None,
    api_key: ApiKey = None,
    api_keys: ApiKeys = None,
    allowed_origins: Origins = None,
    serving: Serving,
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's APIs.

    Each flag can also come from the --config file, or from a variable such as HEADWAY_PORT.
    """
    from headway.server import listener
    from headway.server.handover import Handover
    from headway.server.headers import check_origins
    from headway.server.keys import Keys
    from headway.server.tls import Tls

    serving.logs.apply()
    keys, origins = Keys(api_key, api_keys), allowed_origins or []
    tls = Tls(serving) if serving.ssl_certfile else None
    check_origins(origins)
    rest = rest_of_file(context)
    wanted = wanted_models(models, config if "models" in rest else None, options, rest)
    budget = None if max_memory is None else max(1, parse_size(max_memory))
    if names := [name for name in served_model_name or () if name]:
        wanted = _named(wanted, names)
    with ExitStack() as stack:
        handover = None
        if handover_socket:
            handover = stack.enter_context(closing(Handover(handover_socket)))
        socket = stack.enter_context(listener.inherit_or_bind(host, port, handover))
        listener.warn_if_open(socket, keys)
        # Nearly all that a start allocates is kept, so collecting meanwhile would only slow it.
        gc.disable()
        try:
            loaded = _load(wanted, options, budget)
        finally:
            gc.enable()
        from headway.web.site import create_local_site

        listener.serve(create_local_site(loaded, keys, origins), socket, tls, handover)
