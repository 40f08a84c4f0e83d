"""HTTPS, by uvicorn's own options, with a certificate that can be renewed in place."""

import ssl

from uvicorn.config import SSL_PROTOCOL_VERSION, create_ssl_context

from headway.config.serving import Serving
from headway.core.errors import OptionError
from headway.server.reloading import Reloader


class Tls:
    def __init__(self, options: Serving) -> None:
        self._options = options
        files = (options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs)
        self._files = [file for file in files if file]
        self.reloader = Reloader("certificate", self._files, self._load)
        self.context = self._latest
        self.context.sni_callback = self._use_latest

    def _load(self) -> None:
        given = self._options
        try:
            self._latest = create_ssl_context(
                str(given.ssl_certfile),
                given.ssl_keyfile,
                # Without one, OpenSSL would ask at the terminal.
                given.ssl_keyfile_password or " ",
                SSL_PROTOCOL_VERSION,
                given.ssl_cert_reqs,
                given.ssl_ca_certs,
                None,
            )
        except OSError as error:
            cause = error.strerror
            if isinstance(error, ssl.SSLError):
                cause = f"each must be in PEM, with the right key and password ({error.reason})"
            names = " and ".join(map(str, self._files))
            raise OptionError(f"cannot use {names} for TLS: {cause}") from error

    def _use_latest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """Runs in each handshake. The listener itself keeps the context that it started with."""
        connection.context = self._latest
