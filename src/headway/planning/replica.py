"""One simulated server: the real engine and scheduler, over an executor that only keeps time."""

from collections.abc import Callable
from itertools import cycle

from headway.core.errors import ContextOverflow
from headway.core.sequence import Finish, Sequence, Tenant
from headway.core.step import Chore, Chunk, Output, StepPlan, StepResult
from headway.engine.engine import Engine
from headway.engine.events import Update
from headway.planning.machine import Machine
from headway.planning.occupancy import Occupancy
from headway.planning.report import Outcome, Timing
from headway.planning.workloads.workload import Request
from headway.routing.router import Ticket
from headway.scheduler.budget import decode_work
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.scheduler import Scheduler

_OUTCOMES = {
    Finish.LENGTH: Outcome.COMPLETED,
    Finish.CANCELLED: Outcome.CANCELLED,
    Finish.REFUSED: Outcome.REJECTED,
}
_LONGEST_COAST = 4096
# Older steps have faded from the scheduler's running averages.
_REMEMBERED_STEPS = 64


def prompt_tokens(request: Request, number: int) -> list[int]:
    """A request's own tokens are all made from its number, so only shared runs match another's."""
    tokens: list[int] = []
    for name, length in request.shared:
        tokens += [2 * abs(name) + 1] * length
    return tokens + [2 * number] * (request.prompt - len(tokens))


class Replica:
    def __init__(
        self,
        config: SchedulerConfig,
        machine: Machine,
        occupancy: Occupancy,
        on_end: Callable[[float], None],
    ) -> None:
        self.now = 0.0
        self.scheduler = Scheduler(config, machine.make_cost())
        self._engine = Engine(self.scheduler, self, lambda: self.now)
        self._engine.deliver = self._deliver
        self._machine = machine
        self._true_cost = machine.make_cost()
        self._noise = cycle(machine.noise or [1.0])
        self._occupancy = occupancy
        self._on_end = on_end
        self._timings: dict[Sequence, Timing] = {}
        self._leaving: dict[Sequence, int] = {}
        self._tickets: dict[Sequence, Ticket] = {}

    @property
    def busy(self) -> bool:
        return self._engine.current_step is not None

    def tidy(self, chores: list[Chore]) -> None:
        pass

    def run(self, plan: StepPlan) -> StepResult:
        return [Output(s.random_key, 0.0, []) for s, _, end in plan if end > s.next_output]

    def submit(self, timing: Timing, number: int, ticket: Ticket | None = None) -> None:
        """Raises if the request is refused."""
        request, context = timing.request, self.scheduler.config.max_model_len
        if request.prompt >= context:
            raise ContextOverflow(context, f"{request.prompt} tokens")
        sequence = Sequence(
            "",
            prompt_tokens(request, number),
            min(request.prompt + request.reply, context),
            random_key=2 * number,
            tenant=Tenant(user=request.user),
            priority=request.priority,
        )
        self._engine.submit([sequence])
        self._timings[sequence] = timing
        if ticket:
            self._tickets[sequence] = ticket
        if request.leaves_after:
            self._leaving[sequence] = request.leaves_after

    def begin_step(self) -> float | None:
        """Returns when the step will end, if there is one."""
        begun = self._engine.begin_step()
        if not begun:
            return None
        return self.now + self._true_cost.predict(begun.work) * next(self._noise)

    def end_step(self) -> None:
        begun = self._engine.current_step
        assert begun
        pool = self.scheduler.cache.pool
        lengths = {sequence: sequence.computed for sequence in self.scheduler.running}
        lengths.update((sequence, end) for sequence, _, end in begun.plan)
        self._occupancy.add(lengths.values(), 1, pool.held / pool.size)
        self._engine.end_step(begun, self.run(begun.plan))
        self.now += self._between_steps(len(begun.plan))

    def coast(self, horizon: float) -> None:
        """Takes at once the steps starting before `horizon` that leave the scheduler no choice."""
        scheduler, config = self.scheduler, self.scheduler.config
        if config.queue_timeout or config.request_timeout or not scheduler.running:
            return
        patience = [tokens - s.reply_length - 1 for s, tokens in self._leaving.items()]
        most = scheduler.steady_steps(max(0, min([_LONGEST_COAST, *patience])))
        if most < 2:
            return
        streams = list(scheduler.running)
        work, count = decode_work(streams), len(streams)
        first = self._true_cost.predict(work)
        last = self._true_cost.predict(work._replace(context=work.context + most * count))
        pause, growth = self._between_steps(count), (last - first) / most
        ends: list[float] = []
        durations: list[float] = []
        while len(ends) < most and self.now < horizon:
            durations.append((first + growth * len(ends)) * next(self._noise))
            ends.append(self.now + durations[-1])
            self.now = ends[-1] + pause
        if not ends:
            return
        for sequence in streams:
            end = sequence.computed + len(ends)
            sequence.tokens += [sequence.random_key] * len(ends)
            scheduler.cache.grow(sequence, end)
            scheduler.advance(Chunk(sequence, sequence.computed, end))
            self._timings[sequence].token_times.extend(ends)
        pool = scheduler.cache.pool
        self._occupancy.add([s.computed for s in streams], len(ends), pool.held / pool.size)
        for seconds in durations[-_REMEMBERED_STEPS:]:
            scheduler.cost.observe(work, seconds * first / last)
            self._engine.admission.forecast.observe_step(seconds)

    def _between_steps(self, sequences: int) -> float:
        fixed, each = self._machine.between_steps
        return fixed + each * sequences

    def _deliver(self, updates: list[Update]) -> None:
        for sequence, _, drawn, finish in updates:
            timing = self._timings[sequence]
            if drawn:
                timing.token_times.append(self.now)
                if sequence in self._tickets:
                    self._tickets[sequence].prompt_read()
            if finish:
                del self._timings[sequence]
                self._leaving.pop(sequence, None)
                if sequence in self._tickets:
                    self._tickets.pop(sequence).close()
                timing.cached = sequence.cached_tokens
                self._occupancy.preemptions += sequence.preemptions
                timing.started = sequence.started_at
                cause = getattr(sequence.error, "limit", "timeout") if sequence.error else ""
                self.end(timing, _OUTCOMES.get(finish, Outcome.FAILED), cause)
            elif self._leaving.get(sequence) == len(timing.token_times):
                self._engine.cancel(sequence)

    def end(self, timing: Timing, outcome: Outcome, cause: str) -> None:
        timing.outcome, timing.cause = outcome, str(cause)
        timing.ended, timing.tokens = self.now, len(timing.token_times)
        self._on_end(self.now)
