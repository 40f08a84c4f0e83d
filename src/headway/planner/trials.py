"""Simulates candidates, each for as long as the search can afford, and says whether they hold."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from headway.config.options import Options
from headway.planner.demand import demand_of
from headway.planner.traffic import Load, Traffic
from headway.scheduler.capacity import ATTAINMENT
from headway.scheduler.config import SchedulerConfig
from headway.simulator.machine import Machine
from headway.simulator.simulator import Simulator
from headway.workloads.report import Outcome, Report, Targets, Timing, summarise
from headway.workloads.workload import Workload

_PILOT_REQUESTS, _FEWEST_REQUESTS, _USUAL_REQUESTS, _MOST_REQUESTS = 16, 32, 128, 2048
_REQUESTS_FOR_EACH_USER, _REQUESTS_FOR_EACH_RUNNING = 3, 6
# A trial may cost this many times its share, if that is what reaching a steady state takes.
_OVERDRAFT = 3
# Once a search has cost this many trials' effort, its further trials get ever shorter.
_USUAL_TRIALS = 16
# Times the root of a trial's length. Misses come in clusters, so the binomial 0.3 is too low.
_ATTAINMENT_ERROR = 0.5
# Pages are made larger for speed while one is under this share of a prompt's new tokens.
_PAGE_SHARE = 1 / 16
# With more than this share of its requests unanswered or refused, a run may be falling behind.
_BACKLOG_SHARE = 0.04
# A queue is long once it takes this share of a request's time.
_QUEUE_SHARE = 0.2
# The fewest requests for each user of a saturated server: one to start, one to count, one to end.
_SATURATED_ROUNDS = 3
# Two tests that differ by the first factor in their users foretell one fuller by the second.
_LEAST_SPREAD, _REACH = 1.25, 1.6


class Outlook(NamedTuple):
    slowness: float = 1.0
    caution: int = 0
    """1 counts a short run's chance error against the candidate, and -1 in its favour."""
    may_saturate: bool = False
    """Past saturation a server refuses the excess, and may still answer enough."""


NOMINAL = Outlook()


class Candidate(NamedTuple):
    options: Options
    replicas: int = 1


class Trial(NamedTuple):
    held: bool
    report: Report

    @property
    def attainment(self) -> float:
        return self.report.attainment_of_stayers

    @property
    def request_seconds(self) -> float:
        return (self.report.e2e_ms.mean or 0) / 1000


class _Servers(NamedTuple):
    machine: Machine
    config: SchedulerConfig
    replicas: int
    targets: Targets


class _Run(NamedTuple):
    sent: list[Timing]
    counted: list[Timing]
    """Those after the warm-up that have ended."""
    effort: float
    """For each request."""


class _Saturation(NamedTuple):
    config: SchedulerConfig
    replicas: int
    users: float
    rate: float
    """These two are of one replica, at the machine's usual speed."""
    is_full: bool
    """Requests were queueing, so more of them would not have raised the rate."""


