"""`headway lab`."""

from headway.cli.flags import Host, Port


def lab(host: Host = "127.0.0.1", port: Port = 8001) -> None:
    """Explore batching, paging and sizing in a browser, with no model loaded."""
    from headway.server import listener
    from headway.web.site import create_lab_app

    with listener.bind(host, port) as socket:
        listener.serve(create_lab_app(), socket)
