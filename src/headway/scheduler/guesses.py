"""Decides how many rows of a step to spend on guesses, and on whose."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from headway.core.sequence import Sequence
from headway.scheduler.budget import decode_work
from headway.scheduler.scheduler import Scheduler

MOST_GUESSES = 8

# Chances and prices are both estimates, so a guess must be worth clearly more than it costs.
_MARGIN = 1.15
# Guesses may slow a tenant who has none by no more than the noise in a step's time.
_FAIR_SHARE = 0.97
# Overlap is a sure gain, so it is given up only for guesses that promise this much more.
_GAIN_OVER_OVERLAP = 1.1

Chances = Mapping[Sequence, list[float]]
"""For each stream, the chance that each guess is right if those before it are."""


class Choice(NamedTuple):
    rate: float
    """The tokens a second that the step is expected to give."""
    counts: Counter[Sequence]


class GuessBudget:
    """The prices of one step, in which each of these streams has a row already."""

    def __init__(
        self, scheduler: Scheduler, streams: Collection[Sequence], pause: float = 0.0
    ) -> None:
        """`pause` is how long guesses would idle a device whose steps could otherwise overlap."""
        self.pause = pause
        self._cost, self._streams = scheduler.cost, streams
        self._work = decode_work(streams)
        self._most_rows = scheduler.config.max_num_batched_tokens - len(streams)
        self._seconds = [self._cost.predict(self._work)]
        self.plain_seconds = self._seconds[0]
        self.limit = scheduler.budget.step_seconds(self._work)

    def least_chance(self) -> float:
        """No guess is worth its row unless it is likelier than this. Under load, none is."""
        sizes = [rows for rows in (1, 2, 4, 8) if rows <= self._most_rows]
        per_row = [(self._predict(rows) / self.plain_seconds - 1) / rows for rows in sizes]
        return _MARGIN * len(self._streams) * min(per_row, default=1)

    def choose(
        self, chances: Chances, spent: float, to_spend: float = 0.0, idle: float = 0.0
    ) -> Choice:
        """The guesses that give the most tokens a second.

        Making them has taken `spent` seconds, and would take `to_spend` more. `idle` seconds have
        gone on work for later steps, and count only towards the latency budget.
        """
        offers = [
            (chance, sequence)
            for sequence, listed in chances.items()
            for chance in accumulate(listed, mul)
        ]
        offers.sort(key=lambda offer: -offer[0])
        streams = Counter(sequence.tenant for sequence in self._streams)
        gains = dict.fromkeys(streams, 0.0)
        tokens, baseline = float(len(self._streams)), self.plain_seconds + spent
        best_rate, best_rows = tokens / (baseline + to_spend), 0
        least_rate = best_rate * (_GAIN_OVER_OVERLAP if self.pause else 1)
        for rows, (chance, sequence) in enumerate(offers[: self._most_rows], 1):
            seconds = self._with_rows(rows) + spent + to_spend + self.pause
            if seconds + idle > self.limit:
                break
            tokens += chance / _MARGIN
            gains[sequence.tenant] += chance
            least_gain = _FAIR_SHARE * seconds / baseline - 1
            is_fair = all(gains[tenant] >= least_gain * streams[tenant] for tenant in streams)
            if is_fair and tokens / seconds > max(best_rate, least_rate):
                best_rate, best_rows = tokens / seconds, rows
        return Choice(best_rate, Counter(sequence for _, sequence in offers[:best_rows]))

    def _with_rows(self, rows: int) -> float:
        """More rows never take less time, whatever noise the cost model has learned."""
        while len(self._seconds) <= rows:
            self._seconds.append(max(self._seconds[-1], self._predict(len(self._seconds))))
        return self._seconds[rows]

    def _predict(self, rows: int) -> float:
        tokens, outputs, context, _ = work = self._work
        more = work._replace(tokens=tokens + rows, outputs=outputs + rows)
        return self._cost.predict(more._replace(pairs=rows * context // tokens))
