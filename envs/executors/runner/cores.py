"""Pinning threads to a device's cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .stage import Entry


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_mask(device: Entry) -> set[int] | None:
    """A device's cores are numbered among those that the process may use."""
    usable, cores = usable_cores(), set(device["cores"])
    if device.get("pin", True) and cores and cores < set(range(len(usable))):
        return {usable[core] for core in cores}
    return None


def pin(mask: set[int] | None) -> set[int] | None:
    """Pin the calling thread, and return the mask that undoes it."""
    if mask is not None and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # a sandbox may forbid it; the stage then runs wherever it is put
            before = os.sched_getaffinity(0)
            os.sched_setaffinity(0, mask)
            return before
    return None


@contextmanager
def on_its_cores(device: Entry) -> Iterator[None]:
    """The threads that a runtime starts while it compiles take the compiling thread's cores."""
    before = pin(core_mask(device) if device["threads"] != 1 else None)
    try:
        yield
    finally:
        pin(before)
