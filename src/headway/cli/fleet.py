"""`headway fleet`."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from headway.cli.flags import ApiKey, ApiKeys, Host, Origins, Port, flags_for
from headway.cli.output import Output, check_writable
from headway.cli.settings import rest_of_file, take_settings
from headway.config.serving import Serving

logger = logging.getLogger(__name__)


@flags_for("serving")
@flags_for("output")
def fleet(
    context: typer.Context,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FLEET.yaml",
            help="The models to serve, and any flags.",
            is_eager=True,
            callback=take_settings,
        ),
    ],
    *,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKey = None,
    api_keys: ApiKeys = None,
    allowed_origins: Origins = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Join this Ray, instead of starting one."),
    ] = None,
    ray_listen: Annotated[
        str | None,
        typer.Option(metavar="IP:PORT", help="Let other machines join here. Default: loopback."),
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, help="Wait until Ray has this many.")] = 1,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the placement, and load nothing.")
    ] = False,
    output: Output,
    serving: Serving,
) -> None:
    """Serve several models and replicas behind one address, on Ray Serve."""
    from headway.fleet.cluster import connect, find_nodes
    from headway.fleet.file import parse_fleet
    from headway.fleet.placement import place, size_replicas
    from headway.fleet.sheet import placement_sheet
    from headway.server import listener
    from headway.server.headers import check_origins
    from headway.server.keys import Keys
    from headway.server.tls import Tls

    serving.logs.apply()
    described = parse_fleet(rest_of_file(context), file)
    keys, origins = Keys(api_key, api_keys), allowed_origins or []
    tls = Tls(serving) if serving.ssl_certfile else None
    check_origins(origins)
    check_writable(output.html, file, api_keys)
    demands = size_replicas(described)
    with ExitStack() as stack:
        socket = None if dry_run else stack.enter_context(listener.bind(host, port))
        logger.info("Ray is at %s", stack.enter_context(connect(address, ray_listen)))
        place(demands, find_nodes(nodes))
        output.show(placement_sheet(str(file), demands))
        if socket is None:
            return
        # Only now, because Ray reads its environment when it is imported.
        from headway.fleet.application import deployed
        from headway.fleet.front import create_front

        listener.warn_if_open(socket, keys)
        handles = stack.enter_context(deployed(file.stem, demands, bool(address), serving.logs))
        listener.serve(create_front(described, handles, keys, origins), socket, tls)
