"""`headway serve`."""

import logging
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

import typer

from headway.assembly.load import load_model
from headway.assembly.options import Options
from headway.cli.flags import Host, ModelArgument, Port, ServedName, flags_for

logger = logging.getLogger(__name__)


@flags_for("options")
def serve(
    model: ModelArgument,
    *,
    options: Options,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    served_model_name: ServedName = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="HEADWAY_API_KEY", help="A key that clients must send.")
    ] = None,
    api_keys: Annotated[
        Path | None, typer.Option(help="A YAML file of named keys, with their shares and limits.")
    ] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    from headway.server import listener
    from headway.server.app import create_app
    from headway.server.keys import Keys
    from headway.web.site import add_pages

    keys = Keys(api_key, api_keys)
    with listener.bind(host, port) as socket:
        if not keys.required and not ip_address(socket.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach %s can use this server; see --api-key.", host)
        loaded, name = load_model(model, options), served_model_name or model
        app = create_app(loaded, name, keys)
        add_pages(app, loaded, name, keys)
        listener.serve(app, socket)
