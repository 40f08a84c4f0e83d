"""The last two minutes of an engine's life, as counts and times. It never sees any text."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from headway.core.errors import Limit, Overloaded
from headway.core.sequence import Finish, Sequence, Tenant
from headway.engine.engine import Engine
from headway.engine.events import Observer, Step
from headway.scheduler.budget import decode_work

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
    prompt_tokens: int = 0
    cached_tokens: int = 0
    held: list[int] = field(default_factory=lambda: [0, 0, 0])
    """The most units of the pool that each kind of state took."""
    batch: Tally = field(default_factory=Tally)
    queue: Tally = field(default_factory=Tally)
    first_token: Tally = field(default_factory=Tally)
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
    pauses: list[float]
    """The times at which it was preempted and resumed, in turn."""


class History(Observer):
    """The engine's thread writes, and readers copy a container before they walk it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self.seconds: deque[Second] = deque(maxlen=SECONDS + 1)
        self.ended: deque[Life] = deque(maxlen=_MOST_ENDED)
        self.last_refusal: tuple[float, Limit] | None = None
        self._pauses: dict[Sequence, list[float]] = {}

    def on_step(self, step: Step) -> None:
        now = step.ended_at
        second = self._second(now)
        second.batch.add(len(step.plan))
        served = second.served
        for sequence, start, end in step.plan:
            tenant = sequence.tenant
            served[tenant if len(served) < _MOST_TENANTS or tenant in served else OTHERS] += (
                end - start
            )
            if end < len(sequence.tokens):
                continue
            second.tokens += end < sequence.max_length
            if sequence.last_token_at is not None:
                second.gap.add(now - sequence.last_token_at)
                continue
            second.queue.add((sequence.started_at or now) - sequence.arrived_at)
            second.first_token.add(now - sequence.arrived_at)
            second.prompt_tokens += sequence.prompt_length
            second.cached_tokens += sequence.cached_tokens
        if step.held_pages > sum(second.held):
            shelves = self._scheduler.cache.pool.shelves
            second.held = [len(shelf.holders) * shelf.cost for shelf in shelves]
        self._note_pauses(step.started_at)

    def on_finish(self, sequence: Sequence) -> None:
        self.ended.append(self.life(sequence))
        self._pauses.pop(sequence, None)
        if isinstance(sequence.error, Overloaded):
            self.on_refusal([sequence], sequence.error)

    def on_refusal(self, request: list[Sequence], error: Overloaded) -> None:
        self.last_refusal = self._engine.clock(), error.limit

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
            list(self._pauses.get(sequence, ())),
        )

    def _second(self, now: float) -> Second:
        if not self.seconds or self.seconds[-1].number != int(now):
            streams = decode_work(list(self._scheduler.running))
            self.seconds.append(Second(int(now), self._scheduler.budget.itl_budget(streams)))
        return self.seconds[-1]

    def _note_pauses(self, now: float) -> None:
        for sequence in self._scheduler.preempted:
            self._pauses.setdefault(sequence, [])
        for sequence, times in self._pauses.items():
            if len(times) % 2 == (sequence in self._scheduler.running):
                times.append(now)
                if len(times) > 2 * _MOST_PAUSES:
                    del times[:2]
