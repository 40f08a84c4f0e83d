"""The machine's cores, with their NUMA nodes and speeds, and each thread's place among them."""

import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil

# The best cores of one kind are rated a few percent above the rest.
_ALIKE = 0.85


class Core(NamedTuple):
    cpus: tuple[int, ...]
    """Its hardware threads that this process may use."""
    node: int = 0
    speed: float = 1.0
    """The fastest kind of core has 1."""


class Place(NamedTuple):
    cpus: tuple[int, ...] = ()
    """Where the thread may run. Empty for anywhere."""
    node: int = 0
    speed: float = 1.0
    pinned: bool = False
    """The CPUs are those of one core, which has room for the thread."""


def read_cores(root: Path) -> list[Core]:
    """Those that this process may use, from Linux's description. Other systems give a count."""
    if not hasattr(os, "sched_getaffinity"):
        return [Core(())] * (psutil.cpu_count(logical=False) or 1)
    system = root / "sys/devices/system"
    siblings: dict[str, list[int]] = defaultdict(list)
    for cpu in sorted(os.sched_getaffinity(0)):
        listed = read_text(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings[listed or f"only {cpu}"].append(cpu)
    nodes = {
        cpu: int(file.parent.name.removeprefix("node"))
        for file in system.glob("node/node[0-9]*/cpulist")
        for cpu in _parse_list(read_text(file))
    }
    speeds = _read_speeds(root, [cpus[0] for cpus in siblings.values()])
    return [
        Core(tuple(cpus), nodes.get(cpus[0], 0), speed)
        for cpus, speed in zip(siblings.values(), speeds, strict=True)
    ]


def place_threads(threads: int, cores: list[Core]) -> list[Place]:
    """Node by node, the fastest first.

    Threads are pinned only if they take every core. Fewer leave the system free to put them on its
    fastest idle cores, away from other processes, and are only spread over the nodes.
    """
    if threads > 1 and len(cores) <= threads <= sum(len(core.cpus) for core in cores):
        places = _pin(threads, cores)
    else:
        places = _spread(threads, cores)
    return sorted(places, key=lambda place: (place.node, -place.speed))


def read_text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _pin(threads: int, cores: list[Core]) -> list[Place]:
    seats = [(turn, core) for core in cores for turn in range(len(core.cpus))]
    taken = [core for _, core in sorted(seats)[:threads]]
    sharing = Counter(taken)
    speeds = _relative([core.speed / sharing[core] for core in taken])
    return [
        Place(core.cpus, core.node, speed, pinned=True)
        for core, speed in zip(taken, speeds, strict=True)
    ]


def _spread(threads: int, cores: list[Core]) -> list[Place]:
    cpus: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for core in cores:
        cpus[core.node] += core.cpus
    if threads == 1 or len(cpus) == 1:
        return [Place()] * threads
    nodes = sorted(core.node for core in cores)
    chosen = [nodes[thread * len(nodes) // threads] for thread in range(threads)]
    return [Place(tuple(sorted(cpus[node])), node) for node in chosen]


def _read_speeds(root: Path, cpus: list[int]) -> list[float]:
    """From the first rating that tells kinds of core apart."""
    ratings = ["cpu_capacity", "cpufreq/cpuinfo_max_freq"]
    # AMD uses this one to rank cores of one kind, in steps that say nothing of their speed.
    if "GenuineIntel" in read_text(root / "proc/cpuinfo"):
        ratings.insert(1, "acpi_cppc/highest_perf")
    for rating in ratings:
        texts = [read_text(root / f"sys/devices/system/cpu/cpu{cpu}/{rating}") for cpu in cpus]
        values = [float(text) if text.strip().isdigit() else 0.0 for text in texts]
        if all(values) and min(speeds := _relative(values)) < 1:
            return speeds
    return [1.0] * len(cpus)


def _relative(values: list[float]) -> list[float]:
    shares = [value / max(values) for value in values]
    return [1.0 if share >= _ALIKE else max(0.01, round(share, 2)) for share in shares]


def _parse_list(text: str) -> list[int]:
    """Linux writes sets of CPUs like `0-3,8`."""
    ranges = [part.split("-") for part in text.replace(",", " ").split()]
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]
