"""Executors that launch steps, and that check what `AsyncExecutor` promises them."""

from collections import deque
from itertools import accumulate

from headway.core.step import DRAW, PENDING
from tests.support.rig import Rig


class Launching:
    """Puts any executor behind `launch`."""

    def __init__(self, executor):
        self.run_now = executor.run
        self.launched = self.overlapped = self.pending = 0
        self._unread = deque()
        # By slot, the tokens that PENDING may stand for in the next step.
        self._drawn = {}

    def run(self, step):
        return self.launch(step)()

    def launch(self, step):
        assert len(self._unread) < 2, "three steps are unread"
        self.launched += 1
        self.overlapped += len(self._unread)
        self.pending += step.tokens.count(PENDING)
        result = self.run_now(self._filled_in(step))
        self._drawn = dict(self._sole_draws(step, result))

        def wait():
            assert self._unread.popleft() is wait, "results are read out of order"
            return result

        self._unread.append(wait)
        return wait

    def _filled_in(self, step):
        assert not any(PENDING in each.reply for each in step.assignments)
        tokens = list(step.tokens)
        for slot, rows in zip(step.slots, _rows_of_chunks(step), strict=True):
            if PENDING in tokens[rows.start : rows.stop]:
                assert len(rows) == 1
                assert not any(step.guesses)
                assert slot not in [each.slot for each in step.assignments]
                tokens[rows.start] = max(0, self._drawn[slot])
        return step._replace(tokens=tuple(tokens))

    @staticmethod
    def _sole_draws(step, result):
        draws = {
            row: output.token
            for row, target, output in zip(step.output_rows, step.targets, result, strict=True)
            if target == DRAW
        }
        for slot, rows in zip(step.slots, _rows_of_chunks(step), strict=True):
            if [row for row in rows if row in draws] == [rows[-1]]:
                yield slot, draws[rows[-1]]


def _rows_of_chunks(step):
    sizes = [end - start for start, end in zip(step.starts, step.ends, strict=True)]
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


class DeviceRig(Rig):
    """Its device works through a queue while the virtual clock also counts the engine's time."""

    def __init__(self, overlaps=True, engine_seconds=0.0, seconds_of=None, **limits):
        super().__init__(**limits)
        self.engine_seconds, self.busy = engine_seconds, 0.0
        self.launch_seconds = lambda step: 0.0
        self.before_wait = lambda: None
        self.device = Launching(self)
        self.device.run_now = super().run
        if seconds_of:
            self.scheduler.cost.predict = seconds_of
        self._free_at = 0.0
        self.engine.executor = self if overlaps else _Waiting(self)

    def on_step(self, step):
        super().on_step(step)
        self.now += self.engine_seconds

    def run(self, step):
        return self.launch(step)()

    def launch(self, step):
        launched_at = self.now
        read = self.device.launch(step)
        seconds, self.now = self.now - launched_at, launched_at + self.launch_seconds(step)
        self.busy += seconds
        ends_at = self._free_at = max(self.now, max(launched_at, self._free_at) + seconds)

        def wait():
            result = read()
            self.before_wait()
            self.now = max(self.now, ends_at)
            return result

        return wait

    def drain(self):
        self.until(lambda: not self.scheduler.live and not self.engine.current_step)


class _Waiting:
    def __init__(self, executor):
        self.run = executor.run
