"""Sets of CPU cores as devices. Cores are numbered from 0 among those that this process may use."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from placement.envs.cluster import Device
from placement.envs.threads import core_count
from placement.graphs.errors import InputError

MAX_SINGLE_CORES = 4  # with more, only halves are offered: each device multiplies the search


def _system_numbers() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(core_count()))


def physical_cores() -> list[tuple[int, ...]]:
    """The usable cores, with hyper-threads of one physical core together where the system tells."""
    groups: dict[str, list[int]] = {}
    for core, number in enumerate(_system_numbers()):
        try:
            siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list").read_text()
        except OSError:
            siblings = str(number)
        groups.setdefault(siblings, []).append(core)
    return [tuple(group) for group in groups.values()]


def core_sets() -> Iterator[tuple[str, tuple[int, ...]]]:
    """Names and cores: all of them, each half, and each one alone if there are few."""

    def joined(groups: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        return tuple(sorted(core for group in groups for core in group))

    groups = physical_cores()
    yield "cpu", joined(groups)
    if (half := len(groups) // 2) > 1:
        yield "half0", joined(groups[:half])
        yield "half1", joined(groups[half:])
    if 1 < len(groups) <= MAX_SINGLE_CORES:
        yield from ((f"core{number}", group) for number, group in enumerate(groups))


def check_cores(device: Device) -> None:
    if max(device.cores, default=0) >= core_count():
        raise InputError(
            f"device {device.name!r} names core {max(device.cores)}, and this process may use only "
            f"{core_count()}, numbered from 0; place the model again on this machine"
        )


def thread_count(device: Device) -> int | None:
    """One thread for each physical core of the device; None if it has the whole processor."""
    if len(set(device.cores)) in (0, core_count()):
        return None
    return sum(not set(group).isdisjoint(device.cores) for group in physical_cores())


def mask_of(device: Device) -> set[int] | None:
    """What to pin the device's thread to; None if it may run anywhere, or the system cannot pin."""
    if thread_count(device) is None or not hasattr(os, "sched_setaffinity"):
        return None
    numbers = _system_numbers()
    return {numbers[core] for core in device.cores}


def pin(mask: set[int] | None) -> set[int] | None:
    """Pin the calling thread, and return the mask that undoes it."""
    if mask is not None:
        with suppress(OSError):  # a sandbox may forbid it; the stage then runs wherever it is put
            before = os.sched_getaffinity(0)
            os.sched_setaffinity(0, mask)
            return before
    return None
