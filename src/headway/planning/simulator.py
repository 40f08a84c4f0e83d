"""Replays a workload through simulated replicas, on a virtual clock."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from headway.planning.machine import Machine
from headway.planning.occupancy import Occupancy
from headway.planning.replica import Replica
from headway.planning.report import Timing
from headway.planning.workloads.workload import Workload
from headway.scheduler.config import SchedulerConfig


class Simulation(NamedTuple):
    timings: list[Timing]
    occupancy: Occupancy


def simulate(
    workload: Workload,
    machine: Machine,
    config: SchedulerConfig,
    replicas: int = 1,
    on_done: Callable[[], None] = lambda: None,
) -> Simulation:
    """Each request goes to the replica that has the fewest."""
    unsent, closed = deque(workload.requests), workload.concurrency
    timings: list[Timing] = []
    arrivals: list[tuple[float, int]] = []
    step_ends: list[tuple[float, int]] = []

    def send(at: float) -> None:
        heapq.heappush(arrivals, (at + machine.request_seconds, len(timings)))
        timings.append(Timing(unsent.popleft(), at))

    def on_end(now: float) -> None:
        on_done()
        if closed and unsent:
            send(now)

    def soonest(events: list[tuple[float, int]]) -> float:
        return events[0][0] if events else math.inf

    occupancy = Occupancy(config)
    servers = [Replica(config, machine, occupancy, on_end) for _ in range(replicas)]
    for _ in range(min(closed or len(unsent), len(unsent))):
        send(0.0 if closed else unsent[0].at)
    # A replica that is about to plan a step has an event too, so it sees all who arrive with it.
    awake: set[int] = set()
    while arrivals or step_ends:
        if soonest(arrivals) <= soonest(step_ends):
            now, number = heapq.heappop(arrivals)
            index = min(range(replicas), key=lambda i: servers[i].scheduler.live)
            servers[index].now = now
            servers[index].submit(timings[number], number)
            if index not in awake:
                awake.add(index)
                heapq.heappush(step_ends, (now, index))
            continue
        now, index = heapq.heappop(step_ends)
        server = servers[index]
        server.now = now
        if server.busy:
            server.end_step()
            server.coast(min(soonest(arrivals), soonest(step_ends) if closed else math.inf))
            heapq.heappush(step_ends, (server.now, index))
        elif (ends_at := server.begin_step()) is not None:
            heapq.heappush(step_ends, (ends_at, index))
        else:
            awake.remove(index)
    return Simulation(timings, occupancy)
