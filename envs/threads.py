"""Running compiled loops on all cores. They release the GIL, so plain threads are enough."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(core_count(), "placement")


def run_together(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) == 1:
        return [function(items[0])]
    return list(_pool(os.getpid()).map(function, items))
