"""Core sets on other people's processors, from the files in which Linux describes them."""

import os

import psutil
import pytest

from placement.envs.executors.backends import kind_of
from placement.envs.executors.cores import check_cores, core_sets, mask_of, thread_count
from placement.envs.hardware import topology
from placement.envs.problem.cluster import Device


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine from each CPU's physical core, and gives its devices by name."""

    def make(cores, nodes=None, files=(), allowed=None):
        files = dict(files)
        for cpu, core in enumerate(cores):
            siblings = ",".join(str(other) for other in range(len(cores)) if cores[other] == core)
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
            files[f"sys/devices/system/cpu/cpu{cpu}/node{nodes[cpu] if nodes else 0}/cpulist"] = ""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        if cores:
            monkeypatch.setattr(
                os, "sched_getaffinity", lambda _: allowed or range(len(cores)), raising=False
            )
            monkeypatch.setattr(os, "sched_setaffinity", None, raising=False)
        return {name: Device(name, backend="openvino", target="CPU", cores=c) for name, c in core_sets()}

    def forget():
        topology.cpu_quota.cache_clear()
        topology._linux_cores.cache_clear()

    monkeypatch.setattr(topology, "ROOT", tmp_path)
    forget()
    yield make
    forget()


def cores_of(devices):
    return {name: device.cores for name, device in devices.items()}


def test_hyper_threads_stay_together_and_get_one_thread(machine):
    devices = machine([0, 1, 0, 1])
    assert cores_of(devices) == {"cpu": (0, 1, 2, 3), "core0": (0, 2), "core1": (1, 3)}
    assert [thread_count(device) for device in devices.values()] == [None, 1, 1]
    assert kind_of(devices["core0"]) == kind_of(devices["core1"]) != kind_of(devices["cpu"])


def test_halves_follow_numa_nodes_whose_cpus_are_interleaved(machine):
    devices = machine(range(8), nodes=[0, 1] * 4)
    assert (devices["half0"].cores, devices["half1"].cores) == ((0, 2, 4, 6), (1, 3, 5, 7))
    across = Device("across", backend="openvino", target="CPU", cores=(0, 1, 2, 3))
    assert kind_of(devices["half0"]) == kind_of(devices["half1"]) != kind_of(across)


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "4-6,7"},
        {
            f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": capacity
            for cpu, capacity in enumerate([1024, 1024, 1005, 1005, 400, 400, 400, 400])
        },
    ],
    ids=["intel", "arm"],
)
def test_performance_and_efficiency_cores_are_profiled_apart(machine, files):
    devices = machine(range(8), files=files)
    assert cores_of(devices) == {"cpu": tuple(range(8)), "pcores": (0, 1, 2, 3), "ecores": (4, 5, 6, 7)}
    assert kind_of(devices["pcores"]) != kind_of(devices["ecores"])


def test_cores_are_numbered_within_the_affinity_mask(machine):
    devices = machine(range(8), allowed={2, 5})
    assert (devices["core1"].cores, mask_of(devices["core1"])) == ((1,), {5})


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "150000 100000"},
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/cpu.max": "200000 100000",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v2 above", "v1"],
)
def test_a_quota_of_two_on_a_large_host_gives_two_threads_and_no_pinning(machine, files):
    devices = machine(range(16), files=files)
    assert topology.usable_cpus() == 2
    assert {name: thread_count(d) for name, d in devices.items()} == {"cpu": 2, "core0": 1, "core1": 1}
    assert [mask_of(device) for device in devices.values()] == [None] * 3
    every_core = Device("all", cores=tuple(range(16)))
    check_cores(every_core)
    assert thread_count(every_core) == thread_count(Device("unnamed")) == 2


def test_no_quota_is_no_limit(machine):
    stem = "sys/fs/cgroup/cpu/cpu.cfs"
    machine(range(6), files={"proc/self/cgroup": "1:cpu:/", f"{stem}_quota_us": -1, f"{stem}_period_us": 9})
    assert topology.usable_cpus() == 6


def test_windows_counts_physical_cores(machine, monkeypatch):
    for name in ("sched_getaffinity", "sched_setaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 6)
    devices = machine([])
    assert {name: thread_count(d) for name, d in devices.items()} == {"cpu": None, "half0": 3, "half1": 3}
    assert mask_of(devices["half0"]) is None
