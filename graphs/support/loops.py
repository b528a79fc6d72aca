"""Compiled loops: Numba compiles each on first use, and it is kept on disk. Declaring one imports no Numba.

A loop takes its arrays as a `Struct`. It checks no index, so its caller does, and no index may be negative.
It releases the GIL, so plain threads use all cores; arrays that they write often come from `private_zeros`.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, update_wrapper
from typing import Any, TypeVar, cast, overload

import numpy as np

from placement.graphs.support.compiler import cache as loop_cache
from placement.graphs.support.structs import Struct

Function = TypeVar("Function", bound=Callable)

SECONDS_PER_STEP = 8e-6  # as plain Python; a step is the visit of one op or edge
# A process runs small jobs as plain Python for about as long as it would wait for the compiled code.
SECONDS_TO_LOAD = 0.4  # for all loops, since most of it is importing Numba
SECONDS_TO_COMPILE, SECONDS_PER_FUNCTION = 1.0, 0.15  # for each loop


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
    """Stands still while a loop is compiled or loaded, or runs as plain Python instead."""
    with _waits.lock:
        return (_waits.since if _waits.threads else time.perf_counter()) - _waits.seconds


class Loop:
    """A function that is compiled for the kinds of its arguments when Python calls it."""

    def __init__(self, function: Callable) -> None:
        update_wrapper(self, function)
        self.function, self.interpreted_seconds = function, 0.0
        self.loaded: dict[tuple, Callable] = {}

    def __call__(self, *arguments: Any) -> Any:
        if _mode.interpreting:
            return self.function(*arguments)
        kinds = tuple(map(_kind, arguments))
        if (code := self.loaded.get(kinds)) is None:
            with waiting():
                from placement.graphs.support.compiler.binding import machine_code

                code = self.loaded[kinds] = machine_code(self.function, self.source, arguments)
        return code(*arguments)

    def __reduce__(self) -> str:
        return self.function.__qualname__

    @cached_property
    def source(self) -> loop_cache.LoopSource:
        return loop_cache.describe(self.function)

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


def _kind(argument: Any) -> Any:
    """All that the argument's type in Numba depends on. Asking Numba takes longer than a small job."""
    if isinstance(argument, np.ndarray):
        return argument.dtype, argument.ndim, argument.flags.num
    return argument.layout_id if isinstance(argument, Struct) else type(argument)


def sized(function: Function, steps: float) -> Function:
    """A loop for a job of about so many steps: as plain Python, if that ends sooner than compiling it.

    Both give the same result, provided that the loop draws no random numbers and uses no `fastmath`.
    """
    found = cast(Loop, function)
    if found.loaded or _mode.interpreting:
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
    """Whether a loop is in this process or on disk."""
    found = cast(Loop, function)
    return bool(found.loaded) or loop_cache.has(found.source)


@overload
def compiled(function: Function) -> Function: ...
@overload
def compiled(*, allocates: bool) -> Callable[[Function], Function]: ...
def compiled(function: Any = None, *, allocates: bool = False) -> Any:
    """Declare a loop that Python calls. Other loops may call it too.

    Unless it `allocates` arrays it counts no references, for which threads would wait on each other.
    """
    if function is None:
        return partial(compiled, allocates=allocates)
    function.jit_options = {"_nrt": allocates, "fastmath": False}
    return Loop(function)


@overload
def inlined(function: Function) -> Function: ...
@overload
def inlined(*, fastmath: bool) -> Callable[[Function], Function]: ...
def inlined(function: Any = None, *, fastmath: bool = False) -> Any:
    """Declare a part of compiled loops, which allocates nothing. Called from Python, it is plain Python.

    With `fastmath` its sums may be reordered, and it must meet no infinity or NaN.
    """
    if function is None:
        return partial(inlined, fastmath=fastmath)
    function.jit_options = {"_nrt": False, "fastmath": fastmath}
    return function


@inlined
def fill(array: np.ndarray, value: float) -> None:
    """`array[:] = value`, which compiles slowly wherever it is written."""
    for i in range(array.size):
        array.flat[i] = value
