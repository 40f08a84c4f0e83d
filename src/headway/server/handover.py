"""Passes the listening socket from a running server to the one that replaces it.

Both then hold the same socket and the same queue of connections, so none is refused or reset.
"""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

from headway.core.errors import OptionError

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 10
# Accepting fails at once for as long as the process has no file descriptor to spare.
_RETRY_SECONDS = 1


class Handover:
    """Servers meet at a Unix socket, which is passed on too."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._predecessor: socket.socket | None = None
        self._meeting = socket.socket(socket.AF_UNIX)

    def close(self) -> None:
        self._meeting.close()
        if self._predecessor:
            self._predecessor.close()

    def inherit(self) -> socket.socket | None:
        """The listener of the server that is running, if one is. That goes on serving for now."""
        path = self._path
        try:
            if path.exists() and not (path.is_socket() and path.stat().st_uid == os.geteuid()):
                raise OptionError(f"--handover-socket {path} exists, and is not this user's socket")
            with suppress(FileNotFoundError, ConnectionRefusedError):
                return self._receive()
            path.unlink(missing_ok=True)
            self._meeting.bind(str(path))
            path.chmod(0o600)
            self._meeting.listen()
        except TimeoutError:
            message = f"the server at {path} does not answer; it may be starting or being replaced"
            raise OptionError(message) from None
        except OSError as error:
            raise OptionError(f"cannot use {path}: {error.strerror or error}") from error
        return None

    def take_over(self) -> None:
        """Tells the predecessor that this server is ready."""
        if self._predecessor:
            with self._predecessor, suppress(OSError):  # It may have stopped meanwhile.
                self._predecessor.sendall(b"%d" % os.getpid())

    async def wait_for_successor(self, listener: socket.socket) -> int:
        """Gives its process id, once it is ready."""
        loop = asyncio.get_running_loop()
        self._meeting.setblocking(False)
        while True:
            with suppress(OSError), (await loop.sock_accept(self._meeting))[0] as successor:
                shared = [listener.fileno(), self._meeting.fileno()]
                socket.send_fds(successor, [b"%d" % os.getpid()], shared)
                logger.info("A new server is starting, and will take over once it is ready")
                if (answer := await loop.sock_recv(successor, 32)).isdigit():
                    return int(answer)
            logger.warning("The new server stopped before it was ready, so this one goes on")
            await asyncio.sleep(_RETRY_SECONDS)

    def _receive(self) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(str(self._path))
            process, descriptors, _, _ = socket.recv_fds(connection, 32, 2)
            if len(descriptors) != 2:
                raise TimeoutError
            self._predecessor = connection.dup()
        self._meeting.close()
        listener, self._meeting = (socket.socket(fileno=each) for each in descriptors)
        for each in (listener, self._meeting):
            each.set_inheritable(False)
        logger.info("This server will replace process %s", process.decode())
        return listener
