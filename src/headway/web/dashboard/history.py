"""The last two minutes of an engine's life, as counts and times. It never sees any text."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from headway.core.errors import KeyLimitReached, Limit, Overloaded
from headway.core.request import Tenant
from headway.core.sequence import Finish, Sequence
from headway.engine.engine import Engine
from headway.engine.events import Observer, Step
from headway.scheduler.budget import decode_work
from headway.server.errors import cause_of
from headway.server.metrics import got_no_token, queue_time
from headway.web.dashboard.refusals import RecentRefusals

SECONDS = 120
OTHERS = Tenant(user="(other)")

_MOST_ENDED = 40
_MOST_TENANTS = 32
_MOST_PAUSES = 8


class Tally:
    def __init__(self) -> None:
        self.count, self.total, self.worst = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        if value > self.worst:
            self.worst = value


@dataclass
class Second:
    number: int
    gap_budget: float
    tokens: int = 0
    guessed: int = 0
    kept: int = 0
    ended: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    held: list[int] = field(default_factory=lambda: [0, 0, 0])
    """The most units of the pool that each kind of state took."""
    batch: Tally = field(default_factory=Tally)
    queue: Tally = field(default_factory=Tally)
    first_token: Tally = field(default_factory=Tally)
    no_token: Tally = field(default_factory=Tally)
    """How long those waited that ended before their first token."""
    gap: Tally = field(default_factory=Tally)
    served: Counter[Tenant] = field(default_factory=Counter)


class Life(NamedTuple):
    """What outlasts a sequence, which is too large to keep."""

    id: str
    tenant: Tenant
    prompt: int
    reply: int
    arrived: float
    started: float | None
    first_token: float | None
    ended: float | None
    finish: Finish | None
    cause: str
    """Of its refusal, if it was refused."""
    pauses: list[float]
    """The times at which it was preempted and resumed, in turn."""


class History(Observer):
    """The engine's thread writes, and readers copy a container before they walk it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self.seconds: deque[Second] = deque(maxlen=SECONDS + 1)
        self.ended: deque[Life] = deque(maxlen=_MOST_ENDED)
        self.refused = RecentRefusals(lambda: engine.clock())
        self.last_refusal: tuple[float, Limit] | None = None
        """The last that one of the server's own limits caused."""
        self.last_step_at = 0.0
        self._pauses: dict[Sequence, list[float]] = {}

    def on_step(self, step: Step) -> None:
        now = self.last_step_at = step.ended_at
        # A step of several seconds held its batch and its pages all through them.
        for number in range(max(int(step.started_at), int(now) - SECONDS), int(now)):
            if not self.seconds or self.seconds[-1].number <= number:
                self._note_load(self._second(number), step)
        second = self._second(now)
        self._note_load(second, step)
        served = second.served
        for sequence, start, end in step.plan:
            tenant = sequence.tenant
            served[tenant if len(served) < _MOST_TENANTS or tenant in served else OTHERS] += (
                end - start
            )
            if sequence.request.inputs:
                second.tokens += end - start
            if end < sequence.length:
                continue
            second.tokens += end < sequence.request.max_length
            if sequence.last_token_at is not None:
                second.gap.add(now - sequence.last_token_at)
                continue
            second.queue.add(queue_time(sequence, now))
            second.first_token.add(now - sequence.arrived_at)
            second.prompt_tokens += sequence.prompt_length
            second.cached_tokens += sequence.cached_tokens
        self._note_pauses(step.started_at)

    def on_guesses(self, sequence: Sequence, guessed: int, kept: int) -> None:
        second = self._second(self.last_step_at)
        second.guessed += guessed
        second.kept += kept
        second.tokens += kept

    def on_finish(self, sequence: Sequence) -> None:
        now = sequence.finished_at or self._engine.clock()
        second = self._second(now)
        second.ended += 1
        if got_no_token(sequence):
            second.queue.add(queue_time(sequence, now))
            second.no_token.add(now - sequence.arrived_at)
        self.ended.append(self.life(sequence))
        self._pauses.pop(sequence, None)
        if isinstance(sequence.error, Overloaded):
            self.last_refusal = now, sequence.error.limit

    def on_refusal(self, request: list[Sequence], error: Overloaded) -> None:
        first = request[0]
        self.refused.add(first.tenant, error, first.id, first.prompt_length)
        if not isinstance(error, KeyLimitReached):
            self.last_refusal = self._engine.clock(), error.limit

    def window(self, now: float) -> list[Second | None]:
        """The whole seconds up to now. The one in progress would show as a fall in every rate."""
        known = {second.number: second for second in list(self.seconds)}
        numbers = range(int(now) - SECONDS, int(now))
        step = self._engine.current_step
        if step and not self._engine.failure:
            # A step that has not ended has yet to be recorded, but it holds its pages.
            unended = Second(0, self._gap_budget(), held=self._held())
            unended.batch.add(len(step.plan))
            known = dict.fromkeys(range(int(step.started_at), int(now)), unended) | known
        return [known.get(number) for number in numbers]

    def life(self, sequence: Sequence) -> Life:
        return Life(
            sequence.id,
            sequence.tenant,
            sequence.prompt_length,
            sequence.reply_length,
            sequence.arrived_at,
            sequence.started_at,
            sequence.first_token_at,
            sequence.finished_at,
            sequence.finish,
            cause_of(sequence.error) if isinstance(sequence.error, Overloaded) else "",
            list(self._pauses.get(sequence, ())),
        )

    def _second(self, now: float) -> Second:
        if not self.seconds or self.seconds[-1].number < int(now):
            self.seconds.append(Second(int(now), self._gap_budget()))
        return self.seconds[-1]

    def _held(self) -> list[int]:
        """The units of the pool that each kind of state takes now."""
        return self._scheduler.cache.held_by_kind()

    def _gap_budget(self) -> float:
        return self._scheduler.budget.itl_budget(decode_work(list(self._scheduler.running)))

    def _note_load(self, second: Second, step: Step) -> None:
        second.batch.add(len(step.plan))
        if step.held_pages > sum(second.held):
            second.held = self._held()

    def _note_pauses(self, now: float) -> None:
        for sequence in self._scheduler.preempted:
            self._pauses.setdefault(sequence, [])
        for sequence, times in self._pauses.items():
            if len(times) % 2 == (sequence in self._scheduler.running):
                times.append(now)
                if len(times) > 2 * _MOST_PAUSES:
                    del times[:2]
