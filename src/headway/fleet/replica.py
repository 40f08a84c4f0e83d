"""One engine, as a Ray Serve replica."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from typing import Any

import ray
from prometheus_client import Metric
from ray import serve

from headway.config.options import Options
from headway.core.errors import HeadwayError
from headway.core.logs import Event, LogSettings
from headway.core.sequence import NO_GUESSES, Finish, Sequence, link_choices
from headway.fleet.cluster import keep_replica_port_private
from headway.fleet.outbox import Outboxes, Post
from headway.fleet.wire import EngineLost, Message, RemoteUpdate, Status, Submission
from headway.frontend.encoder import EncoderFrontend
from headway.frontend.frontend import Frontend
from headway.loader.load import load_any_model
from headway.loader.model import Model
from headway.loader.together import Models
from headway.scheduler.cost import Work
from headway.server.gateway import Gateway
from headway.server.request_log import sequence_fields
from headway.server.service import LocalService
from headway.text.grammars.grammar import Grammar
from headway.text.grammars.guide import MatcherGuide
from headway.web.dashboard.snapshot import LocalWatch

logger = logging.getLogger(__name__)

# Streams beside a chunk of a prompt, by whose cost unlike machines are compared.
_TYPICAL_STEP = Work(48, 16, 4096)


class EngineReplica:
    """A call meant for a replica that has left is given to another, which declines it."""

    async def __init__(  # type: ignore[misc]
        self, name: str, source: str, options: Options, logs: LogSettings
    ) -> None:
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
        keep_replica_port_private()
        log, handler = logging.getLogger("headway"), logging.StreamHandler()
        handler.setFormatter(logs.formatter())
        log.addHandler(handler)
        log.setLevel(logs.level.upper())
        log.propagate = False
        self._id = serve.get_replica_context().replica_id.unique_id
        if trace := options.trace:
            options = replace(options, trace=trace.with_stem(f"{trace.stem}-{self._id}"))
        self._model = await asyncio.to_thread(load_any_model, source, options)
        self._name, self._service = name, LocalService(Models.alone(name, self._model))
        self._watch = LocalWatch(self._service)
        self._gateway = Gateway(self._model)
        self._outboxes = Outboxes(self._model.engine.scheduler.config.itl_budget)

    async def check_health(self) -> None:
        if failure := self._model.engine.failure:
            raise failure

    async def status(self) -> Status | None:
        scheduler = self._model.engine.scheduler
        speed = scheduler.cost.predict(_TYPICAL_STEP) / _TYPICAL_STEP.tokens
        status = Status(self._id, scheduler.config.cache_tokens, speed)
        return None if self._model.engine.failure else status

    async def frontend(self) -> Frontend | EncoderFrontend:
        return self._model.without_engine()

    async def metrics(self, *, replica: str) -> list[Metric]:
        if replica != self._id:
            return []
        families = await self._service.collect_metrics()
        labels = {"model_name": self._name, "replica": self._id}
        for family in families:
            family.samples = [s._replace(labels=s.labels | labels) for s in family.samples]
        return families

    async def snapshot(self, shown: str, *, replica: str) -> dict[str, Any]:
        """In full only if this is the replica that is shown."""
        if replica != self._id:
            return {}
        whole = await self._watch(self._id)
        summary = {name: whole[name] for name in ("model", "limits", "throughput")}
        summary["trouble"] = whole["failure"] or whole["warning"]
        node = f"{ray.util.get_node_ip_address()} {ray.get_runtime_context().get_node_id()[:6]}"
        summary |= {"replica": self._id, "node": node, "pid": os.getpid()}
        return {"summary": summary, "whole": whole if shown == self._id else None}

    async def feed(self, *, replica: str, link: str) -> AsyncIterator[Message | None]:
        if replica != self._id:
            yield None
            return
        async with aclosing(self._outboxes.feed(link)) as messages:
            async for message in messages:
                yield message

    async def generate(self, submission: Submission, *, replica: str, link: str) -> bool:
        if replica != self._id:
            return False
        async with self._outboxes.posting(link, submission.number) as post:
            guide = None
            try:
                sequences = [progress.resume() for progress in submission.requests]
                link_choices(sequences)
                if submission.grammar:
                    guide = await asyncio.to_thread(
                        self._give_guides, sequences, submission.grammar
                    )
                await self._run(sequences, post)
                # The front's line for the request lacks the times that only an engine knows.
                named = {"id": sequences[0].id, "replica": self._id}
                logger.info(Event("computed", named | sequence_fields(sequences)))
            except HeadwayError as error:
                lost = self._model.engine.failure
                post(EngineLost(str(lost)) if lost else error, True)
            finally:
                if guide:
                    guide.close()
        return True

    async def _run(self, sequences: list[Sequence], post: Post) -> None:
        if sequences[0].request.inputs:
            vectors = await self._gateway.encode(sequences[0])
            post(RemoteUpdate(0, [], None, Finish.STOP, True, 0, NO_GUESSES, vectors), True)
            return
        with self._gateway.generate(sequences) as generation:
            replies, begun = generation.replies, False
            while replies.open:
                for update in await generation.updates():
                    sequence, scored, drawn, finish = update
                    if (place := replies.open.get(sequence)) is None:
                        continue
                    replies.take(update)
                    replies.all[place].scored.clear()  # The front keeps them.
                    over = sequence not in replies.open
                    remote = RemoteUpdate(
                        place, scored, drawn, finish, over, sequence.cached_tokens, sequence.guesses
                    )
                    post(remote, over or not begun)
                    begun = begun or drawn is not None

    def _give_guides(self, sequences: list[Sequence], grammar: Grammar) -> MatcherGuide:
        assert isinstance(self._model, Model)
        start = self._model.guides.compile(grammar)
        for sequence in sequences:
            guide = sequence.guide = copy(start)
            if sequence.reply:
                guide.take(sequence.reply)
        return start
