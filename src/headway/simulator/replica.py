"""One simulated server: the real engine and scheduler, over an executor that only keeps time."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate
from operator import sub
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway.core.errors import ContextOverflow
from headway.core.request import Request as EngineRequest
from headway.core.request import Tenant, Tokens, pack_tokens
from headway.core.sequence import Finish, Sequence
from headway.core.step import Output, StepInput, StepResult
from headway.engine.engine import Engine
from headway.engine.events import Update
from headway.routing.router import Ticket
from headway.scheduler.budget import decode_work
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.scheduler import Scheduler, is_streaming
from headway.simulator.guesser import SimulatedGuesser
from headway.simulator.machine import Machine
from headway.simulator.noise import Noise
from headway.simulator.occupancy import Occupancy
from headway.speculation.speculator import Speculator
from headway.workloads.report import Outcome, Timing
from headway.workloads.workload import Request

_OUTCOMES = {
    Finish.LENGTH: Outcome.COMPLETED,
    Finish.CANCELLED: Outcome.CANCELLED,
    Finish.REFUSED: Outcome.REJECTED,
}
_LONGEST_STEADY_RUN = 4096
# Older steps have faded from the scheduler's running averages.
_STEPS_IN_DRIFT, _STEPS_IN_FORECAST = 16, 64


class Prompts:
    """Makes up tokens for requests, such that only the runs that they share match."""

    def __init__(self) -> None:
        self._shared_tokens: dict[int, int] = {}

    def tokens(self, request: Request, number: int) -> Tokens:
        tokens = [self._named_token(name) for name, _ in request.shared]
        lengths = [length for _, length in request.shared]
        own = max(0, request.prompt - sum(lengths))
        return pack_tokens(np.repeat([*tokens, self.own_token(request, number)], [*lengths, own]))

    def own_token(self, request: Request, number: int) -> int:
        """It fills the rest of the prompt, and the reply. Only named runs have odd tokens."""
        return 2 * number if request.name is None else self._named_token(request.name)

    def _named_token(self, name: int) -> int:
        return self._shared_tokens.setdefault(name, 2 * len(self._shared_tokens) + 1)


class SimulatedExecutor:
    """Every draw gives the request's random key, so that no two replies share a token."""

    def __init__(self) -> None:
        self._outputs: dict[int, Output] = {}

    def run(self, step: StepInput) -> StepResult:
        for slot, request, _ in step.assignments:
            self._outputs[slot] = Output(request.random_key, 0.0, [])
        ends = list(accumulate(map(sub, step.ends, step.starts)))
        return [self._outputs[step.slots[bisect_right(ends, row)]] for row in step.output_rows]


def steady_steps(scheduler: Scheduler, most: int) -> int:
    """For how many steps, up to `most`, the plan can only be one token for each stream.

    It holds until something arrives, is cancelled or runs out of time.
    """
    running, cache = scheduler.running, scheduler.cache
    closed = scheduler.config.batching == "static" or len(running) >= scheduler.config.slots
    if scheduler.preempted or (scheduler.waiting and not closed):
        return 0
    for sequence in running:
        if not is_streaming(sequence):
            return 0
        most = min(most, sequence.request.max_length - sequence.length - 1)
    while most:
        needed = sum(cache.shortfall(sequence, sequence.computed + most) for sequence in running)
        if needed <= cache.pool.available:
            break
        most //= 2
    return most


class _SteadyRun(NamedTuple):
    """Steps that are timed and not yet taken."""

    starts: list[float]
    """One more than the steps: the last is when the step after them would start."""
    ends: list[float]
    as_if_first: list[float]
    """Each step's seconds, had the context not grown."""
    predicted: NDArray[np.float64]


