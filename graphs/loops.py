"""Inner loops, compiled by Numba on first use and kept on disk. Declaring one imports no Numba.

A kernel checks no index, so its caller does. It releases the GIL, so plain threads use all cores.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, update_wrapper
from typing import Any, TypeVar, cast

import numpy as np

from placement.graphs import loop_cache

Function = TypeVar("Function", bound=Callable)

SECONDS_PER_STEP = 8e-6  # as plain Python; a step is the visit of one op or edge
# A process runs small jobs as plain Python for about as long as it would wait for the compiled code.
SECONDS_TO_LOAD = 0.4  # for all kernels, since most of it is importing Numba
SECONDS_TO_COMPILE, SECONDS_PER_FUNCTION = 1.0, 0.15  # for each kernel


class _Waits:
    """The time that this process has spent for want of compiled code."""

    lock = threading.Lock()
    threads, since, seconds = 0, 0.0, 0.0
    interpreted_seconds = 0.0


class _Mode(threading.local):
    interpreting = False
    repeats = 1.0


_waits, _mode = _Waits(), _Mode()


@contextmanager
def waiting() -> Iterator[None]:
    """Stop `clock_without_compiling`."""
    with _waits.lock:
        _waits.threads += 1
        if _waits.threads == 1:
            _waits.since = time.perf_counter()
    try:
        yield
    finally:
        with _waits.lock:
            _waits.threads -= 1
            if _waits.threads == 0:
                _waits.seconds += time.perf_counter() - _waits.since


def clock_without_compiling() -> float:
    """Stands still while a kernel is compiled or loaded, or runs as plain Python instead."""
    with _waits.lock:
        return (_waits.since if _waits.threads else time.perf_counter()) - _waits.seconds


class Kernel:
    """A function that Python and other kernels may call."""

    def __init__(self, function: Callable, options: dict[str, Any], is_inner: bool) -> None:
        update_wrapper(self, function)
        self.function, self.options, self.is_inner = function, options, is_inner
        self.is_loaded, self.interpreted_seconds = False, 0.0

    def __call__(self, *arguments: Any) -> Any:
        if self.is_inner or _mode.interpreting:
            return self.function(*arguments)
        return self._dispatcher(*arguments)

    def __reduce__(self) -> str:
        return self.function.__qualname__

    @cached_property
    def source(self) -> loop_cache.Source:
        return loop_cache.describe(self.function, self.options)

    @cached_property
    def _dispatcher(self) -> Callable:
        with waiting():
            from placement.graphs.kernel_compiler import dispatcher

            self.is_loaded = True
            return dispatcher(self.function, self.options, self.source, waiting)

    @cached_property
    def _numba_type_(self) -> Any:
        from placement.graphs.kernel_compiler import callee_type

        return callee_type(self.function, self.options)

    def _interpret(self, *arguments: Any) -> Any:
        started, _mode.interpreting = time.perf_counter(), True
        try:
            with waiting(), np.errstate(all="ignore"):
                return self.function(*arguments)
        finally:
            _mode.interpreting = False
            seconds = time.perf_counter() - started
            self.interpreted_seconds += seconds
            _waits.interpreted_seconds += seconds


def sized(function: Function, steps: float) -> Function:
    """A kernel for a job of about so many steps: as plain Python, if that ends sooner than compiling it.

    Both give the same result, provided that the kernel draws no random numbers and is not `vectorised`.
    """
    found = cast(Kernel, function)
    if found.is_loaded or _mode.interpreting:
        return function
    seconds = steps * _mode.repeats * SECONDS_PER_STEP
    if _waits.interpreted_seconds + seconds < SECONDS_TO_LOAD:
        return cast(Function, found._interpret)
    to_compile = SECONDS_TO_COMPILE + SECONDS_PER_FUNCTION * found.source.functions
    if found.interpreted_seconds + seconds < to_compile and not is_compiled(function):
        return cast(Function, found._interpret)
    return function


@contextmanager
def repeated(times: float) -> Iterator[None]:
    """Tell `sized` that each job is one of about so many."""
    before, _mode.repeats = _mode.repeats, times
    try:
        yield
    finally:
        _mode.repeats = before


def is_compiled(function: Callable) -> bool:
    """Whether a kernel is in this process or on disk."""
    found = cast(Kernel, function)
    return found.is_loaded or loop_cache.has(found.source)


def compiled(function: Any = None, *, allocates: bool = False) -> Any:
    """A loop that Python calls."""
    declare = partial(Kernel, options={"_nrt": allocates}, is_inner=False)
    return declare(function) if function else declare


def inlined(function: Any = None, *, fastmath: bool = False) -> Any:
    """A part of compiled loops. Called from Python, it runs as plain Python."""
    options = {"fastmath": True} if fastmath else {"forceinline": True, "lowering": "plain loops"}
    declare = partial(Kernel, options=options | {"_nrt": False}, is_inner=True)
    return declare(function) if function else declare


@inlined
def fill(array: np.ndarray, value: float) -> None:
    """`array[:] = value`, which compiles slowly wherever it is written."""
    for i in range(array.size):
        array.flat[i] = value
