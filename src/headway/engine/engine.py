"""The step loop, and each sequence's life from admission to its end."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from headway.core.errors import EngineError, HeadwayError, Overloaded
from headway.core.sequence import Finish, Sequence
from headway.core.step import AsyncExecutor, Clock, Executor, ImageEncoder, StepResult
from headway.engine.events import Observer, ScheduledStep, Step, Update
from headway.engine.images import encode_in_time
from headway.engine.launches import Launches
from headway.engine.results import take_draw, take_outputs, without_ended
from headway.scheduler.admission import Admission
from headway.scheduler.plan import StepPlan
from headway.scheduler.scheduler import Scheduler
from headway.speculation.speculator import Speculator

logger = logging.getLogger(__name__)

# The longest that a step waits for grammars. A sequence whose mask is later sits steps out.
_MASK_SECONDS = 0.005
# A step that is planned ahead cannot take a newcomer, so it must start within this long.
_MOST_SECONDS_AHEAD = 0.05


class Engine:
    """One thread calls `step`; any may submit and cancel.

    The lock is free while the executor runs, so a refusal never waits for a step. If the executor
    can launch steps, the next is planned and launched before the result of this one is read.
    """

    def __init__(
        self, scheduler: Scheduler, executor: Executor, clock: Clock = time.monotonic
    ) -> None:
        self.scheduler = scheduler
        self.clock = clock
        self.executor = executor
        self.speculator: Speculator | None = None
        self.image_encoder: ImageEncoder | None = None
        self.observers: list[Observer] = []
        self.deliver: Callable[[list[Update]], None] = lambda updates: None
        self.failure: EngineError | None = None
        self.current_step: ScheduledStep | None = None
        self.admission = Admission(scheduler)
        self.lock = threading.Lock()
        """Engines whose schedulers share accounts or a pool must share this too."""
        self.waited = 0.0
        """The seconds that other work has had the device since this engine's last step."""
        self.before_run: Callable[[], None] = lambda: None
        """Called between planning a step and running it, unless steps are launched."""
        self._cancels: deque[tuple[Sequence, Finish]] = deque()
        self._last_plan: StepPlan = []
        self._late_masks: set[Future[None]] = set()
        # Whether the scheduler has taken the current step's positions as computed already.
        self._is_committed = False
        self._failed_steps: list[ScheduledStep] = []

    @property
    def executor(self) -> Executor:
        return self._executor

    @executor.setter
    def executor(self, executor: Executor) -> None:
        self._executor = executor
        self._launches: Launches | None = None
        if isinstance(executor, AsyncExecutor):
            self._launches = Launches(executor, self.clock)

    def submit(self, request: list[Sequence]) -> None:
        with self.lock:
            if self.failure:
                raise EngineError(str(self.failure))
            try:
                self._announce(self.admission.admit(request, self.clock()))
            except Overloaded as error:
                for observer in self.observers:
                    observer.on_refusal(request, error)
                raise

    def cancel(self, sequence: Sequence, finish: Finish = Finish.CANCELLED) -> None:
        """Takes effect as the next step is planned, since this one may be using its pages."""
        if not sequence.finish:
            self._cancels.append((sequence, finish))

    def step(self) -> bool:
        """Ends one step, and returns whether there was anything to run."""
        if self._launches:
            step = self._step_with_overlap(self._launches)
        elif step := self.begin_step():
            self.before_run()
            step = self._encode_image(step)
            self.end_step(step, self._executor.run(step.input))
        late = self._late_masks
        if late:
            self._late_masks = wait(late, 0 if step else _MASK_SECONDS, FIRST_COMPLETED).not_done
        return bool(step or late)

    def begin_step(self) -> ScheduledStep | None:
        drafting = self._guess_ahead()
        with self.lock:
            if self._failed_steps:
                self._abandon(self._failed_steps)
            elif self.current_step:
                self._abandon([self.current_step])
            self.current_step = self._schedule(drafting)
        return self.current_step

    def end_step(
        self, step: ScheduledStep, result: StepResult, ended_at: float | None = None
    ) -> None:
        scheduler = self.scheduler
        now = self.clock() if ended_at is None else ended_at
        self.current_step = None
        with self.lock:
            if self.failure:
                return
            plan, result = without_ended(step, result) if self._launches else (step.plan, result)
            if step.image_piece:
                scheduler.commit_image_piece(*step.image_piece, step.encoding)
            if step.plan:
                scheduler.cost.observe(step.work, now - step.started_at)
            seconds = now - step.planned_at - step.queued + step.drafting
            self.admission.forecast.observe_step(seconds + self.waited, step.queued)
            running = len(scheduler.running)
            record = Step(
                plan=plan,
                work=step.work,
                started_at=step.started_at,
                ended_at=now,
                predicted=step.predicted,
                running=running,
                waiting=scheduler.live - running,
                held_pages=scheduler.cache.pool.held,
                guessed=sum(step.input.guesses),
                drafting=step.drafting,
                waited=self.waited,
                encoding=step.encoding,
            )
            self.waited = 0.0
            for observer in self.observers:
                observer.on_step(record)
            self.deliver(self._commit(plan, result, now))
            self._is_committed = False
            self._last_plan = step.plan if self.speculator else []

    def end_unwanted(self) -> None:
        """Applies cancels and deadlines, as planning a step would. Call it between steps."""
        if not self.current_step:
            with self.lock:
                now = self.clock()
                self._announce([*self._apply_cancels(now), *self.admission.expire(now)])

    def refuse_waiting(self, error: HeadwayError) -> None:
        with self.lock:
            waiting, now = list(self.scheduler.waiting), self.clock()
            for sequence in waiting:
                self.scheduler.finish(sequence, Finish.ERROR, now, error)
            self._announce(waiting)

    def release_pages(self) -> None:
        """Gives up the memory that another model has taken from a shared pool.

        Call it between this engine's steps, and before that model runs the step that took it.
        """
        if self._launches and self._launches.oldest and self.scheduler.cache.page_ops:
            self._step_with_overlap(self._launches, may_launch=False)
        with self.lock:
            if not self.scheduler.cache.page_ops:
                return
            step = self.scheduler.step_input([])
        self.executor.run(step)

    def fail(self, failure: EngineError) -> None:
        """Ends every sequence with an error, and refuses all later ones."""
        with self.lock:
            self.failure = failure
            scheduler, now = self.scheduler, self.clock()
            live = [*scheduler.running, *scheduler.preempted, *scheduler.waiting]
            # The scheduler's own state may be what broke, so clients are told without it.
            for sequence in live:
                sequence.finish, sequence.finished_at, sequence.error = Finish.ERROR, now, failure
            self.deliver([Update(sequence, [], None, Finish.ERROR) for sequence in live])
            for sequence in live:
                self._record_finish(sequence)

    def _schedule(self, drafting: float = 0.0, ahead: bool = False) -> ScheduledStep | None:
        scheduler, now = self.scheduler, self.clock()
        self._announce([*self._apply_cancels(now), *self.admission.expire(now)])
        plan = scheduler.schedule_ahead(now) if ahead else scheduler.schedule(now)
        piece = scheduler.take_image_piece(now)
        if not plan and not piece:
            return None
        step_input = scheduler.step_input(plan)
        work = scheduler.work_of(plan, step_input)
        predicted = scheduler.cost.predict(work)
        return ScheduledStep(
            plan, step_input, work, now, self.clock(), predicted, drafting, image_piece=piece
        )

    def _encode_image(self, step: ScheduledStep) -> ScheduledStep:
        """The tower goes first, so that its time falls within the gap that this step ends."""
        if not step.image_piece:
            return step
        assert self.image_encoder and self.scheduler.images
        sequence, piece = step.image_piece
        done = encode_in_time(self.image_encoder, self.scheduler.images, piece, self.clock)
        now = self.clock()
        encoding = now - step.started_at
        return step._replace(started_at=now, encoding=encoding, image_piece=(sequence, done))

    def _step_with_overlap(
        self, launches: Launches, may_launch: bool = True
    ) -> ScheduledStep | None:
        step, following = launches.oldest or self.begin_step(), None
        if not step:
            return None
        try:
            if not launches.oldest:
                launches.launch(step)
            if may_launch and not self._needs_result(step, launches.pause):
                following = self._schedule_after(step)
            if following:
                launches.launch(following)
            self.end_step(*launches.read())
        except BaseException:
            self._failed_steps = [step, following] if following else [step]
            launches.discard()
            raise
        self.current_step = launches.oldest
        return step

    def _needs_result(self, step: ScheduledStep, pause: float) -> bool:
        """Whether the next step is better planned once this one has ended."""
        scheduler = self.scheduler
        # A grammar's mask depends on the token before.
        if self.failure or step.input.guesses or any(each.guide for each in scheduler.running):
            return True
        has_room = not scheduler.waiting and len(scheduler.running) < scheduler.config.slots
        if has_room and step.started_at + step.predicted - self.clock() > _MOST_SECONDS_AHEAD:
            return True
        try:
            return bool(self.speculator and self.speculator.is_worth_waiting(pause))
        except Exception:
            self._stop_speculating()
            return False

    def _schedule_after(self, step: ScheduledStep) -> ScheduledStep | None:
        """The device runs steps in order, so the next can use whatever this one computes."""
        with self.lock:
            self._is_committed = True
            for sequence, start, end in step.plan:
                if not sequence.finish:
                    self.scheduler.commit(sequence, end, end - start)
            return self._schedule(ahead=True)

    def _abandon(self, steps: list[ScheduledStep]) -> None:
        for step in reversed(steps):
            self.scheduler.abandon(step.input)
        if self._is_committed:
            self.scheduler.cache.evict_all()  # Some of its pages may never have been computed.
        self.current_step, self._failed_steps, self._is_committed = None, [], False

    def _guess_ahead(self) -> float:
        """Without the lock, as a step is: only this thread changes the running sequences."""
        last_plan, self._last_plan = self._last_plan, []
        if not self.speculator:
            return 0.0
        try:
            return self.speculator.propose(last_plan, self._launches.pause if self._launches else 0)
        except Exception:
            self._stop_speculating()
            return 0.0

    def _stop_speculating(self) -> None:
        logger.exception("Speculation failed, and is now off. Replies do not depend on it")
        self.speculator = None

    def _apply_cancels(self, now: float) -> Iterable[Sequence]:
        while self._cancels:
            sequence, finish = self._cancels.popleft()
            if not sequence.finish:
                self.scheduler.finish(sequence, finish, now)
                yield sequence

    def _commit(self, plan: StepPlan, result: StepResult, now: float) -> list[Update]:
        """Only now, with the result known, does a step add to any reply."""
        updates: list[Update] = []
        masks = []
        commit = self.scheduler.recount if self._is_committed else self.scheduler.commit
        first = 0
        for sequence, start, end in plan:
            count, length = end - sequence.next_output, sequence.length
            if count == 1 and end == length:
                update = take_draw(sequence, [], result[first], now)
                updates.append(update)
                commit(sequence, end, end - start)
            elif count > 0:
                outputs = result[first : first + count]
                kept = take_outputs(sequence, end, outputs, now, updates)
                update = updates[-1]
                commit(sequence, kept, end - start)
                if end > length:
                    self._count_guesses(sequence, end - length, kept - length)
            else:
                commit(sequence, end, end - start)
                continue
            first += count
            if update.finish:
                self._finish(sequence, update.finish, now)
            elif sequence.guide and update.drawn:
                masks.append(sequence.guide.advance(sequence.reply[length - sequence.length :]))
        if masks:
            # Before the tokens are handed over, since sending them would take the GIL.
            self._late_masks |= wait(masks, _MASK_SECONDS).not_done
        return updates

    def _count_guesses(self, sequence: Sequence, guessed: int, kept: int) -> None:
        sequence.guesses = sequence.guesses.plus_draft(guessed, kept)
        for observer in self.observers:
            observer.on_guesses(sequence, guessed, kept)

    def _finish(self, sequence: Sequence, finish: Finish, now: float) -> None:
        error: HeadwayError | None = None
        if finish is Finish.ERROR:
            error = sequence.guide.error if sequence.guide else None
            error = error or EngineError("The model gave no finite logit for any permitted token.")
        self.scheduler.finish(sequence, finish, now, error)
        self._record_finish(sequence)

    def _announce(self, ended: list[Sequence]) -> None:
        for sequence in ended:
            self._record_finish(sequence)
        if ended:
            self.deliver([Update(sequence, [], None, sequence.finish) for sequence in ended])

    def _record_finish(self, sequence: Sequence) -> None:
        self.admission.forecast.observe_finish(sequence)
        for observer in self.observers:
            observer.on_finish(sequence)
