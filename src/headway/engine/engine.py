"""The step loop, and each sequence's life from admission to its end."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice

from headway.core.errors import EngineError, HeadwayError, Overloaded
from headway.core.sequence import Finish, Sequence
from headway.core.step import NO_TOKEN, Clock, Executor, Output, StepPlan, StepResult
from headway.engine.events import Begun, Observer, Step, Update
from headway.scheduler.admission import Admission
from headway.scheduler.cost import Work
from headway.scheduler.scheduler import Scheduler

# The longest that a step waits for grammars. A sequence whose mask is later sits steps out.
_MASK_SECONDS = 0.005


class Engine:
    """One thread calls `step`; any may submit and cancel.

    The lock is free while the executor runs, so a refusal never waits for a step.
    """

    def __init__(
        self, scheduler: Scheduler, executor: Executor, clock: Clock = time.monotonic
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.clock = clock
        self.observers: list[Observer] = []
        self.deliver: Callable[[list[Update]], None] = lambda updates: None
        self.failure: EngineError | None = None
        self.current_step: Begun | None = None
        self.admission = Admission(scheduler)
        self._lock = threading.Lock()
        self._cancels: deque[tuple[Sequence, Finish]] = deque()
        self._late_masks: set[Future[None]] = set()

    def submit(self, request: list[Sequence]) -> None:
        with self._lock:
            if self.failure:
                raise EngineError(str(self.failure))
            try:
                self._announce(self.admission.admit(request, self.clock()))
            except Overloaded as error:
                for observer in self.observers:
                    observer.on_refusal(request, error)
                raise

    def cancel(self, sequence: Sequence, finish: Finish = Finish.CANCELLED) -> None:
        """Takes effect before the next step, since this one may be using the sequence's pages."""
        if not sequence.finish:
            self._cancels.append((sequence, finish))

    def step(self) -> bool:
        """Returns whether there was anything to run."""
        begun = self.begin_step()
        if begun:
            self.end_step(begun, self.executor.run(begun.plan))
        late = self._late_masks
        if late:
            self._late_masks = wait(late, 0 if begun else _MASK_SECONDS, FIRST_COMPLETED).not_done
        return bool(begun or late)

    def begin_step(self) -> Begun | None:
        with self._lock:
            now = self.clock()
            self._announce([*self._apply_cancels(now), *self.admission.expire(now)])
            plan = self.scheduler.schedule(now)
            if not plan:
                return None
            work = Work.of(plan)
            predicted = self.scheduler.cost.predict(work)
            pool = self.scheduler.cache.pool
            chores, pool.chores = pool.chores, []
        begun = self.current_step = Begun(plan, work, now, self.clock(), predicted)
        if chores:
            self.executor.tidy(chores)
        return begun

    def end_step(self, begun: Begun, result: StepResult) -> None:
        plan, work, planned, started, predicted = begun
        scheduler, ended, self.current_step = self.scheduler, self.clock(), None
        with self._lock:
            if self.failure:
                return
            scheduler.cost.observe(work, ended - started)
            self.admission.forecast.observe_step(ended - planned)
            running, held = len(scheduler.running), scheduler.cache.pool.held
            step = Step(
                plan, work, started, ended, predicted, running, scheduler.live - running, held
            )
            for observer in self.observers:
                observer.on_step(step)
            self.deliver(self._apply(plan, result, ended))

    def fail(self, failure: EngineError) -> None:
        """Ends every sequence with an error, and refuses all later ones."""
        with self._lock:
            self.failure = failure
            scheduler, now = self.scheduler, self.clock()
            live = [*scheduler.running, *scheduler.preempted, *scheduler.waiting]
            # The scheduler's own state may be what broke, so clients are told without it.
            for sequence in live:
                sequence.finish, sequence.finished_at, sequence.error = Finish.ERROR, now, failure
            self.deliver([Update(sequence, [], None, Finish.ERROR) for sequence in live])
            for sequence in live:
                self._record_finish(sequence)

    def _apply_cancels(self, now: float) -> Iterable[Sequence]:
        while self._cancels:
            sequence, finish = self._cancels.popleft()
            if not sequence.finish:
                self.scheduler.finish(sequence, finish, now)
                yield sequence

    def _apply(self, plan: StepPlan, result: StepResult, now: float) -> list[Update]:
        updates, masks, outputs = [], [], iter(result)
        for chunk in plan:
            sequence = chunk.sequence
            own = list(islice(outputs, max(0, chunk.end - sequence.next_output)))
            self.scheduler.advance(chunk)
            if not own:
                continue
            error: HeadwayError | None = None
            drawn = finish = None
            if min(own).token == NO_TOKEN:
                error = (sequence.guide and sequence.guide.error) or EngineError(
                    "The model gave no finite logit for any permitted token."
                )
                own, finish = [], Finish.ERROR
            elif chunk.draws:
                drawn, finish = self._extend(sequence, own.pop(), now)
            if finish:
                self.scheduler.finish(sequence, finish, now, error)
                self._record_finish(sequence)
            elif drawn and sequence.guide:
                masks.append(sequence.guide.advance(drawn.token))
            updates.append(Update(sequence, own, drawn, finish))
        if masks:
            # Before the tokens are handed over, since sending them would take the GIL.
            self._late_masks |= wait(masks, _MASK_SECONDS).not_done
        return updates

    @staticmethod
    def _extend(
        sequence: Sequence, drawn: Output, now: float
    ) -> tuple[Output | None, Finish | None]:
        if len(sequence.tokens) >= sequence.max_length:
            return None, Finish.LENGTH  # It only wanted its prompt scored.
        sequence.tokens.append(drawn.token)
        sequence.last_token_at = now
        if sequence.first_token_at is None:
            sequence.first_token_at = now
        if drawn.token in sequence.stop_ids:
            return drawn, Finish.STOP
        return drawn, Finish.LENGTH if len(sequence.tokens) >= sequence.max_length else None

    def _announce(self, ended: list[Sequence]) -> None:
        for sequence in ended:
            self._record_finish(sequence)
        if ended:
            self.deliver([Update(sequence, [], None, sequence.finish) for sequence in ended])

    def _record_finish(self, sequence: Sequence) -> None:
        self.admission.forecast.observe_finish(sequence)
        for observer in self.observers:
            observer.on_finish(sequence)
