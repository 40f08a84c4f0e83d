"""The share of an engine's capacity that its recent traffic takes."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

from headway.core.errors import KeyLimitReached, Limit, Overloaded
from headway.core.sequence import Sequence
from headway.engine.engine import Engine
from headway.engine.events import Observer, Step
from headway.scheduler.capacity import Demand, estimate_capacity
from headway.scheduler.cost import KNEE, CostModel, Work
from headway.scheduler.encoder import EncoderScheduler

# The window is as short as it can be and still hold enough requests.
_SHORTEST_WINDOW, _LONGEST_WINDOW, _ENOUGH_REQUESTS = 60.0, 600.0, 50
_LEAST_SPAN = 10.0
_MOST_REQUESTS = 1024
_STEPS_A_SAMPLE, _SAMPLES = 4, 96
_FRESH_SECONDS = 1.0


class Headroom(NamedTuple):
    rate: float = 0.0
    """Requests a second that were offered lately, refused ones too."""
    capacity: float = 0.0
    """For traffic of that kind. It is 0 until a request has been answered."""
    binding: Limit | None = None
    seconds: float = 0.0
    """How far back the traffic goes."""

    @property
    def used(self) -> float:
        return self.rate / self.capacity if self.capacity else 0.0


class _Ended(NamedTuple):
    arrived_at: float
    prompt: int = 0
    cached: int = 0
    reply: int = 0
    """Its tokens, or an encoder's rows."""


class _Steadied:
    """The cost model follows the last few steps. This scales it to many, and their pauses."""

    def __init__(self, cost: CostModel, samples: dict[bool, deque[tuple[Work, float]]]) -> None:
        self._cost, self._scales = cost, {}
        for is_large, steps in samples.items():
            if kept := list(steps):
                predicted = sum(cost.predict(work) for work, _ in kept)
                self._scales[is_large] = sum(seconds for _, seconds in kept) / predicted

    def predict(self, work: Work) -> float:
        return self._cost.predict(work) * self._scales.get(work.tokens > KNEE, 1.0)

    def observe(self, work: Work, seconds: float) -> None:
        pass


class HeadroomMeter(Observer):
    """The engine's thread only takes notes. The sums are done by whoever asks."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._ended: deque[_Ended] = deque(maxlen=_MOST_REQUESTS)
        self._samples = {size: deque[tuple[Work, float]](maxlen=_SAMPLES) for size in (False, True)}
        self._shared_pages: deque[float] = deque(maxlen=_SAMPLES)
        self._steps, self._last_end = 0, 0.0
        self._latest = -_FRESH_SECONDS, Headroom()

    def on_step(self, step: Step) -> None:
        self._steps += 1
        last_end, self._last_end = self._last_end, step.ended_at
        is_large = step.work.tokens > KNEE
        if step.encoding or (self._steps % _STEPS_A_SAMPLE and not is_large):
            return
        seconds = step.ended_at - step.started_at
        pause = max(0.0, step.started_at - step.drafting - step.waited - last_end)
        was_idle = pause > seconds
        self._samples[is_large].append((step.work, seconds + (0 if was_idle else pause)))
        if step.running > 1 and self._steps % (4 * _STEPS_A_SAMPLE) == 0:
            config = self._scheduler.config
            ends = {sequence: sequence.computed for sequence in self._scheduler.running}
            ends.update((sequence, end) for sequence, _, end in step.plan)
            apart = [config.costs.of(end, config.block_size) for end in ends.values() if end]
            if len(apart) > 1:
                self._shared_pages.append(max(0, sum(apart) - step.held_pages) / (len(apart) - 1))

    def on_finish(self, sequence: Sequence) -> None:
        reply = sequence.reply_length if sequence.vectors is None else len(sequence.vectors)
        sizes = sequence.prompt_length, sequence.cached_tokens, reply
        self._ended.append(_Ended(sequence.arrived_at, *sizes))

    def on_refusal(self, request: list[Sequence], error: Overloaded) -> None:
        if not isinstance(error, KeyLimitReached):
            self._ended.extend([_Ended(self._engine.clock())] * len(request))

    def read(self) -> Headroom:
        now = self._engine.clock()
        if now - self._latest[0] >= _FRESH_SECONDS:
            self._latest = now, self._estimate(now)
        return self._latest[1]

    def _estimate(self, now: float) -> Headroom:
        scheduler = self._scheduler
        live = [*scheduler.running, *scheduler.preempted, *scheduler.waiting]
        known = sorted([*self._ended.copy(), *(_Ended(s.arrived_at) for s in live)], reverse=True)
        recent = [
            each
            for rank, each in enumerate(known)
            if now - each.arrived_at
            <= (_LONGEST_WINDOW if rank < _ENOUGH_REQUESTS else _SHORTEST_WINDOW)
        ]
        if not recent:
            return Headroom()
        seconds = max(_LEAST_SPAN, now - recent[-1].arrived_at)
        if len(recent) >= _MOST_REQUESTS:
            seconds = max(1e-3, now - recent[-1].arrived_at)
        answered = [each for each in recent if each.reply]
        if not answered:
            return Headroom(len(recent) / seconds, seconds=seconds)
        if isinstance(scheduler, EncoderScheduler):
            busy = self._seconds_per_token() * fmean([each.prompt for each in answered])
            return Headroom(len(recent) / seconds, 1 / busy, Limit.LATENCY, seconds)
        cost = _Steadied(scheduler.cost, self._samples)
        capacity = estimate_capacity(scheduler.config, cost, self._demand(answered))
        return Headroom(len(recent) / seconds, *capacity, seconds)

    def _seconds_per_token(self) -> float:
        steps = [*self._samples[False].copy(), *self._samples[True].copy()]
        if not steps:
            return self._scheduler.cost.predict(Work(KNEE)) / KNEE
        return sum(seconds for _, seconds in steps) / sum(work.tokens for work, _ in steps)

    def _demand(self, answered: list[_Ended]) -> Demand:
        config = self._scheduler.config
        read = [max(1, each.prompt - each.cached) for each in answered]
        replies = [each.reply for each in answered]
        lengths = [each.prompt + each.reply for each in answered]
        context = round(fmean([each.prompt + each.reply / 2 for each in answered], replies))
        return Demand(
            prompt=fmean(read),
            position=round(fmean([(each.prompt + each.cached) / 2 for each in answered], read)),
            reply=fmean(replies),
            context=context,
            # At their ends, since requests that outgrow the pool are preempted.
            pages=fmean([config.costs.of(n, config.block_size) for n in lengths], replies),
            shared_pages=fmean(list(self._shared_pages) or [0]),
        )
