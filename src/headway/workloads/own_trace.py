"""Reads the requests of a trace that a Headway server wrote."""

import logging
from array import array
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headway.core.sequence import GuessCounts
from headway.engine.block_hashes import HASH_BYTES
from headway.engine.trace import TRACE_VERSION
from headway.workloads.recorded import COMMON_PREFIX, BlockIndex, Recording, Repeats
from headway.workloads.records import Record
from headway.workloads.workload import MAX_TOKENS, Request

logger = logging.getLogger(__name__)

_OVERLAPPING_RUNS = 3


def type_of(record: Record) -> str:
    kind = record.fields.get("type")
    if kind not in ("header", "step", "request"):
        raise record.wrong("type", "header, step or request")
    if kind == "header" and record.fields.get("version") not in range(1, TRACE_VERSION + 1):
        raise record.wrong("version", f"at most {TRACE_VERSION}; a newer Headway may read it")
    return str(kind)


def run_of(record: Record) -> str:
    """Before version 3 there are no names, and each header starts a run."""
    return str(record.fields.get("run", ""))


def guess_counts(record: Record) -> GuessCounts | None:
    if "guesses" not in record.fields:
        return None
    guesses = GuessCounts._make(map(record.part("guesses").whole, GuessCounts._fields))
    return guesses if guesses.drafts else None


class _Run(NamedTuple):
    origin: float
    blocks: BlockIndex | None


class OwnTrace:
    """A server's runs follow one another. A request that was cut short gets the usual reply."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lacks_prefixes = False
        # For each request, its limit if it was cut short, and otherwise 0.
        self._limits = array("i")

    def requests(self, records: Iterable[Record]) -> Iterator[tuple[Request, Repeats]]:
        latest, runs = 0.0, dict[str, _Run]()
        for record in records:
            kind, name = type_of(record), run_of(record)
            # A run's header is repeated in each file that rotation starts.
            if kind == "header" and not (name and name in runs):
                index = None
                if record.fields["version"] > 1:
                    index = BlockIndex(record.part("config").whole("block_size", 1), HASH_BYTES)
                # A server that is being replaced goes on writing beside its successors.
                runs = dict(list(runs.items())[-_OVERLAPPING_RUNS:]) | {name: _Run(latest, index)}
            elif kind == "request":
                origin, index = runs.get(name, _Run(0.0, None))
                request = self._request(record, origin)
                latest = max(latest, request.at)
                yield request, self._repeats(record, index)

    def finish(self, recording: Recording) -> None:
        replies, limits = recording.column("reply"), np.frombuffer(self._limits, np.int32)
        whole = replies[limits == 0]
        usual = round(np.median(whole)) if whole.size else MAX_TOKENS
        np.copyto(replies, np.minimum(limits, np.maximum(usual, replies + 1)), where=limits > 0)
        if self._lacks_prefixes:
            logger.warning(
                "%s: a version 1 trace does not say which prefixes its requests share. All its "
                "cache hits are taken as one shared prefix, so the hit rate may be far too high. "
                "Record a new trace for a plan that depends on the cache",
                self._path,
            )

    def _request(self, record: Record, origin: float) -> Request:
        fields, reply = record.fields, record.whole("output_tokens")
        is_whole = fields.get("finish") in ("stop", "length")
        self._limits.append(0 if is_whole else record.whole("max_tokens"))
        return Request(
            origin + record.number("arrived_at"),
            record.whole("prompt_tokens"),
            reply,
            user="/".join(str(fields[name]) for name in ("key", "user") if fields.get(name)),
            priority=record.whole("priority", -100),
            leaves_after=max(1, reply) if fields.get("finish") == "cancelled" else None,
            guesses=guess_counts(record),
        )

    def _repeats(self, record: Record, index: BlockIndex | None) -> Repeats:
        if not index:
            self._lacks_prefixes = True
            return Repeats(COMMON_PREFIX, record.whole("cached_tokens"))
        with suppress(KeyError, TypeError, ValueError):
            hashes = b64decode(record.fields["blocks"], validate=True)
            if len(hashes) % HASH_BYTES == 0:
                return index.add(len(self._limits), hashes)
        raise record.wrong("blocks", f"hashes of {HASH_BYTES} bytes, in base64")
