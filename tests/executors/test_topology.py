"""Cores and the places of threads, on recorded machines and on some that are made up."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from headway.backends.cpu import host
from headway.backends.cpu.topology import Core, Place, place_threads, read_cores
from headway.core.errors import OptionError

MACHINES = Path(__file__).parent / "machines"
CPU = "sys/devices/system/cpu/cpu"


@pytest.fixture
def cores_of(tmp_path, monkeypatch):
    def read(lines, allowed=None):
        files = defaultdict(str)
        for line in lines:
            name, text = line.split(":", 1)
            files[name] += f"{text}\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        every = {int(cpu) for cpu in re.findall(rf"{CPU}(\d+)", " ".join(files))}
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed or every, raising=False)
        return read_cores(tmp_path)

    return read


def recorded(name):
    return (MACHINES / f"{name}.txt").read_text().splitlines()


def made_up(rating, values):
    return [f"{CPU}{cpu}/{rating}:{value}" for cpu, value in enumerate(values)]


def test_efficiency_cores_are_slower_and_the_best_performance_cores_are_not_faster(cores_of):
    cores = cores_of(recorded("core-i7-1370p"))
    fast = [Core((cpu, cpu + 1)) for cpu in range(0, 12, 2)]
    assert cores == fast + [Core((cpu,), speed=0.58) for cpu in range(12, 20)]
    assert place_threads(14, cores) == [Place(*core, pinned=True) for core in cores]


def test_two_threads_on_a_performance_core_are_each_like_an_efficiency_core(cores_of):
    places = place_threads(20, cores_of(recorded("core-i7-1370p")))
    assert Counter(len(place.cpus) for place in places) == {2: 12, 1: 8}
    assert {place.speed for place in places} == {1}


def test_efficiency_cores_alone_are_all_alike(cores_of):
    cores = cores_of(recorded("core-i7-1370p"), allowed={12, 13, 19})
    assert cores == [Core((12,)), Core((13,)), Core((19,))]


def test_each_socket_is_a_node(cores_of):
    places = place_threads(16, cores_of(recorded("xeon-4108-two-sockets")))
    assert places == [Place((cpu, cpu + 16), cpu // 8, pinned=True) for cpu in range(16)]


@pytest.mark.parametrize("threads", [6, 64])
def test_threads_that_do_not_match_the_cores_keep_only_to_a_node(cores_of, threads):
    places = place_threads(threads, cores_of(recorded("xeon-4108-two-sockets")))
    first = Place((*range(8), *range(16, 24)), 0)
    second = Place((*range(8, 16), *range(24, 32)), 1)
    assert places == [first] * (threads // 2) + [second] * (threads // 2)


def test_threads_stay_within_the_processs_affinity(cores_of):
    cores = cores_of(recorded("xeon-4108-two-sockets"), allowed={9, 10, 25})
    assert cores == [Core((9, 25), 1), Core((10,), 1)]
    assert [place.cpus for place in place_threads(2, cores)] == [(9, 25), (10,)]
    assert place_threads(1, cores) == [Place()]
    assert place_threads(4, cores) == [Place()] * 4


@pytest.mark.parametrize(
    ("machine", "cores_by_node"),
    [
        ("amd-eight-nodes", dict.fromkeys([0, 1, 2, 33, 34, 45, 72, 73], 6)),
        ("gpu-memory-nodes", {0: 4, 8: 4}),
    ],
)
def test_nodes_may_have_any_numbers_or_no_cores(cores_of, machine, cores_by_node):
    cores = cores_of(recorded(machine))
    nodes = [place.node for place in place_threads(len(cores), cores)]
    assert nodes == sorted(nodes)
    assert Counter(nodes) == cores_by_node


def test_a_made_up_arm_machine_starts_from_its_big_cores(cores_of):
    places = place_threads(4, cores_of(made_up("cpu_capacity", [410, 410, 1024, 1024])))
    assert [(*place.cpus, place.speed) for place in places] == [(2, 1), (3, 1), (0, 0.4), (1, 0.4)]


@pytest.mark.parametrize(("clocks", "speeds"), [([50, 49], [1, 1]), ([50, 33], [1, 0.66])])
def test_a_made_up_amd_machine_goes_by_its_clocks_and_not_its_ranking(cores_of, clocks, speeds):
    lines = made_up("acpi_cppc/highest_perf", [236, 166]) + made_up("cpu_capacity", [1024] * 2)
    lines += [*made_up("cpufreq/cpuinfo_max_freq", clocks), "proc/cpuinfo:vendor_id : AuthenticAMD"]
    assert [core.speed for core in cores_of(lines)] == speeds


def test_a_system_without_affinity_places_nothing(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    cores = read_cores(tmp_path)
    assert place_threads(len(cores), cores) == [Place()] * len(cores) != []


def test_the_switch_is_checked(monkeypatch):
    monkeypatch.setenv("HEADWAY_AFFINITY", "no")
    with pytest.raises(OptionError, match="on or off"):
        host.places(2)
