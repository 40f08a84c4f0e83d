"""The flags and the fewest replicas at which a load meets its budgets."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from headway.config.options import Options, calibrated_options
from headway.core.errors import Limit
from headway.planner.demand import demand_of
from headway.planner.search import Found, fewest, find_capacity, other_flags, tune
from headway.planner.traffic import Load, Traffic
from headway.planner.trials import Candidate, Outlook, Trial, Trials
from headway.scheduler.capacity import Batch, Demand, estimate_capacity, largest_batch
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import CostModel
from headway.simulator.machine import Machine
from headway.workloads.capacity import Sweep

_EFFORT = 0.6
# Of an ordinary trial's: for the ends of an interval, and for the deployment itself.
_SHORT, _LONG = 0.5, 3
# In a large fleet, one replica is well within the error of a trial.
_FLEET_PRECISION = 0.02
_CAUTIOUS = Outlook(caution=1)


class Interval(NamedTuple):
    low: float = 0
    middle: float = 0
    high: float = 0


_NO_LOAD = Interval()


class Deployment(NamedTuple):
    replicas: int
    trial: Trial
    fewest: int = 0
    """That might do, on a machine at the fast end of its range and with luck."""
    most: int | None = None
    """That it might take, at the slow end. None if no number would then do."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: Options
    """What to serve with."""
    batch: Batch
    binding: Limit
    queue: int
    latencies: dict[int, float]
    """A decode step's milliseconds, at sizes on both sides of the batch's."""
    reply_tokens: float
    queue_within_budget: int | None = None
    rate: Interval = _NO_LOAD
    """Of one replica by itself, as `users` is."""
    users: Interval = _NO_LOAD
    typical: Sweep | None = None
    wanted: Load | None = None
    deployment: Deployment | None = None
    were_trials_too_short: bool = False


def serving_options(machine: Machine, options: Options) -> Options:
    """With the flags that start the very server that is simulated."""
    if machine.profile:
        return replace(options, **calibrated_options(machine.profile))
    # Left to itself, a server on a CPU takes only a quarter of the memory.
    if machine.pool_bytes and not machine.is_gpu and not options.kv_cache_size:
        return replace(options, kv_cache_size=f"{max(1, machine.pool_bytes // 2**20)}MiB")
    return options


