"""Loads models as requests wait for them, and unloads others to stay within the budget."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from headway.cache.pool import PagePool
from headway.core.errors import EngineError, HeadwayError
from headway.core.sizes import format_size
from headway.core.slices import Sliced
from headway.engine.engine import Engine
from headway.engine.events import Observer, Step
from headway.loader.opened import NoWeights, Weights
from headway.scheduler.residency import Needs, least_memory, must_leave, pool_size

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Resident(Observer):
    name: str
    engine: Engine
    needs: Needs
    load: Callable[[], Weights]
    is_loaded: bool = False
    loads: int = 0
    last_used: float = 0.0

    def on_step(self, step: Step) -> None:
        self.last_used = step.ended_at

    @property
    def is_leaving(self) -> bool:
        return self.is_loaded and self.engine.scheduler.open_until < math.inf

    @property
    def waits_since(self) -> float:
        return next((each.arrived_at for each in self.engine.scheduler.waiting), math.inf)


class Residents:
    """Only the engines' thread changes anything here, once the server has started.

    A model that must leave first serves every request that it had by then. Later ones wait in its
    queue until it is back, so a busy model cannot keep another out.
    """

    def __init__(self, residents: list[Resident], budget: int, pool: PagePool, unit: int) -> None:
        """`budget` is what the models and their pool may take, and `unit` is the pool's."""
        self.budget, self._pool, self._unit = budget, pool, unit
        self._residents = {each.engine: each for each in residents}
        self._lock = residents[0].engine.lock
        self._loading: tuple[Resident, Sliced[Weights], float] | None = None
        self.pages_wanted = 0
        for each in residents:
            each.engine.scheduler.open_until = -math.inf
            each.engine.observers.append(each)

    def __getitem__(self, engine: Engine) -> Resident:
        return self._residents[engine]

    def __contains__(self, engine: Engine) -> bool:
        return engine in self._residents

    @property
    def taken(self) -> int:
        """The bytes that loaded models and the pool's pages take now."""
        return sum(each.needs.fixed for each in self._loaded()) + self._pool.resident * self._unit

    def is_loaded(self, engine: Engine) -> bool:
        return self._residents[engine].is_loaded

    def load_those_that_fit(self) -> None:
        """In their order, before the server starts."""
        for each in self._residents.values():
            if least_memory([other.needs for other in (*self._loaded(), each)]) <= self.budget:
                self._admit(each, each.load())
            else:
                logger.info("%s does not fit beside those, and will load on demand", each.name)
        self._pool.resize(self._pages_beside(self._loaded()))

    def prepare(self) -> bool:
        if self._loading:
            return True
        with self._lock:
            absent = [each for each in self._residents.values() if not each.is_loaded]
            wanted = min(absent, key=lambda each: each.waits_since, default=None)
            if wanted and wanted.waits_since == math.inf:
                wanted = None
            has_room = self._make_room(wanted)
        if not (wanted and has_room):
            return False
        for each in self._loaded():
            each.engine.release_pages()
        self._loading = wanted, Sliced(wanted.load), time.monotonic()
        return True

    def go_on(self, seconds: float) -> None:
        assert self._loading
        resident, work, started = self._loading
        work.run_for(seconds)
        if not work.outcome.done():
            return
        self._loading = None
        if error := work.outcome.exception():
            is_known = isinstance(error, HeadwayError | MemoryError)
            cause = f"{resident.name} could not be loaded: {str(error) or type(error).__name__}"
            logger.error("%s", cause, exc_info=None if is_known else error)
            resident.engine.refuse_waiting(EngineError(f"{resident.name} could not be loaded."))
            return
        self._admit(resident, work.outcome.result())
        logger.info("Loading %s took %.1f s", resident.name, time.monotonic() - started)

    def _loaded(self) -> list[Resident]:
        return [each for each in self._residents.values() if each.is_loaded]

    def _pages_beside(self, residents: list[Resident]) -> int:
        return max(1, pool_size([each.needs for each in residents], self.budget) // self._unit)

    def _make_room(self, wanted: Resident | None) -> bool:
        """Returns whether there is room now."""
        loaded = sorted(
            self._loaded(),
            key=lambda each: (
                not each.is_leaving,
                bool(each.engine.scheduler.live),
                each.last_used,
            ),
        )
        needs = [each.needs for each in loaded]
        leaving = must_leave(wanted.needs, needs, self.budget) if wanted else []
        staying = [each for each in loaded if each.needs not in leaving]
        for each in loaded:
            scheduler = each.engine.scheduler
            if each in staying:
                scheduler.open_until = math.inf
                continue
            scheduler.open_until = min(scheduler.open_until, each.engine.clock())
            if not scheduler.running and not scheduler.next_to_start:
                self._unload(each)
        self.pages_wanted = 0
        if len(self._loaded()) > len(staying):
            return False
        pages = self._pages_beside([*staying, wanted] if wanted else staying)
        promised = sum(each.engine.scheduler.cache.promised for each in staying)
        if pages < self._pool.size and self._pool.held + promised > pages:
            self.pages_wanted = self._pool.size - pages
            return False
        self._pool.resize(pages)
        return True

    def _admit(self, resident: Resident, weights: Weights) -> None:
        with self._lock:
            weights.give_to(resident.engine)
            resident.engine.scheduler.open_until = math.inf
            resident.is_loaded, resident.last_used = True, resident.engine.clock()
            resident.loads += 1
        logger.info("%s is loaded, in %s", resident.name, format_size(resident.needs.fixed))

    def _unload(self, resident: Resident) -> None:
        engine = resident.engine
        engine.executor, engine.speculator, engine.image_encoder = NoWeights(), None, None
        engine.scheduler.open_until = -math.inf
        engine.scheduler.cache.forget_memory()
        resident.is_loaded = False
        logger.info("%s is unloaded, to make room", resident.name)
