"""The real engine and scheduler on a virtual clock, over an executor that audits its pages."""

from collections import defaultdict
from itertools import count

from headway.core.sequence import Sequence, Tenant
from headway.core.step import Copy, Kind, Output
from headway.engine.engine import Engine
from headway.engine.events import Observer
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


class Rig(Observer):
    def __init__(self, **limits):
        self.now = 0.0
        self.config = SchedulerConfig(**DEFAULTS | limits)
        self.scheduler = Scheduler(self.config, LinearCost())
        self.engine = Engine(self.scheduler, self, lambda: self.now)
        self.engine.observers.append(self)
        self.steps = []
        self._pages = defaultdict(dict)
        self._ids = count()

    def on_step(self, step):
        self.steps.append(step)

    def tidy(self, chores):
        for chore in chores:
            if isinstance(chore, Copy):
                self._pages[Kind.SLOT, chore.target] = dict(self._pages[Kind.SLOT, chore.source])
            else:
                self._pages.pop(chore, None)

    def run(self, plan):
        outputs = []
        for chunk in plan:
            self._audit(*chunk)
            drawn = [next_token(chunk.sequence.tokens)] if chunk.draws else []
            outputs += [Output(token, 0.0, []) for token in chunk.targets + drawn]
        self.now += self.scheduler.cost.predict(Work.of(plan))
        return outputs

    def _audit(self, sequence, start, end):
        """Each place stores a digest of its whole prefix, as real keys and states depend on it."""
        size, costs, digest = self.config.block_size, self.config.costs, sequence.cache_salt
        for position, token in enumerate(sequence.tokens[:end]):
            digest, (page, offset), places = hash((digest, token)), divmod(position, size), []
            if costs.full:
                places.append((Kind.FULL, sequence.pages[page], offset))
            if costs.sliding and position > start - costs.window:
                assert page >= sequence.window_start
                in_window = sequence.window_pages[page - sequence.window_start]
                places.append((Kind.WINDOW, in_window, offset))
            if costs.slot and position >= start - 1:
                places.append((Kind.SLOT, sequence.slot, 0))
            if position + 1 in sequence.snapshots:
                places.append((Kind.SLOT, sequence.snapshots[position + 1], 0))
            for kind, number, at in places:
                if position >= start:
                    self._pages[kind, number][at] = digest
                assert self._pages[kind, number][at] == digest, "a page holds another prefix"

    def submit(self, prompt=4, reply=4, user="", n=1, **fields):
        """A prompt is its tokens, or the length of one that shares no prefix."""
        number = next(self._ids)
        tokens = [1000 + number] * prompt if isinstance(prompt, int) else prompt
        fields.setdefault("tenant", Tenant(user=user))
        request = []
        for _ in range(n):
            length = min(len(tokens) + reply, self.config.max_model_len)
            leader = request[0] if request else None
            request.append(Sequence(str(number), list(tokens), length, leader=leader, **fields))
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