class Planner:
    def __init__(
        self,
        machine: Machine,
        traffic: Traffic,
        effort: float = 1,
        on_progress: Callable[[str], None] = lambda stage: None,
    ) -> None:
        """`effort` scales the length of every trial."""
        self._machine, self._traffic = machine, traffic
        self._stage = "Finding a replica's capacity"
        self.trials = Trials(machine, traffic, effort * _EFFORT, lambda: on_progress(self._stage))
        self._slow = Outlook(1 + machine.speed_spread, caution=1)
        self._fast = Outlook(1 - machine.speed_spread, caution=-1)
        # The wider an interval, the less its ends need be exact.
        self._end_precision = 0.05 + machine.speed_spread / 3
        self._searched: dict[Options, tuple[Found, Options, Found]] = {}

    def capacity(self, options: Options) -> Found:
        """Of one replica with these flags. It has no trials if not even one request fits."""
        terms = self._formula_terms(options)
        if not largest_batch(*terms).size:
            return Found(0, 0, {})
        return find_capacity(self.trials, options, estimate_capacity(*terms).rate)

    def explain(self, options: Options, found: Found) -> Plan:
        """What the formulas say of these flags, given the hit rate that the search saw."""
        terms = config, cost, demand = self._formula_terms(options, found.trials.get(found.good))
        batch = largest_batch(*terms)
        sizes = {2**power for power in range((2 * batch.size).bit_length() + 1)} | {batch.size}
        return Plan(
            options=options,
            batch=batch,
            binding=estimate_capacity(*terms).binding if batch.size else batch.binding,
            queue=config.max_queue,
            latencies={n: 1000 * cost.predict(demand.streams(n)) for n in sorted(sizes) if n},
            reply_tokens=demand.reply,
        )

    def plan(self, given: Options, wanted: Load | None = None) -> Plan:
        given = serving_options(self._machine, given)
        if given not in self._searched:
            self._searched[given] = self._search_flags(given)
        as_given, options, found = self._searched[given]
        if not as_given.trials:
            return replace(self.explain(given, as_given), wanted=wanted)

        self._stage = "Counting replicas"
        deployment = self._deploy(options, found, wanted) if wanted else None
        if wanted and options != given and self._does_better(given, deployment, wanted):
            options, found = given, as_given
            deployment = self._deploy(options, found, wanted)

        self._stage = "Finding the intervals"
        rate, users = self._intervals(options, found)
        if wanted and deployment:
            deployment = self._with_interval(deployment, options, wanted)
        budget = options.ttft_budget_ms
        return replace(
            self.explain(options, found),
            queue_within_budget=math.floor(found.good * budget / 1000) if budget else None,
            rate=rate,
            users=users,
            typical=found.sweep,
            wanted=wanted,
            deployment=deployment,
            were_trials_too_short=self.trials.were_too_short,
        )

    def _search_flags(self, given: Options) -> tuple[Found, Options, Found]:
        """The capacity with the flags as given, then the best flags and their capacity."""
        as_given = self.capacity(given)
        if not as_given.trials:
            return as_given, given, as_given
        self._stage = "Trying other flags"
        others = other_flags(given, *self._formula_terms(given))
        return as_given, *tune(self.trials, given, as_given, others)

    def _formula_terms(
        self, options: Options, trial: Trial | None = None
    ) -> tuple[SchedulerConfig, CostModel, Demand]:
        config = self.trials.config(options)
        hit_rate = trial.report.cache_hit_rate if trial else None
        demand = demand_of(self._traffic.large_sample, config, hit_rate)
        return config, self._machine.make_cost(), demand

    def _users(self, found: Found, rate: float) -> float:
        """By Little's law."""
        trial = found.trials.get(found.good)
        return rate * (trial.request_seconds + self._traffic.think_time) if trial else 0

    def _intervals(self, options: Options, found: Found) -> tuple[Interval, Interval]:
        def end(outlook: Outlook) -> Found:
            start = (found.good or found.bad) / outlook.slowness / 1.07**outlook.caution
            return find_capacity(self.trials, options, start, outlook, self._end_precision, _SHORT)

        slow, fast = end(self._slow), end(self._fast)
        rate = Interval(min(slow.good, found.good), found.good, max(fast.good, found.good))
        users = [self._users(found, each) for each in rate]
        users += self._users(slow, rate.low), self._users(fast, rate.high)
        return rate, Interval(min(users), users[1], max(users))

    def _deploy(self, options: Options, found: Found, wanted: Load) -> Deployment | None:
        tried: dict[int, Trial] = {}

        def holds(count: int) -> bool:
            tried[count] = self.trials.run(Candidate(options, count), wanted, _CAUTIOUS, _LONG)
            return tried[count].held

        each = found.good if wanted.rate else self._users(found, found.good)
        alone = (wanted.rate or wanted.users or 0) / each if each else 2
        # Replicas that share a load do better than one alone, so the search starts low.
        start, most = math.ceil(0.85 * alone), _most_replicas(wanted, alone)
        _, count = fewest(holds, start, most, precision=_FLEET_PRECISION)
        return Deployment(count, tried[count]) if count else None

    def _does_better(self, given: Options, tuned: Deployment | None, wanted: Load) -> bool:
        """Whether the flags as given beat the tuned ones, in the deployment itself."""
        if not tuned:
            return True
        if tuned.trial.attainment > 0.995:
            return False
        trial = self.trials.run(Candidate(given, tuned.replicas), wanted, _CAUTIOUS, _LONG)
        return trial.held and trial.attainment > tuned.trial.attainment

    def _with_interval(self, deployment: Deployment, options: Options, wanted: Load) -> Deployment:
        replicas = deployment.replicas

        def search(outlook: Outlook, least: int, most: int) -> tuple[int, int | None]:
            def holds(count: int) -> bool:
                return self.trials.run(Candidate(options, count), wanted, outlook, _SHORT).held

            start = round(replicas * outlook.slowness)
            return fewest(holds, start, most, least, self._end_precision)

        lucky = self._fast._replace(may_saturate=True)
        lower = search(lucky, 1, replicas - 1)[0] if replicas > 1 else 1
        most: int | None = replicas
        if self._machine.speed_spread:
            most = search(self._slow, replicas, _most_replicas(wanted, replicas / 2))[1]
        return deployment._replace(fewest=lower, most=most)


def _most_replicas(wanted: Load, expected: float) -> int:
    """Beyond this, more replicas would only stand idle."""
    most = math.ceil(8 * expected) + 8
    return min(wanted.users or most, most)
