"""Keeps packed weights on disk, so that a second start maps them and processes share them.

An entry is its pieces end to end, followed by a checksum for each.
"""

import fcntl
import hashlib
import logging
import mmap
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headway.core.cancellation import checkpoint
from headway.core.sizes import format_size

logger = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]

_CHECKSUM = np.dtype("<u4")
# Each thread checks this many pieces before a load can pause.
_ROUNDS_AT_ONCE = 4


def default_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("HEADWAY_CACHE_DIR") or f"{caches}/headway"
    # Path.expanduser would raise for a service's user that has no home.
    return Path(os.path.expanduser(folder))  # noqa: PTH111


class WeightCache:
    def __init__(self, folder: Path, most_bytes: int, threads: int) -> None:
        self._folder, self._most_bytes, self._threads = folder, most_bytes, threads

    def get(self, key: str, sizes: list[int], make: Callable[[int], Bytes]) -> list[Bytes] | None:
        """The pieces, mapped. `make` gives one by its index, if the entry has to be written.

        None means that they cannot be kept here, and the log says why.
        """
        if not self._most_bytes:
            return None
        path = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.weights"
        try:
            if pieces := self._read(path, sizes):
                return pieces
            with self._lock():
                # Another process may have written it meanwhile.
                if pieces := self._read(path, sizes):
                    return pieces
                if path.exists():
                    logger.warning("%s is damaged, so the weights are packed again.", path)
                    path.unlink()
                self._make_room(_entry_bytes(sizes))
                return _write(path, sizes, make)
        except OSError as error:
            cause = error.strerror or error
            logger.warning("The packed weights are not kept in %s: %s.", self._folder, cause)
            return None

    def _read(self, path: Path, sizes: list[int]) -> list[Bytes] | None:
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != _entry_bytes(sizes):
                    return None
                *pieces, checksums = _map(file.fileno(), sizes)
        except FileNotFoundError:
            return None
        found: list[int] = []
        with ThreadPoolExecutor(self._threads) as pool:
            for first in range(0, len(pieces), _ROUNDS_AT_ONCE * self._threads):
                checkpoint()
                some = pieces[first : first + _ROUNDS_AT_ONCE * self._threads]
                found += pool.map(lambda piece: _checksum(path, piece), some)
        if found != checksums.view(_CHECKSUM).tolist():
            return None
        with suppress(OSError):  # A folder that cannot be written can still be read.
            os.utime(path)
        return pieces

    @contextmanager
    def _lock(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def _make_room(self, size: int) -> None:
        if size > self._most_bytes:
            raise OSError(f"their {format_size(size)} exceed --weight-cache-size")
        # With the lock held, any partial file is one whose writer was killed.
        for partial in self._folder.glob("*.weights-partial"):
            partial.unlink(missing_ok=True)
        entries = {path: path.stat() for path in self._folder.glob("*.weights")}
        total = size
        for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns, reverse=True):
            total += entries[path].st_size
            if total > self._most_bytes:
                path.unlink(missing_ok=True)
        if 2 * size > shutil.disk_usage(self._folder).free:
            raise OSError(f"their {format_size(size)} would take over half of the free space")


def _entry_bytes(sizes: list[int]) -> int:
    return sum(sizes) + len(sizes) * _CHECKSUM.itemsize


def _checksum(path: Path, piece: Bytes) -> int:
    """It starts from the entry's name, so that one entry cannot pass for another."""
    return zlib.crc32(piece.data, zlib.crc32(path.name.encode()))


def _map(file: int, sizes: list[int]) -> list[Bytes]:
    """The pieces, and then their checksums."""
    mapping = mmap.mmap(file, 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    return [whole[start:end] for start, end in pairwise([0, *accumulate(sizes), len(whole)])]


def _write(path: Path, sizes: list[int], make: Callable[[int], Bytes]) -> list[Bytes]:
    partial = path.with_suffix(".weights-partial")
    try:
        with partial.open("w+b") as file:
            checksums = []
            for index in range(len(sizes)):
                piece = make(index)
                checksums.append(_checksum(path, piece))
                file.write(piece.data)
            file.write(np.array(checksums, _CHECKSUM).data)
            file.flush()
            partial.replace(path)
            return _map(file.fileno(), sizes)[:-1]
    finally:
        partial.unlink(missing_ok=True)
