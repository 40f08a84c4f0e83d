"""The trace: a record of each request and step. It holds no prompt or reply text."""

import json
import logging
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from stat import S_ISREG

from headway.core.errors import OptionError, Overloaded
from headway.core.sequence import Finish, Sequence
from headway.core.step import Clock
from headway.engine.block_hashes import BlockHasher
from headway.engine.events import Observer, Step
from headway.models.footprint import Kind
from headway.scheduler.config import SchedulerConfig

logger = logging.getLogger(__name__)

# Version 1 has no `options` in its header and no `blocks` in its requests. Version 2 has no `run`.
TRACE_VERSION = 3


class _RotatingFile:
    """Appends lines. Each new file at its path, and one that was emptied, gets the header first."""

    def __init__(self, path: Path, header: str) -> None:
        self._path, self._header = path.absolute(), header
        self._has_failed = False
        self._open()

    def _open(self) -> None:
        self._file = self._path.open("ab", buffering=0)
        self._identity = os.fstat(self._file.fileno())
        self._size = self._identity.st_size
        self._append(self._header)

    def write(self, line: str) -> None:
        try:
            # A new file may have had no room even for its header.
            if self._was_rotated() or not self._size:
                self._file.close()
                self._open()
                self._has_failed = False
            if not self._has_failed:
                self._append(line)
        except OSError as error:
            if not self._has_failed:
                logger.error("The trace has stopped until its file is rotated: %s", error)
            self._has_failed = True

    def _was_rotated(self) -> bool:
        try:
            now = self._path.stat()
        except FileNotFoundError:
            return True
        is_shorter = S_ISREG(now.st_mode) and now.st_size < self._size
        return is_shorter or not os.path.samestat(now, self._identity)

    def _append(self, line: str) -> None:
        """One write for each line, since the server that replaces this one appends too."""
        data = f"{line}\n".encode()
        if (written := self._file.write(data)) < len(data):
            # Half a line would make the whole file unreadable.
            self._file.truncate(self._file.tell() - written)
            raise OSError("the disk is full")
        self._size += written


class Trace(Observer):
    """Appends JSON Lines. A run's records follow its header, and count seconds from its start."""

    def __init__(
        self,
        path: Path,
        model: str,
        machine: str,
        config: SchedulerConfig,
        options: Mapping[str, object],
        clock: Clock = time.monotonic,
    ) -> None:
        """`options` are those on which the time of a step depends."""
        self._clock = clock
        self._origin = clock()
        self._run = secrets.token_hex(4)
        self._hasher = BlockHasher(config.block_size)
        window = max((group.window for group in config.costs.groups), default=0)
        header = self._line(
            type="header",
            format="headway-trace",
            version=TRACE_VERSION,
            unix_time=round(time.time(), 3),
            model=model,
            machine=machine,
            options=options,
            config=asdict(config) | {"costs": [*map(config.costs.units, Kind), window]},
        )
        try:
            self._file = _RotatingFile(path, header)
        except OSError as error:
            cause = error.strerror or error
            raise OptionError(f"cannot write the trace {path}: {cause}") from error

    def on_step(self, step: Step) -> None:
        self._write(
            type="step",
            started_at=self._time(step.started_at),
            seconds=round(step.ended_at - step.started_at, 6),
            predicted=round(step.predicted, 6),
            sequences=len(step.plan),
            **step.work._asdict(),
            running=step.running,
            waiting=step.waiting,
            held_pages=step.held_pages,
            guessed=step.guessed,
            drafting_seconds=round(step.drafting, 6),
            **{"image_seconds": round(step.encoding, 6)} if step.encoding else {},
        )

    def on_finish(self, sequence: Sequence) -> None:
        error = sequence.error
        self._write_request(
            sequence, sequence.arrived_at, error if isinstance(error, Overloaded) else None
        )

    def on_refusal(self, request: list[Sequence], error: Overloaded) -> None:
        for sequence in request:
            self._write_request(sequence, self._clock(), error)

    def _write_request(
        self, sequence: Sequence, arrived_at: float, refusal: Overloaded | None
    ) -> None:
        self._write(
            type="request",
            id=sequence.id,
            key=sequence.tenant.key,
            user=sequence.tenant.user,
            priority=sequence.request.priority,
            prompt_tokens=sequence.prompt_length,
            cached_tokens=sequence.cached_tokens,
            max_tokens=sequence.request.max_length - sequence.prompt_length,
            output_tokens=sequence.reply_length,
            preemptions=sequence.preemptions,
            guesses=sequence.guesses._asdict(),
            arrived_at=self._time(arrived_at),
            started_at=self._time(sequence.started_at),
            first_token_at=self._time(sequence.first_token_at),
            finished_at=self._time(sequence.finished_at),
            finish=sequence.finish or Finish.REFUSED,
            limit=refusal.limit if refusal else None,
            blocks=self._hasher.blocks(sequence),
        )

    def _time(self, moment: float | None) -> float | None:
        return None if moment is None else round(moment - self._origin, 6)

    def _line(self, **record: object) -> str:
        return json.dumps(record | {"run": self._run})

    def _write(self, **record: object) -> None:
        self._file.write(self._line(**record))
