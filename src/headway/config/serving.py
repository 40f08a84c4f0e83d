"""The options of a server's process that do not bear on its models: its log and TLS."""

from dataclasses import dataclass
from pathlib import Path

from headway.core.errors import OptionError
from headway.core.logs import LogFormat, LogLevel, LogSettings
from headway.core.options import check_options, option


@dataclass(frozen=True, kw_only=True)
class Serving:
    log_level: LogLevel = option("info", "Records", "debug adds health checks and scrapes.")
    log_format: LogFormat = option("text", "Records", "json writes one object a line.")

    ssl_certfile: Path | None = option(None, "TLS", "A certificate and its chain, in PEM.")
    ssl_keyfile: Path | None = option(None, "TLS", "Its private key, unless that file holds it.")
    ssl_keyfile_password: str | None = option(None, "TLS", "For a key that is encrypted.")
    ssl_ca_certs: Path | None = option(
        None, "TLS", "The authorities that sign clients' certificates."
    )
    ssl_cert_reqs: int = option(
        0, "TLS", "2 requires a certificate of each client, and 1 checks any that it sends.", 0, 2
    )

    def __post_init__(self) -> None:
        check_options(self)
        given = self.ssl_keyfile or self.ssl_keyfile_password or self.ssl_ca_certs
        if (given or self.ssl_cert_reqs) and not self.ssl_certfile:
            raise OptionError("the --ssl flags need --ssl-certfile")
        if bool(self.ssl_ca_certs) != bool(self.ssl_cert_reqs):
            raise OptionError("give --ssl-ca-certs and --ssl-cert-reqs together")

    @property
    def logs(self) -> LogSettings:
        return LogSettings(self.log_level, self.log_format)
