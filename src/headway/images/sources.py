"""Reads an image's bytes: from a data URL, or from where the operator has allowed."""

import time
import urllib.request
from base64 import b64decode
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from headway.core.errors import InvalidRequest, OptionError

MAX_IMAGE_BYTES = 20 * 2**20
MAX_REQUEST_BYTES = 64 * 2**20
FETCH_SECONDS = 10


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def image_error(number: int, problem: str, quoting: str = "") -> InvalidRequest:
    message = f"Image {number} {problem}{'' if quoting else '.'}"
    return InvalidRequest(message, "messages", "invalid_image", quoting)


class _Refused(Exception):
    pass


@dataclass(frozen=True)
class ImageSources:
    hosts: frozenset[str] = frozenset()
    """Each with or without a port."""
    folder: Path | None = None

    @staticmethod
    def of(hosts: str | None, folder: Path | None) -> "ImageSources":
        listed = (hosts or "").lower().replace(",", " ").split()
        if wrong := [host for host in listed if "/" in host or "*" in host]:
            raise OptionError(f"--allowed-media-domains takes plain host names, not {wrong[0]}")
        if folder and not Path(folder).is_dir():
            raise OptionError(f"--allowed-local-media-path {folder} is not a folder")
        return ImageSources(frozenset(listed), Path(folder).resolve() if folder else None)

    def read_all(self, urls: tuple[str, ...]) -> list[bytes]:
        files, deadline = [], time.monotonic() + FETCH_SECONDS
        for number, url in enumerate(urls, 1):
            try:
                files.append(self._read(url, deadline))
            except _Refused as error:
                raise image_error(number, str(error)) from None
            except (OSError, ValueError, HTTPException) as error:
                cause = getattr(error, "strerror", None) or error
                raise image_error(number, "could not be read", f"{cause!s:.200}.") from None
            if len(files[-1]) > MAX_IMAGE_BYTES:
                raise image_error(number, f"has over {MAX_IMAGE_BYTES // 2**20} MiB")
            if sum(map(len, files)) > MAX_REQUEST_BYTES:
                raise image_error(number, f"takes the total past {MAX_REQUEST_BYTES // 2**20} MiB")
        return files

    def check_address(self, url: str) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or "@" in address.netloc:
            raise _Refused("must be a data URL, or a plain http, https or file address")
        if self.hosts.isdisjoint([address.hostname, address.netloc.lower()]):
            raise _Refused(
                "is on a host that this server does not fetch from. Send it as a data URL, or ask "
                "the operator about --allowed-media-domains"
            )

    def _read(self, url: str, deadline: float) -> bytes:
        if is_data_url(url):
            header, _, encoded = url.partition(",")
            if not header.lower().endswith(";base64"):
                raise _Refused("must be in base64")
            return b64decode(encoded)
        if urlsplit(url).scheme == "file":
            return self._read_file(Path(unquote(urlsplit(url).path)).resolve())
        self.check_address(url)
        return self._fetch(url, deadline)

    def _read_file(self, path: Path) -> bytes:
        if not self.folder or not path.is_relative_to(self.folder):
            raise _Refused(
                "is in a folder that this server does not read. Send it as a data URL, or ask the "
                "operator about --allowed-local-media-path"
            )
        if not path.is_file():
            raise _Refused("is not a file")
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)

    def _fetch(self, url: str, deadline: float) -> bytes:
        opener, content = urllib.request.build_opener(_CheckedRedirects(self)), bytearray()
        with opener.open(url, timeout=max(0.01, deadline - time.monotonic())) as reply:
            while len(content) <= MAX_IMAGE_BYTES and (part := reply.read1(2**16)):
                content += part
                if time.monotonic() > deadline:
                    raise _Refused(f"did not arrive within {FETCH_SECONDS} s")
        return bytes(content)


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, sources: ImageSources) -> None:
        self._sources = sources

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        self._sources.check_address(arguments[-1])
        return super().redirect_request(*arguments)
