"""The listening socket, and the server's life on it."""

import asyncio
import gc
import logging
import signal
import socket
import time
from contextlib import AsyncExitStack
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from headway.core.errors import OptionError
from headway.server.connection import Connection
from headway.server.handover import Handover
from headway.server.keys import Keys
from headway.server.tls import Tls

logger = logging.getLogger(__name__)

# A client that takes no data for this long is dropped, which frees what was waiting for it.
STALLED_CLIENT_SECONDS = 60

_BACKLOG = 2048
# uvicorn does not count a connection until its TLS handshake is done.
_HANDSHAKE_SECONDS = 2


def bind(host: str, port: int) -> socket.socket:
    """Claims the address without listening, so that a clash shows before the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_SECONDS * 1000
        )
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OptionError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


def inherit_or_bind(host: str, port: int, handover: Handover | None) -> socket.socket:
    listener = handover.inherit() if handover else None
    if not listener:
        return bind(host, port)
    with bind(host, 0) as probe:
        wanted = probe.getsockname()[0]
    held_host, held_port = listener.getsockname()[:2]
    if held_host != wanted or port not in (0, held_port):
        listener.close()
        raise OptionError(
            f"the server to be replaced listens on {held_host}:{held_port}, not {host}:{port}"
        )
    return listener


def warn_if_open(listener: socket.socket, keys: Keys) -> None:
    host = listener.getsockname()[0]
    if not keys.required and not ip_address(host).is_loopback:
        logger.warning("Anyone who can reach %s can use this server; see --api-key.", host)


class Server(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, tls: Tls | None = None, handover: Handover | None = None
    ) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            log_config=None,
            access_log=False,
            ws="none",
            # Clients keep idle connections for a minute, and closing one fails its next request.
            timeout_keep_alive=75,
            backlog=_BACKLOG,
        )
        config.load()
        config.ssl = tls.context if tls else None
        super().__init__(config)
        self._tls, self._handover = tls, handover

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup(sockets)
        (self._listener,) = sockets
        host, port = self._listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        logger.info("Serving on %s://%s:%d", "https" if self._tls else "http", host, port)

    async def main_loop(self) -> None:
        async with AsyncExitStack() as stack:
            if self._tls:
                await stack.enter_async_context(self._tls.reloader.running())
            if self._handover:
                self._handover.take_over()
                stack.callback(asyncio.create_task(self._give_way(self._handover)).cancel)
            await super().main_loop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._handover:
            self._handover.close()
        if in_flight := len(self.server_state.tasks):
            logger.info("Stopping once the requests in flight are done: %d", in_flight)
        await super().shutdown(sockets)
        logger.info("Stopped")

    async def _give_way(self, handover: Handover) -> None:
        """Idle connections stay open, since a client may be sending on one at this moment."""
        successor, state = await handover.wait_for_successor(self._listener), self.server_state
        handover.close()
        for server in self.servers:
            server.close()
        # Each client is told to reconnect with its next answer.
        for headers in (self.config.encoded_headers, state.default_headers):
            headers.append((b"connection", b"close"))
        logger.info(
            "Process %d has taken over the port. Draining %d requests on %d connections",
            *(successor, len(state.tasks), len(state.connections)),
        )
        earliest = time.monotonic() + _HANDSHAKE_SECONDS
        while state.connections or time.monotonic() < earliest:
            await asyncio.sleep(0.1)
        self.should_exit = True


def serve(
    app: ASGIApp, listener: socket.socket, tls: Tls | None = None, handover: Handover | None = None
) -> None:
    """Returns after SIGTERM, Ctrl-C or a handover, once the requests in flight are done."""
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise OptionError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    server = Server(app, tls, handover)
    # uvicorn raises the signal again once it has drained, which would otherwise be fatal.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    # Keeps what was loaded out of later collections, which would stall every stream.
    gc.freeze()
    server.run([listener])
