"""This machine's processor: its cores, their kinds and NUMA nodes, and how many a container may use."""

import math
import os
import platform
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
EFFICIENCY_CAPACITY = 0.75  # of the fastest core's; the fast ones differ a little among themselves


class Core(NamedTuple):
    """A physical core."""

    threads: tuple[int, ...]  # its hyper-threads, as positions in `visible_cpus()`
    node: int = 0  # NUMA
    is_efficiency: bool = False


def visible_cpus() -> tuple[int, ...]:
    """The system's numbers of the logical CPUs that this thread may run on."""
    found = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return tuple(sorted(found))


def usable_cpus() -> int:
    """How many threads can run at once. A container sees all of its host's CPUs, whatever its quota."""
    visible = len(visible_cpus())
    return min(visible, cpu_quota() or visible)


@cache
def cpu_quota() -> int | None:
    """The tightest limit, in CPUs, of this process's control group and those above it."""
    limits = []
    for controllers, path in re.findall(r"^\d+:([^:]*):/(.*)$", _read("proc/self/cgroup"), re.MULTILINE):
        for group in (Path(path), *Path(path).parents):
            if not controllers:  # version 2
                limits.append(_read(f"sys/fs/cgroup/{group}/cpu.max").split())
            elif "cpu" in controllers.split(","):
                stem = f"sys/fs/cgroup/cpu/{group}/cpu.cfs"
                limits.append([_read(f"{stem}_quota_us"), _read(f"{stem}_period_us")])
    given = [limit for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit))]
    return min((math.ceil(int(quota) / int(period)) for quota, period in given), default=None)


def available_memory() -> int:
    """The bytes that a new program could take without swapping, within a container's limit."""
    import psutil

    limits = [_read("sys/fs/cgroup/memory.max"), _read("sys/fs/cgroup/memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def visible_cores() -> tuple[Core, ...]:
    cpus = visible_cpus()
    return _linux_cores(cpus) if (ROOT / "sys/devices/system/cpu").is_dir() else _counted_cores(len(cpus))


@cache
def _linux_cores(cpus: tuple[int, ...]) -> tuple[Core, ...]:
    folders = {cpu: f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus}
    capacity = {cpu: int(_read(f"{folder}/cpu_capacity") or 1) for cpu, folder in folders.items()}  # Arm's
    slow = {cpu for cpu in cpus if capacity[cpu] < EFFICIENCY_CAPACITY * max(capacity.values())}
    slow |= _cpu_list("sys/devices/cpu_atom/cpus")  # Intel's
    cores: dict[str, Core] = {}
    for position, (cpu, folder) in enumerate(folders.items()):
        siblings = _read(f"{folder}/topology/thread_siblings_list") or str(cpu)
        node = next((int(link.name[4:]) for link in (ROOT / folder).glob("node[0-9]*")), 0)
        earlier = cores[siblings].threads if siblings in cores else ()
        cores[siblings] = Core((*earlier, position), node, cpu in slow)
    return tuple(cores.values())


def _counted_cores(cpus: int) -> tuple[Core, ...]:
    """Windows and macOS. Nothing is pinned there, so only the number of physical cores matters."""
    import psutil

    count = min(psutil.cpu_count(logical=False) or cpus, cpus)
    return tuple(Core(tuple(range(cpus * n // count, cpus * (n + 1) // count))) for n in range(count))


def processor_name() -> str:
    first = _read("proc/cpuinfo").partition("\n\n")[0]
    facts = dict(re.findall(r"^(model name|cpu family|model|CPU part)\s*: (.*)$", first, re.MULTILINE))
    name = facts.pop("model name", None) or platform.processor()
    return f"{name} {'-'.join([platform.machine(), *facts.values()])}".strip()


def _cpu_list(path: str) -> set[int]:
    """The kernel writes such lists as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _read(path))
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _read(path: str) -> str:
    try:
        return (ROOT / path).read_text().strip()
    except OSError:
        return ""
