"""Sets of CPU cores as devices. Cores are numbered from 0 among those that this process may use."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from placement.envs.executors.runner.cores import pin
from placement.envs.hardware import topology
from placement.envs.hardware.topology import Core
from placement.envs.problem.cluster import Device
from placement.graphs.support.errors import InputError

MAX_SINGLE_CORES = 4  # with more, only two parts are offered: each device multiplies the search


def _has_quota() -> bool:
    return topology.usable_cpus() < len(topology.visible_cpus())


def _can_pin() -> bool:
    """Not under a quota: every container on the host would pin itself to the same first cores."""
    return hasattr(os, "sched_setaffinity") and not _has_quota()


def _usable_cores() -> Sequence[Core]:
    cores = topology.visible_cores()[: topology.usable_cpus()]
    return cores if _can_pin() else [Core(core.threads) for core in cores]  # a thread may land on any kind


def physical_cores() -> list[tuple[int, ...]]:
    """The hyper-threads of each core that can be kept busy."""
    return [core.threads for core in _usable_cores()]


def core_sets() -> Iterator[tuple[str, tuple[int, ...]]]:
    """Names and cores: all of them, two parts, and each one alone if there are few."""

    def joined(cores: Iterable[Core]) -> tuple[int, ...]:
        return tuple(sorted(thread for core in cores for thread in core.threads))

    cores = _usable_cores()
    has_singles = 1 < len(cores) <= MAX_SINGLE_CORES
    yield "cpu", joined(cores)
    parts = _two_parts(cores)
    if min(map(len, parts.values())) > has_singles:  # else a part is empty, or is one of the single cores
        yield from ((name, joined(part)) for name, part in parts.items())
    if has_singles:
        yield from ((f"core{number}", core.threads) for number, core in enumerate(cores))


def _two_parts(cores: Sequence[Core]) -> dict[str, Sequence[Core]]:
    """By kind if there are two; else halves, made of whole NUMA nodes if there are several."""
    efficiency = [core for core in cores if core.is_efficiency]
    if 0 < len(efficiency) < len(cores):
        return {"pcores": [core for core in cores if not core.is_efficiency], "ecores": efficiency}
    nodes = sorted({core.node for core in cores})
    first = [core for core in cores if core.node in nodes[: len(nodes) // 2]] or cores[: len(cores) // 2]
    return {"half0": first, "half1": [core for core in cores if core not in first]}


def check_cores(device: Device) -> None:
    if max(device.cores, default=0) >= (count := len(topology.visible_cpus())):
        raise InputError(
            f"device {device.name!r} names core {max(device.cores)}, and this process may use only "
            f"{count}, numbered from 0; place the model again on this machine"
        )


def _cores_of(device: Device) -> list[Core]:
    named = set(device.cores)
    return [core for core in topology.visible_cores() if not named or named.intersection(core.threads)]


def thread_count(device: Device) -> int | None:
    """One thread for each physical core of the device; None if the runtime may choose for itself."""
    if len(set(device.cores)) in (0, len(topology.visible_cpus())) and not _has_quota():
        return None
    return min(len(_cores_of(device)), topology.usable_cpus())


def core_kind(device: Device) -> tuple[int | None, int, int]:
    """Equal for equally fast sets: the threads, the efficiency cores among them, and the NUMA nodes."""
    cores = _cores_of(device) if _can_pin() else []
    efficiency, nodes = sum(core.is_efficiency for core in cores), {core.node for core in cores}
    return thread_count(device), efficiency, len(nodes)


def mask_of(device: Device) -> set[int] | None:
    """What to pin the device's thread to; None if it may run anywhere, or must not be pinned."""
    if thread_count(device) is None or not _can_pin():
        return None
    numbers = topology.visible_cpus()
    return {numbers[core] for core in device.cores}


@contextmanager
def pinned(device: Device) -> Iterator[None]:
    """Keep the calling thread on the device's cores meanwhile."""
    before = pin(mask_of(device))
    try:
        yield
    finally:
        pin(before)