class Trials:
    def __init__(
        self, machine: Machine, traffic: Traffic, effort: float, on_trial: Callable[[], None]
    ) -> None:
        """`effort` is about the seconds of one core that a trial should take.

        It is counted from the work simulated and not from a clock, so plans can be repeated.
        """
        self.in_flight = 0.0
        """On one replica, near its capacity."""
        self.were_too_short = False
        self._machine, self._traffic = machine, traffic
        self._effort, self._on_trial = effort, on_trial
        self._request_effort = self._spent = self._new_tokens = 0.0
        self._saturations: list[_Saturation] = []
        self._configs: dict[Options, SchedulerConfig] = {}

    def config(self, options: Options) -> SchedulerConfig:
        if options not in self._configs:
            self._configs[options] = self._machine.limits(options, self._traffic.large_sample)
        return self._configs[options]

    def run(
        self,
        candidate: Candidate,
        load: Load,
        outlook: Outlook = NOMINAL,
        length: float = 1,
        to_the_end: bool = False,
    ) -> Trial:
        """It stops once too many have missed. One that is run `to_the_end` is for its report."""
        traffic, options = self._traffic, candidate.options
        servers = _Servers(
            self._machine.slowed(outlook.slowness),
            self._with_larger_pages(self.config(options)),
            candidate.replicas,
            Targets(options.ttft_budget_ms, options.itl_budget_ms),
        )
        if not self._request_effort:
            pilot = traffic.sample(_PILOT_REQUESTS, load)
            self._request_effort = _simulate(servers, pilot).effort
        replicas, load, count = self._scale(candidate.replicas, load, length)
        servers = servers._replace(replicas=replicas)
        self.were_too_short |= length >= 1 and count < traffic.settling(load)

        error = outlook.caution / math.sqrt(count)
        rate, load = load.rate, load._replace(rate=load.rate and load.rate * (1 + error))
        wanted = ATTAINMENT + _ATTAINMENT_ERROR * error
        warm_up = max(count // 10, min(count // 3, traffic.settling(load) // 2))
        allowed = math.inf if to_the_end else (1 - wanted) * (count - warm_up)
        # The last of each user's requests only keep up the load.
        workload = traffic.sample(count + (load.users or 0), load)
        run = _simulate(servers, workload, range(warm_up, count), allowed)
        report = summarise(run.counted, servers.targets)
        held = report.sent == count - warm_up and report.attainment_of_stayers >= wanted - 1e-9
        if rate:
            needed = rate * (ATTAINMENT if outlook.may_saturate and options.ttft_budget_ms else 1)
            held = held and (to_the_end or self._keeps_up(servers, outlook, workload, run, needed))
        elif options.ttft_budget_ms is None:
            held = held and (report.queue_ms.mean or 0) <= _QUEUE_SHARE * (report.e2e_ms.mean or 0)
        self._request_effort = run.effort
        self._spent += run.effort * (warm_up + len(run.counted))
        self._on_trial()
        return Trial(held, report)

    def _keeps_up(
        self, servers: _Servers, outlook: Outlook, workload: Workload, run: _Run, rate: float
    ) -> bool:
        """A short run absorbs a rate that could not last, so a busy one is put to a test.

        The servers must answer at `rate` while they are kept fuller than they were.
        """
        end, replicas = run.sent[-1].sent, servers.replicas
        backlog = sum(timing.ended > end for timing in run.sent)
        refused = sum(timing.outcome is Outcome.REJECTED for timing in run.sent)
        if backlog + refused <= _BACKLOG_SHARE * len(run.sent):
            return True
        needed = rate * outlook.slowness / replicas
        # An earlier test may settle it, since more replicas do no worse than fewer.
        for known in (each for each in self._saturations if each.config == servers.config):
            if known.replicas <= replicas and known.rate >= needed:
                return True
            if known.replicas >= replicas and known.is_full and known.rate < needed:
                return False
        in_flight = sum(timing.ended - timing.sent for timing in run.sent) / end
        users = math.ceil(1.5 * max(backlog, min(in_flight, len(run.sent)))) + replicas
        # As in a trial, a fleet that costs too much to fill is judged by a part of it.
        affordable = _OVERDRAFT * self._effort / run.effort / _SATURATED_ROUNDS
        part = max(1, min(replicas, math.floor(replicas * affordable / users)))
        users, replicas = math.ceil(users * part / replicas), part
        servers = servers._replace(replicas=part)
        most = math.ceil(1.2 * servers.config.slots * replicas)
        while True:
            is_dear = users > affordable or self._spent > _USUAL_TRIALS * self._effort
            if is_dear and (foreseen := self._foreseen_rate(servers.config)):
                return foreseen >= needed
            measured, queued = self._saturate(servers, workload, min(users, most))
            is_full = users >= most or queued > _QUEUE_SHARE
            each = measured * outlook.slowness / replicas
            tested = _Saturation(
                servers.config, replicas, min(users, most) / replicas, each, is_full
            )
            self._saturations.append(tested)
            if each >= needed or is_full:
                return each >= needed
            users = math.ceil(users * (_REACH if is_dear else 3))

    def _foreseen_rate(self, config: SchedulerConfig) -> float | None:
        """Of a replica that is somewhat fuller than in any test so far, if two tests can tell.

        A request's time grows about linearly with the number of users.
        """
        tests = sorted(
            (test.users, test.rate) for test in self._saturations if test.config == config
        )
        if not tests or tests[-1][0] < _LEAST_SPREAD * tests[0][0]:
            return None
        (few, slow), (many, fast) = tests[0], tests[-1]
        seconds_a_user = max(0, many / fast - few / slow) / (many - few)
        users = max(many, min(_REACH * many, config.slots))
        return users / (many / fast + seconds_a_user * (users - many))

    def _saturate(self, servers: _Servers, workload: Workload, users: int) -> tuple[float, float]:
        """The rate with this many requests always there, and the share of their time in a queue."""
        count = users * max(_SATURATED_ROUNDS, len(workload.requests) // (2 * users))
        kept_full = replace(workload.excerpt(count, workload.seed), concurrency=users)
        patient = replace(servers.config, ttft_budget=None, max_queue=2**30, queue_timeout=None)
        run = _simulate(servers._replace(config=patient), kept_full)
        self._spent += run.effort * count
        # By Little's law, without the first round and the last, which are not steady.
        steady = run.sent[users:-users]
        seconds = fmean(timing.ended - timing.sent for timing in steady)
        queued = fmean((timing.started or timing.sent) - timing.sent for timing in steady)
        return users / seconds, queued / seconds

    def _with_larger_pages(self, config: SchedulerConfig) -> SchedulerConfig:
        """Most of a simulation of long prompts goes on their pages. This errs towards misses."""
        footprint, size = self._machine.footprint, config.block_size
        if not self._new_tokens:
            self._new_tokens = demand_of(self._traffic.large_sample, config, None).prompt
        pool = config.pages * footprint.unit(size)
        while 2 * size <= _PAGE_SHARE * self._new_tokens:
            size *= 2
            costs, pages = footprint.costs(size), pool // footprint.unit(size)
            if costs.of(config.max_model_len, size) <= pages:
                config = replace(config, block_size=size, costs=costs, pages=pages)
        return config

    def _scale(self, whole: int, load: Load, length: float) -> tuple[int, Load, int]:
        """The replicas, the load and the number of requests that a trial can afford."""
        thrift = min(1, _USUAL_TRIALS * self._effort / max(self._spent, 1e-9)) ** 3
        affordable = max(length * thrift, length // 2) * self._effort / self._request_effort
        # A large fleet is judged by a part of it, under that part of the load.
        most = max(min(_OVERDRAFT * affordable, 2 * _MOST_REQUESTS), _USUAL_REQUESTS)
        replicas, part = whole, load
        while replicas > 1 and self._needed(part, replicas) > most:
            replicas = replicas * 3 // 4
            part = load.times(replicas / whole)
        count = _trial_length(affordable, self._needed(part, replicas))
        if part.users and count < 2 * part.users and self._traffic.think_time:
            # So many users send much as if they did not wait for replies.
            part = Load(part.users / self._traffic.think_time)
        return replicas, part, max(count, 2 * (part.users or 0))

    def _needed(self, load: Load, replicas: int) -> float:
        """Requests for a steady state."""
        return max(
            _USUAL_REQUESTS,
            2 * self._traffic.settling(load),
            _REQUESTS_FOR_EACH_USER * (load.users or 0),
            _REQUESTS_FOR_EACH_RUNNING * max(2, self.in_flight) * replicas,
        )


def _trial_length(affordable: float, needed: float) -> int:
    count = max(min(affordable, _MOST_REQUESTS), min(needed, _OVERDRAFT * affordable))
    # There are few lengths, so that candidates mostly meet the very same requests.
    return round(math.sqrt(2) ** round(2 * math.log2(max(count, _FEWEST_REQUESTS))))


def _simulate(
    servers: _Servers,
    workload: Workload,
    counting: range | None = None,
    allowed_misses: float = math.inf,
) -> _Run:
    """It skips the requests before `counting`, and stops once that many others have ended."""
    machine, config, replicas, targets = servers
    simulator = Simulator(workload, machine, config, replicas)
    counted, misses, prompts = [], 0, []
    counting = counting or range(len(workload.requests))
    for timing in simulator.run():
        prompts.append(timing.request.prompt)
        if timing.number >= counting.start:
            counted.append(timing)
            misses += timing.outcome is not Outcome.CANCELLED and not targets.met_by(timing)
            if misses > allowed_misses + 1e-9 or len(counted) == len(counting):
                break
    # Seconds for each step, each of its sequences, each page and each request.
    batches, pages = simulator.occupancy.batches_taken, sum(prompts) / config.block_size
    stepping = (150e-6 * len(batches) + 15e-6 * sum(batches)) * (3 if machine.guessing else 1)
    return _Run(simulator.timings, counted, (stepping + 6e-6 * pages) / len(prompts) + 300e-6)
