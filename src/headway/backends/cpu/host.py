"""What this process may use of the machine: instruction set, cores and memory."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from headway.backends.cpu import _native
from headway.backends.cpu.topology import Place, place_threads, read_cores, read_text
from headway.core.errors import OptionError

_ROOT = Path("/")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def instruction_set() -> str:
    available = _native.instruction_sets()
    chosen = os.environ.get("HEADWAY_ISA") or available[0]
    if chosen not in available:
        raise OptionError(f"HEADWAY_ISA is {chosen!r}, but this CPU runs {', '.join(available)}")
    return chosen


def describe(threads: int | None = None) -> str:
    name = re.search(r"model name\s*: (.*)", read_text(_ROOT / "proc/cpuinfo"))
    return f"{threads or default_threads()} cores of {name[1] if name else platform.machine()}"


def measure_limits(threads: int | None = None) -> list[float]:
    """Bytes read a second, then int8 and 16-bit operations a second."""
    return _native.measure_hardware(instruction_set(), places(threads or default_threads()))


def places(threads: int) -> list[_native.Place]:
    affinity = os.environ.get("HEADWAY_AFFINITY") or "on"
    if affinity not in ("on", "off"):
        raise OptionError(f"HEADWAY_AFFINITY is {affinity!r}, but must be on or off")
    chosen = place_threads(threads, read_cores(_ROOT)) if affinity == "on" else [Place()] * threads
    return [_native.Place(*place) for place in chosen]


def default_threads(root: Path = _ROOT) -> int:
    """One for each physical core, within the container's CPU quota."""
    cores = len(read_cores(root))
    for folder in _cgroup_folders(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            # Rounded down: threads beyond the quota get the whole process throttled mid-step.
            cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def available_memory(root: Path = _ROOT) -> int:
    """What can be taken before the machine runs out, or a cgroup is throttled or killed."""
    available = int(psutil.virtual_memory().available)
    for folder in _cgroup_folders(root, "memory"):
        if limits := [limit for name in _MEMORY_LIMITS for limit in _numbers(folder / name)]:
            available = min(available, max(0, min(limits) - _memory_in_use(folder)))
    return available


def _memory_in_use(group: Path) -> int:
    """By all of a cgroup's processes, less the cached files that the kernel can drop."""
    usage = _numbers(group / "memory.current") + _numbers(group / "memory.usage_in_bytes")
    if not usage:
        return int(psutil.Process().memory_info().rss)
    counts = dict(re.findall(r"^(\w+) (\d+)$", read_text(group / "memory.stat"), re.MULTILINE))
    # Version 1 counts the groups below this one only in its totals.
    cached = sum(
        int(counts.get(f"total_{name}", counts.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )
    return max(0, usage[0] - cached)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in either version of cgroups."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            for each in (path, *path.parents):
                yield root / "sys/fs/cgroup" / controllers / each


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in read_text(file).split() if word.isdigit()]