class Replica:
    def __init__(
        self,
        config: SchedulerConfig,
        machine: Machine,
        occupancy: Occupancy,
        on_end: Callable[[Timing], None],
    ) -> None:
        self.now = 0.0
        self.scheduler = Scheduler(config, machine.make_cost())
        self._engine = Engine(self.scheduler, SimulatedExecutor(), lambda: self.now)
        self._engine.deliver = self._deliver
        if machine.guessing:
            guesser = SimulatedGuesser(machine.guessing, machine.guess_seconds, self._wait)
            self._engine.speculator = Speculator(self.scheduler, [guesser])
        self._machine = machine
        self._prompts = Prompts()
        self._true_cost = machine.make_cost()
        self._noise = Noise(machine.noise, machine.longer_noise)
        self._steady: _SteadyRun | None = None
        self._occupancy = occupancy
        self._on_end = on_end
        self._timings: dict[Sequence, Timing] = {}
        self._leaving: dict[Sequence, int] = {}
        self._tickets: dict[Sequence, Ticket] = {}

    @property
    def busy(self) -> bool:
        return self._engine.current_step is not None

    def submit(self, timing: Timing, number: int, ticket: Ticket | None = None) -> None:
        """Raises if the request is refused."""
        request, context = timing.request, self.scheduler.config.max_model_len
        if request.prompt >= context:
            raise ContextOverflow(context, f"{request.prompt} tokens", request.prompt)
        asked = EngineRequest(
            "",
            self._prompts.tokens(request, number),
            min(request.prompt + request.reply, context),
            random_key=self._prompts.own_token(request, number),
            tenant=Tenant(user=request.user),
            priority=request.priority,
        )
        sequence = Sequence(asked)
        self._engine.submit([sequence])
        self._timings[sequence] = timing
        if ticket:
            self._tickets[sequence] = ticket
        if request.leaves_after:
            self._leaving[sequence] = request.leaves_after

    def begin_step(self) -> float | None:
        """Returns when the step will end, if there is one."""
        step = self._engine.begin_step()
        if not step:
            return None
        seconds = self._true_cost.predict(step.work)
        return self.now + seconds * self._noise.take(seconds)

    def end_step(self) -> None:
        step = self._engine.current_step
        assert step
        pool = self.scheduler.cache.pool
        lengths = {sequence: sequence.computed for sequence in self.scheduler.running}
        lengths.update((sequence, end) for sequence, _, end in step.plan)
        self._occupancy.add(lengths.values(), 1, pool.held / pool.size)
        self._engine.end_step(step, self._engine.executor.run(step.input))
        self.now += self._between_steps(len(step.plan))

    def plan_steady_steps(self) -> float:
        """Times the steps that leave the scheduler no choice, and returns when they end."""
        scheduler, config = self.scheduler, self.scheduler.config
        if config.queue_timeout or config.request_timeout or not scheduler.running:
            return self.now
        tokens_left = [tokens - s.reply_length - 1 for s, tokens in self._leaving.items()]
        most = steady_steps(scheduler, max(0, min([_LONGEST_STEADY_RUN, *tokens_left])))
        speculator, guessing = self._engine.speculator, self._machine.guessing
        if most < 2 or (speculator and guessing and speculator.would_guess(guessing.acceptance)):
            return self.now
        work, steps = decode_work(scheduler.running), np.arange(most)
        first = self._true_cost.predict(work)
        last = self._true_cost.predict(work._replace(context=work.context + most * work.tokens))
        seconds = first + (last - first) / most * steps
        noise = self._noise.foresee(seconds)
        pause = self._between_steps(work.tokens)
        periods = seconds * noise + pause
        starts = np.concatenate([[self.now], periods]).cumsum()
        ends = starts[1:] - pause
        self._steady = _SteadyRun(starts.tolist(), ends.tolist(), (first * noise).tolist(), seconds)
        return self._steady.starts[-1]

    def take_steady_steps(self, horizon: float) -> float | None:
        """Takes those that start before `horizon`. Returns when they end, if any were planned."""
        run, self._steady = self._steady, None
        if not run:
            return None
        count = bisect_left(run.starts, horizon, hi=len(run.ends))
        if count:
            self._noise.skip(run.predicted[:count])
            self._advance_streams(run.ends[:count], run.as_if_first[:count])
        return run.starts[count]

    def _advance_streams(self, ends: list[float], durations: list[float]) -> None:
        scheduler, count = self.scheduler, len(ends)
        streams, times = list(scheduler.running), array("d", ends)
        work = decode_work(streams)
        for sequence in streams:
            end = sequence.computed + count
            sequence.extend([sequence.request.random_key] * count)
            scheduler.cache.grow(sequence, end)
            scheduler.commit(sequence, end, count)
            self._timings[sequence].token_times.extend(times)
        pool = scheduler.cache.pool
        self._occupancy.add([s.computed for s in streams], count, pool.held / pool.size)
        for seconds in durations[-_STEPS_IN_DRIFT:]:
            scheduler.cost.observe(work, seconds)
        for seconds in durations[-_STEPS_IN_FORECAST:]:
            self._engine.admission.forecast.observe_step(seconds)

    def _wait(self, seconds: float) -> None:
        self.now += seconds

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
        self._on_end(timing)
