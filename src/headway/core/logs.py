"""The log's two formats: lines for people, and JSON for collectors."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

_PLAIN = re.compile(r"[\w./:-]+", re.ASCII)


class Event(NamedTuple):
    """A log message with named fields. Their values may come from a client."""

    name: str
    fields: dict[str, object]

    def __str__(self) -> str:
        pairs = (f"{name}={_quoted(value)}" for name, value in self.fields.items())
        return " ".join([self.name, *pairs])


def _quoted(value: object) -> str:
    """JSON's escapes keep a client's text from forging a field or a line."""
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line: dict[str, object] = {"time": time, "level": record.levelname.lower()}
        if isinstance(record.msg, Event):
            line |= {"message": record.msg.name, **record.msg.fields}
        else:
            line["message"] = record.getMessage()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class LogSettings(NamedTuple):
    level: LogLevel = "info"
    format: LogFormat = "text"

    def formatter(self) -> logging.Formatter:
        if self.format == "json":
            return _JsonFormatter()
        return logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")

    def apply(self) -> None:
        """Libraries log nothing below a warning, since they might quote a request."""
        logging.basicConfig()
        logging.captureWarnings(self.format == "json")
        logging.getLogger("headway").setLevel(self.level.upper())
        logging.root.setLevel(logging.ERROR if self.level == "error" else logging.WARNING)
        for handler in logging.root.handlers:
            handler.setFormatter(self.formatter())


def log_is_json() -> bool:
    return any(isinstance(each.formatter, _JsonFormatter) for each in logging.root.handlers)
