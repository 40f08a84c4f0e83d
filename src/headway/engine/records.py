"""The record of each request and step that an operator keeps: the log line and the trace.

Neither holds prompt or reply text.
"""

import json
import logging
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from headway.core.errors import OptionError, Overloaded
from headway.core.sequence import Finish, Sequence
from headway.core.step import Clock
from headway.engine.block_hashes import BlockHasher
from headway.engine.events import Observer, Step
from headway.models.footprint import Kind
from headway.scheduler.config import SchedulerConfig

logger = logging.getLogger(__name__)

# Version 1 has no `options` in its header, and no `blocks` in its requests.
TRACE_VERSION = 2


class RequestLog(Observer):
    def on_finish(self, sequence: Sequence) -> None:
        def since_arrival(moment: float | None) -> str:
            return "-" if moment is None else f"{1000 * (moment - sequence.arrived_at):.0f}"

        logger.info(
            "%s %s key=%r user=%r prompt=%d cached=%d reply=%d queue_ms=%s ttft_ms=%s e2e_ms=%s%s",
            sequence.id,
            sequence.finish,
            sequence.tenant.key,
            sequence.tenant.user,
            sequence.prompt_length,
            sequence.cached_tokens,
            sequence.reply_length,
            since_arrival(sequence.started_at),
            since_arrival(sequence.first_token_at),
            since_arrival(sequence.finished_at),
            f": {sequence.error}" if sequence.error else "",
        )

    def on_refusal(self, request: list[Sequence], error: Overloaded) -> None:
        first, tenant = request[0], request[0].tenant
        logger.info("%s refused key=%r user=%r: %s", first.id, tenant.key, tenant.user, error)


class Trace(Observer):
    """Appends JSON Lines. Each run starts with a header, from which its times count in seconds."""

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
        try:
            self._file = path.open("a", encoding="utf-8", buffering=1)
        except OSError as error:
            raise OptionError(f"cannot write the trace {path}: {error.strerror}") from error
        self._clock = clock
        self._origin = clock()
        self._broken = False
        self._hasher = BlockHasher(config.block_size)
        window = max((group.window for group in config.costs.groups), default=0)
        self._write(
            type="header",
            format="headway-trace",
            version=TRACE_VERSION,
            model=model,
            machine=machine,
            options=options,
            config=asdict(config) | {"costs": [*map(config.costs.units, Kind), window]},
        )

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

    def _write(self, **record: object) -> None:
        if self._broken:
            return
        try:
            self._file.write(json.dumps(record) + "\n")
        except OSError as error:
            self._broken = True
            logger.error("The trace has stopped, and serving goes on: %s", error)
