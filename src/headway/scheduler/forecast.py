"""Predicts how long a newcomer would wait for its first token."""

from itertools import islice

from headway.core.errors import Limit
from headway.core.sequence import Finish, Sequence
from headway.scheduler.budget import MIN_PREFILL, decode_work
from headway.scheduler.scheduler import Scheduler, is_streaming

_STEP_RATE = 0.05
_REPLY_RATE = 0.02
_LEAST_SPARE = 0.1


class Forecast:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._step_seconds = self._queued_seconds = 0.0
        # Decaying sums, whose ratio is the chance that a reply ends short at any one token.
        self._early_endings = 0.0
        self._reply_tokens = 0.0

    def observe_step(self, seconds: float, queued: float = 0.0) -> None:
        """`queued` is how long it waited on the device for the step before it."""
        rate = _STEP_RATE if self._step_seconds else 1.0
        self._step_seconds += rate * (seconds - self._step_seconds)
        self._queued_seconds += rate * (queued - self._queued_seconds)

    def observe_finish(self, sequence: Sequence) -> None:
        if sequence.reply_length:
            early = sequence.finish is not Finish.LENGTH
            self._early_endings += _REPLY_RATE * (early - self._early_endings)
            self._reply_tokens += _REPLY_RATE * (sequence.reply_length - self._reply_tokens)

    def first_token(self, sequence: Sequence) -> float:
        """The later of waiting for a slot and waiting behind other prompts."""
        scheduler = self._scheduler
        cached = scheduler.cache.cached_tokens(sequence)
        own = sequence.length - cached
        ahead = scheduler.policy.ahead_of(sequence)
        backlog = ahead * scheduler.waiting_tokens / max(1, len(scheduler.waiting))
        for other in scheduler.running:
            if not is_streaming(other):
                # A much longer prompt only takes half of each step from this one.
                backlog += own if other.uncomputed > 2 * own else other.uncomputed
        # An encoder's prompt is many inputs, and may be far longer than its context.
        position = min(cached + own // 2, scheduler.config.max_model_len)
        per_token = self._seconds_per_prompt_token(position, own + int(backlog))
        wait = max(backlog * per_token, self.slot_wait(ahead + 1))
        if sequence.request.images:
            wait += self._encoding_seconds(sequence, ahead)
        return wait + own * per_token + self._step_seconds + self._queued_seconds

    def slot_wait(self, place: int) -> float:
        """Seconds until the waiting sequence at this place, counted from one, has a slot."""
        scheduler = self._scheduler
        running = len(scheduler.running)
        free = scheduler.config.slots - running
        if scheduler.binding in (Limit.MEMORY, Limit.LATENCY):
            free = 0
        endings = place + len(scheduler.preempted) - free
        if endings <= 0 or not running:
            return 0.0
        left = sorted(s.request.max_length - s.length for s in scheduler.running)
        whole = sum(s.request.max_length - s.prompt_length for s in scheduler.running) / running
        rounds, index = divmod(endings - 1, running)
        steps = left[-1 if scheduler.config.batching == "static" else index] + rounds * whole
        if self._early_endings:
            steps = min(steps, endings * self._reply_tokens / (self._early_endings * running))
        return steps * self._step_seconds

    def _encoding_seconds(self, sequence: Sequence, ahead: float) -> float:
        """For its images and those before it, in the part of each step that streams leave."""
        scheduler = self._scheduler
        assert scheduler.images
        before = [*scheduler.running, *islice(scheduler.waiting, round(ahead))]
        streams = decode_work(list(filter(is_streaming, scheduler.running)))
        taken = scheduler.cost.predict(streams) if streams.tokens else 0
        spare = 1 - taken / max(1e-9, scheduler.budget.step_seconds(streams))
        return scheduler.images.seconds_left([*before, sequence]) / max(_LEAST_SPARE, spare)

    def _seconds_per_prompt_token(self, position: int, tokens: int) -> float:
        scheduler = self._scheduler
        # Prompts that hold a slot will be streams by the time that this one advances.
        streams = decode_work(scheduler.running)
        seconds = scheduler.budget.step_seconds(streams)
        fitting = scheduler.budget.tokens_that_fit(streams, seconds, position, tokens, 2**31)
        count = max(MIN_PREFILL, fitting)
        return scheduler.cost.predict(streams.plus_chunk(position, position + count, 0)) / count
