"""Steps several engines on one device, in the rounds that `scheduler/sharing.py` describes."""

import time
from typing import Protocol

from headway.core.step import Clock
from headway.engine.engine import Engine
from headway.scheduler.budget import DEFAULT_BUDGET
from headway.scheduler.scheduler import Scheduler
from headway.scheduler.sharing import PromptOrder, Streams, promised_elsewhere


class Loading(Protocol):
    """Brings models into memory as they are wanted. Only the engines' thread calls it."""

    @property
    def pages_wanted(self) -> int:
        """What the pool must give up before the next model can load."""

    def is_loaded(self, engine: Engine) -> bool: ...

    def prepare(self) -> bool:
        """Makes what room it can, and returns whether a load is ready to go on."""

    def go_on(self, seconds: float) -> None: ...


class Rounds:
    def __init__(
        self, engines: list[Engine], loading: Loading | None = None, clock: Clock = time.monotonic
    ) -> None:
        """The engines share a lock and a clock."""
        self.engines, self._loading, self._clock = engines, loading, clock
        self._lock = engines[0].lock
        self._engine_of = {engine.scheduler: engine for engine in engines}
        self._last_steps = dict.fromkeys(self._engine_of, 0.0)
        self._order = PromptOrder()
        self._load_went_first = False
        for engine in engines:
            engine.before_run = self._release_pages

    def step(self) -> bool:
        """Runs a round, and returns whether there was anything to do."""
        for engine in self.engines:
            engine.end_unwanted()
        can_load = bool(self._loading and self._loading.prepare())
        with self._lock:
            streams = self._streams()
            readers = self._order.models(self._loaded(), self._clock())
        # A load takes the spare time in every other round, if there are prompts too.
        self._load_went_first = can_load and not (readers and self._load_went_first)
        is_busy, waiting = self._load_went_first, streams.soonest_first()
        if self._load_went_first:
            self._load(min(DEFAULT_BUDGET, streams.allowance(self._clock())))
        else:
            for scheduler in readers:
                waiting = [each for each in waiting if each is not scheduler]
                is_busy |= self._step(self._engine_of[scheduler], has_spare_time=True)
                # The next has its chance if this one's prompt could not start.
                if is_busy and not (scheduler.binding and scheduler.is_only_streaming):
                    break
        for scheduler in waiting:
            is_busy |= self._step(self._engine_of[scheduler], not (readers or can_load))
        # A device may still have a launched step, whose sequences have all been cancelled.
        for engine in self.engines:
            if engine.current_step and not engine.scheduler.running:
                is_busy |= engine.step()
        return is_busy

    def _loaded(self) -> list[Scheduler]:
        loading = self._loading
        return [each.scheduler for each in self.engines if not loading or loading.is_loaded(each)]

    def _streams(self) -> Streams:
        return Streams({each: self._last_steps[each] for each in self._loaded()})

    def _step(self, engine: Engine, has_spare_time: bool) -> bool:
        scheduler, started = engine.scheduler, self._clock()
        with self._lock:
            allowance = self._streams().allowance(started, scheduler)
            scheduler.budget.allowance = allowance if has_spare_time else 0.0
            promised = promised_elsewhere(scheduler, self._loaded())
            wanted = self._loading.pages_wanted if self._loading and scheduler.cache.groups else 0
            scheduler.cache.promised_elsewhere = promised + wanted
        is_busy = engine.step()
        self._last_steps[scheduler] = self._clock()
        self._charge_waiting(self._last_steps[scheduler] - started, engine)
        return is_busy

    def _load(self, seconds: float) -> None:
        assert self._loading
        started = self._clock()
        self._loading.go_on(seconds)
        self._charge_waiting(self._clock() - started)

    def _charge_waiting(self, seconds: float, but: Engine | None = None) -> None:
        for engine in self.engines:
            if engine is not but:
                engine.waited = engine.waited + seconds if engine.scheduler.running else 0.0

    def _release_pages(self) -> None:
        """The step that is about to run may have taken their memory."""
        for engine in self.engines:
            if engine.scheduler.cache.page_ops and not engine.current_step:
                engine.release_pages()
