"""A request's body on its way from the socket to JSON, within stated limits."""

import asyncio
import math
import re
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request

from headway.core.errors import InvalidRequest
from headway.server.bodies import parse_json
from headway.server.errors import HttpError
from headway.server.spool import no_temporary_space
from headway.text.chat.images import MAX_IMAGES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = 4 * 2**20
MAX_BODY_WITH_IMAGES = 32 * 2**20
MAX_JSON_VALUES = 2**18
"""Strings, arrays and objects. Parsed, each takes some thirty times the room of its text."""
BODY_SECONDS = 60

_IN_MEMORY_BYTES = 2**17
_PEEKED = ("user", "timeout")
_LONGEST_PEEK = 2**12
_ZLIB_ENCODINGS = ("gzip", "x-gzip", "deflate")
_ANY_ZLIB_HEADER = zlib.MAX_WBITS | 32
# The start of a string that is a data URL, or is a PNG, JPEG, WebP or GIF file in base64.
_IMAGE = re.compile(rb'"(data:|iVBOR|\\?/9j\\?/|UklGR|R0lGOD)')


def _too_large(most: int) -> HttpError:
    images = f", or {most // 2**20} MiB with its images" * (most > MAX_BODY_BYTES)
    message = f"A request's body may be at most {MAX_BODY_BYTES // 2**20} MiB{images}."
    return HttpError(413, "body_too_large", message)


class FieldFilter:
    """Takes the named fields from a JSON object, and passes over the rest without building them."""

    def __init__(self, names: Iterable[str]) -> None:
        fields = [(name, msgspec.Raw, msgspec.Raw()) for name in sorted({*names, *_PEEKED})]
        self._decode = msgspec.json.Decoder(msgspec.defstruct("Fields", fields)).decode

    def select(self, text: bytes) -> dict[str, msgspec.Raw]:
        try:
            fields = msgspec.structs.asdict(self._decode(text))
        except msgspec.ValidationError as error:
            raise InvalidRequest("The request's body must be a JSON object.") from error
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequest(f"The request is not valid JSON: {error}.") from error
        return {name: value for name, value in fields.items() if len(value)}


class Upload:
    """A large body waits in a nameless temporary file, so that many can wait at once."""

    def __init__(self, path: str, encoding: str, most: int = MAX_BODY_BYTES) -> None:
        self.path, self._most = path, most
        self.encoding = encoding
        self.size = 0
        self.user = ""
        self.timeout: float | None = None
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115

    @classmethod
    async def receive(cls, request: Request, with_images: bool = False) -> "Upload":
        encoding = request.headers.get("content-encoding", "").lower().removeprefix("identity")
        if encoding not in ("", "zstd", *_ZLIB_ENCODINGS):
            message = f"Content-Encoding {encoding!r:.40} is not supported; use gzip or zstd."
            raise HttpError(415, "unsupported_encoding", message)
        most = MAX_BODY_WITH_IMAGES if with_images else MAX_BODY_BYTES
        if int(request.headers.get("content-length", 0)) > most:
            raise _too_large(most)
        upload = cls(request.scope["route"].path, encoding, most)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    upload._write(part)
        except (TimeoutError, ClientDisconnect) as error:
            raise HttpError(408, "body_incomplete", "The request's body did not arrive.") from error
        return upload

    def keep_only(self, used: FieldFilter) -> None:
        """Also notes whose request it is and its timeout, which bear on the rest of the work."""
        text = self._read()
        self._without_images(text)
        fields = used.select(text)
        if isinstance(user := _peek(fields, "user"), str):
            self.user = user
        with suppress(TypeError, ValueError, OverflowError):
            if 0 < (timeout := float(_peek(fields, "timeout"))) < math.inf:
                self.timeout = timeout
        self._file.seek(0)
        self._file.truncate()
        self.encoding, self.size = "", 0
        self._write(msgspec.json.encode(fields))

    def parse(self) -> Any:
        text = self._read()
        if (
            len(text) > 2 * MAX_JSON_VALUES
            and _count_values(self._without_images(text)) > MAX_JSON_VALUES
        ):
            message = f"A request may have at most {MAX_JSON_VALUES} strings, arrays and objects."
            raise HttpError(413, "body_too_large", message)
        return parse_json(text)

    def close(self) -> None:
        self._file.close()

    def _write(self, part: bytes) -> None:
        self.size += len(part)
        if self.size > self._most:
            raise _too_large(self._most)
        try:
            self._file.write(part)
        except OSError as error:
            raise no_temporary_space(error) from error

    def _read(self) -> bytes:
        self._file.seek(0)
        text = self._file.read()
        try:
            if self.encoding == "zstd":
                text = zstd.ZstdDecompressor().decompress(text, self._most + 1)
            elif self.encoding:
                text = zlib.decompressobj(_ANY_ZLIB_HEADER).decompress(text, self._most + 1)
        except (zlib.error, zstd.ZstdError) as error:
            raise InvalidRequest(f"The body is not valid {self.encoding}: {error}.") from error
        if len(text) > self._most:
            raise _too_large(self._most)
        return text

    def _without_images(self, text: bytes) -> bytes:
        """Refuses a body in which more than images go past the usual limit."""
        if len(text) <= MAX_BODY_BYTES:
            return text
        rest, at = bytearray(), 0
        for _ in range(MAX_IMAGES):
            found = _IMAGE.search(text, at, at + MAX_BODY_BYTES - len(rest))
            if not found or (end := text.find(b'"', found.end())) < 0:
                break
            rest += text[at : found.end()]
            at = end
        if len(rest) + len(text) - at > MAX_BODY_BYTES:
            raise _too_large(self._most)
        return bytes(rest) + text[at:]


def _peek(fields: dict[str, msgspec.Raw], name: str) -> Any:
    """None for a value that is absent or wrong. The request's validation will say which."""
    if name in fields and len(fields[name]) <= _LONGEST_PEEK:
        with suppress(InvalidRequest):
            return parse_json(bytes(fields[name]))
    return None


def _count_values(text: bytes) -> int:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(unescaped, np.uint8)
    outside = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    # Of each string, only the closing quote is left.
    return sum(map(outside.count, b'"[{'))
