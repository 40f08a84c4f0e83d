"""The real engine and scheduler on a virtual clock, over an executor that audits its pages."""

from collections import defaultdict
from itertools import count

from headway.backends.slots import Slots
from headway.core.request import Request, Tenant, pack_tokens
from headway.core.sequence import Sequence, link_choices
from headway.core.step import DRAW, Output, PageCopy
from headway.engine.engine import Engine
from headway.engine.events import Observer
from headway.models.footprint import Kind
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import Work
from headway.scheduler.scheduler import Scheduler

DEFAULTS = {
    "pages": 4096,
    "block_size": 4,
    "max_model_len": 4096,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "max_queue": 1024,
}


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class LinearCost:
    """10 ms a step and 1 ms a token."""

    def predict(self, work):
        return 0.010 + 0.001 * work.tokens

    def observe(self, work, seconds):
        pass


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Rig(Observer):
    def __init__(self, pool=None, clock=None, accounts=None, **limits):
        self.clock = clock or Clock()
        self.config = SchedulerConfig(**DEFAULTS | limits)
        self.scheduler = Scheduler(self.config, LinearCost(), pool, accounts)
        self.engine = Engine(self.scheduler, self, self.clock)
        self.engine.observers.append(self)
        self.steps = []
        self._slots = Slots()
        self._pages = defaultdict(dict)
        self._after_guesses = {}
        self._ids = count()

    @property
    def now(self):
        return self.clock.now

    @now.setter
    def now(self, moment):
        self.clock.now = moment

    def on_step(self, step):
        self.steps.append(step)

    def run(self, step):
        for op in step.page_ops:
            if isinstance(op, PageCopy):
                self._pages[op.group, op.target] = dict(self._pages[op.group, op.source])
            else:
                self._pages.pop(op, None)
        chunks, rows = self._slots.apply(step)
        for chunk in chunks:
            for group in self.scheduler.cache.groups:
                self._audit(chunk, group.number, group.cost)
        self.now += self.scheduler.cost.predict(Work.of(step))
        tokens = [
            next_token(row.slot.tokens[: row.position]) if row.target == DRAW else row.target
            for row in rows
        ]
        return [Output(token, 0.0, []) for token in tokens]

    def _audit(self, chunk, group, cost):
        """Each place stores a digest of its whole prefix, as real keys and states depend on it."""
        table, snapshots = chunk.slot.tables[group], chunk.snapshots.get(group, {})
        holders = self.scheduler.cache.groups[group].pages.holders
        digest = chunk.slot.request.cache_salt
        # As in an executor, guesses reach recurrent state only once the next step starts past them.
        if kept := self._after_guesses.pop((chunk.slot, group), {}).get(chunk.start):
            self._pages[group, table[0]][0] = kept
        for position, token in enumerate(chunk.slot.tokens[: chunk.end]):
            digest, places = hash((digest, token)), []
            if cost.kind is Kind.RECURRENT:
                if position >= chunk.end - chunk.guesses:
                    self._after_guesses.setdefault((chunk.slot, group), {})[position + 1] = digest
                elif position >= chunk.start - 1:
                    places.append((table[0], 0))
                if position + 1 in snapshots:
                    places.append((snapshots[position + 1], 0))
            elif cost.kind is Kind.FULL or position > chunk.start - cost.window:
                index, offset = divmod(position, self.config.block_size)
                places.append((table[index], offset))
            for page, at in places:
                assert page in holders
                if position >= chunk.start:
                    self._pages[group, page][at] = digest
                assert self._pages[group, page][at] == digest, "a page holds another prefix"

    def submit(self, prompt=4, reply=4, user="", n=1, **fields):
        """A prompt is its tokens, or the length of one that shares no prefix."""
        number = next(self._ids)
        tokens = pack_tokens([1000 + number] * prompt if isinstance(prompt, int) else prompt)
        length = min(len(tokens) + reply, self.config.max_model_len)
        fields.setdefault("tenant", Tenant(user=user))
        request = [Sequence(Request(str(number), tokens, length, **fields)) for _ in range(n)]
        link_choices(request)
        self.engine.submit(request)
        return request if n > 1 else request[0]

    def step(self, times=1):
        for _ in range(times):
            self.engine.step()

    def until(self, condition, most=20_000):
        for _ in range(most):
            if condition():
                return
            self.step()
        raise AssertionError(f"still waiting after {most} steps")

    def drain(self):
        self.until(lambda: not self.scheduler.live)
