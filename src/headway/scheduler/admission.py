"""Accepts or refuses a request before anything is allocated, and ends those out of time."""

from collections.abc import Iterator
from itertools import chain

from headway.core.errors import (
    InvalidRequest,
    KeyLimitReached,
    Limit,
    Overloaded,
    QueueTimeout,
    RequestTimeout,
)
from headway.core.sequence import Finish, Sequence
from headway.models.footprint import Kind
from headway.models.state import pages_for
from headway.scheduler.budget import decode_work
from headway.scheduler.deadlines import Deadlines
from headway.scheduler.forecast import Forecast
from headway.scheduler.images import MAX_HELD_BYTES
from headway.scheduler.scheduler import Scheduler

# Under overload every admission is made at the threshold, so it must leave room for error.
FIRST_TOKEN_AIM = 0.75

_CAUSES = {
    Limit.SLOTS: "every slot is taken",
    Limit.MEMORY: "the KV cache is full",
    Limit.LATENCY: "no more streams fit within the inter-token latency budget",
}


class Admission:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._config = scheduler.config
        self.forecast = Forecast(scheduler)
        self._queue_deadlines = Deadlines()
        self._request_deadlines = Deadlines()

    def admit(self, request: list[Sequence], now: float) -> list[Sequence]:
        """Queues all of a request's sequences or none. Returns any that it pushed out."""
        self._check_size(request)
        if request[0].request.images:
            self._check_images(request[0])
        self._check_first_token(request[0])
        displaced = self._make_room(request)
        for sequence in displaced:
            reason = "the queue is full, and this tenant holds more of it than any other"
            self._scheduler.finish(
                sequence, Finish.REFUSED, now, self._refusal(Limit.QUEUE, reason)
            )
        for sequence in request:
            self._scheduler.add(sequence, now)
            self._queue_deadlines.add(sequence, self._config.queue_timeout)
            self._request_deadlines.add(sequence, self._time_allowed(sequence))
        return displaced

    def expire(self, now: float) -> Iterator[Sequence]:
        """Finishes the sequences whose time is up."""
        for sequence in self._queue_deadlines.overdue(now):
            if sequence.started_at is None:
                limit = Limit.LATENCY
                cause = "earlier prompts filled every step"
                if sequence not in self._scheduler.running:
                    limit = self._scheduler.binding or Limit.SLOTS
                    cause = _CAUSES[limit]
                if sequence.arrived_at > self._scheduler.open_until:
                    limit, cause = Limit.MEMORY, "the model has yet to be loaded"
                reason = (
                    f"{cause}, and the queue timeout of {self._config.queue_timeout:g} s passed"
                )
                error = QueueTimeout(limit, reason, self.forecast.slot_wait(1))
                self._scheduler.finish(sequence, Finish.REFUSED, now, error)
                yield sequence
        for sequence in self._request_deadlines.overdue(now):
            message = f"The request ran past its timeout of {self._time_allowed(sequence):g} s."
            self._scheduler.finish(sequence, Finish.TIMEOUT, now, RequestTimeout(message))
            yield sequence

    def _time_allowed(self, sequence: Sequence) -> float | None:
        return min(
            filter(None, (sequence.request.timeout, self._config.request_timeout)), default=None
        )

    def _check_size(self, request: list[Sequence]) -> None:
        tenant, room = request[0].tenant, self._config.slots + self._config.max_queue
        if len(request) > min(room, tenant.max_concurrent or room):
            raise InvalidRequest(
                f"This request asks for {len(request)} replies, but the slots limit binds: at most "
                f"{min(room, tenant.max_concurrent or room)} can be held at once.",
                "n",
            )
        key, _ = self._scheduler.accounts.path(tenant)
        if tenant.max_concurrent and key.live + len(request) > tenant.max_concurrent:
            raise KeyLimitReached(tenant.max_concurrent, self.forecast.slot_wait(1))

    def _check_images(self, sequence: Sequence) -> None:
        scheduler, config, request = self._scheduler, self._config, sequence.request
        assert scheduler.images
        # A step that holds a whole image keeps that many tokens beyond each sliding window.
        whole = max(image.tokens * image.two_way for image in request.images)
        beyond = config.costs.units(Kind.SLIDING) * pages_for(whole, config.block_size)
        if config.costs.of(sequence.length, config.block_size) + beyond > config.pages:
            message = "The KV cache is too small for this prompt's images; see --kv-cache-size."
            raise InvalidRequest(message, "messages")
        live = chain(scheduler.waiting, scheduler.running, scheduler.preempted)
        # The choices of a prompt share its images.
        others = {id(each.request.images): each.request for each in live if each.request.images}
        held = sum(map(scheduler.images.cost.held_bytes, [*others.values(), request]))
        if others and held > MAX_HELD_BYTES:
            wait = scheduler.images.seconds_left(scheduler.running)
            raise Overloaded(Limit.MEMORY, "other requests' images fill the room for images", wait)

    def _check_first_token(self, sequence: Sequence) -> None:
        budget = self._config.ttft_budget
        # On an idle server there is no wait, and no retry would do better.
        if budget is None or not self._scheduler.live:
            return
        predicted = self.forecast.first_token(sequence)
        if predicted > FIRST_TOKEN_AIM * budget:
            reason = (
                f"the first token would take about {1000 * predicted:.0f} ms, "
                f"which risks the budget of {1000 * budget:g} ms"
            )
            raise Overloaded(Limit.LATENCY, reason, predicted - FIRST_TOKEN_AIM * budget)

    def _make_room(self, request: list[Sequence]) -> list[Sequence]:
        scheduler, max_queue = self._scheduler, self._config.max_queue
        starting = len(scheduler.waiting) + len(scheduler.preempted) + len(request) - max_queue
        limit = self._obstacle(request, starting) if starting > 0 else None
        if limit is None:
            return []
        if not max_queue:
            raise self._refusal(limit, f"{_CAUSES[limit]}, and this server keeps no queue")
        if displaced := scheduler.policy.displaceable(request[0], len(request)):
            return displaced
        raise self._refusal(Limit.QUEUE, f"{_CAUSES[limit]}, and the queue of {max_queue} is full")

    def _obstacle(self, request: list[Sequence], starting: int) -> Limit | None:
        """What would keep this many of the waiting and the newcomers from starting at once."""
        scheduler = self._scheduler
        batch_is_closed = self._config.batching == "static" and scheduler.running
        if batch_is_closed or len(scheduler.running) + starting > self._config.slots:
            return Limit.SLOTS
        if not scheduler.live:
            return None
        part = min(1, starting / (len(scheduler.waiting) + len(request)))
        pages = scheduler.waiting_pages + sum(map(scheduler.cache.cost_to_start, request))
        if scheduler.preempted or part * pages > scheduler.cache.spare:
            return Limit.MEMORY
        tokens = scheduler.waiting_tokens + sum(sequence.length for sequence in request)
        streams = decode_work(scheduler.running)
        streams = streams._replace(
            tokens=streams.tokens + starting,
            outputs=streams.outputs + starting,
            context=streams.context + int(part * tokens),
        )
        return None if scheduler.budget.sustains(streams) else Limit.LATENCY

    def _refusal(self, limit: Limit, reason: str) -> Overloaded:
        return Overloaded(limit, reason, self.forecast.slot_wait(1))
