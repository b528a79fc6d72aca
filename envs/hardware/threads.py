"""Threads: compiled loops release the GIL and run on all cores, while small torch models keep to one."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from placement.envs.hardware.topology import usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_count() -> int:
    return usable_cpus()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(core_count(), "placement")


def run_together(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) == 1:
        return [function(items[0])]
    return list(_pool(os.getpid()).map(function, items))


@contextmanager
def one_thread() -> Iterator[None]:
    """Small tensors gain nothing from more threads, and results then do not depend on the core count."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
