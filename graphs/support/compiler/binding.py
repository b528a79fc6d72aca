"""From a loop and the functions that it calls to machine code."""

import hashlib
import marshal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType
from typing import Any, cast

import numba
from numba import types
from numba.core import event
from numba.extending import overload

from placement.graphs.support import progress
from placement.graphs.support.compiler import cache as loop_cache
from placement.graphs.support.compiler.array_type import forward_array
from placement.graphs.support.compiler.call_graph import callees, reached
from placement.graphs.support.compiler.callee import Callee
from placement.graphs.support.compiler.struct_type import struct_type
from placement.graphs.support.garbage import without_collecting
from placement.graphs.support.structs import Struct
from placement.graphs.support.where import where

OPTIONS = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}

SMALL = 12  # a callee with fewer functions in and below it is always inlined
_config: Any = numba.config  # its settings appear only at run time
_lock = threading.Lock()


@overload(where, jit_options=cast(Any, {"forceinline": True, "_nrt": False}))
def _where_on_numbers(condition: Any, chosen: Any, otherwise: Any) -> Callable:
    def choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
        return chosen if condition else otherwise

    return choose


def machine_code(function: Callable, source: loop_cache.LoopSource, arguments: tuple) -> Callable:
    """The loop for arguments of these types, from the disk or newly compiled."""
    if _config.DISABLE_JIT:
        return function
    signature = tuple(map(_type_of, arguments))
    with _lock:
        return _with_deep_stack(_load, function, source, signature)


def _with_deep_stack(function: Callable, *arguments: Any) -> Any:
    """Python frees a block of its stack as soon as it is empty, which is slow where calls cross its edge.

    Numba recurses deeply and meets such edges. A huge frame gets one block with room for all its calls,
    which cuts the time of some compilations by half.
    """
    return function(*arguments)


_with_deep_stack.__code__ = _with_deep_stack.__code__.replace(co_stacksize=2**17)


@cache
def _load(function: Callable, source: loop_cache.LoopSource, signature: tuple) -> Callable:
    # Most loops run over an op's one or two edges, where vectorising only costs time.
    with (
        without_collecting(),
        event.install_listener("numba:run_pass", _Progress(source.name)),
        _setting("LOOP_VECTORIZE", any(part.jit_options["fastmath"] for part in reached(function))),
    ):
        bound = _bind(function)
        try:
            return _through_cache(bound, _options(function), signature, source)
        except OSError:  # the disk is full, or has no folder for temporary files
            return numba.njit(bound, **_options(function)).compile(signature)


@contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    usual = getattr(_config, name)
    setattr(_config, name, value)
    try:
        yield
    finally:
        setattr(_config, name, usual)


def _type_of(argument: Any) -> types.Type:
    if isinstance(argument, Struct):
        return struct_type(argument.layout)
    found = numba.typeof(argument)
    return forward_array(found) if isinstance(found, types.Array) else found


def _options(function: Any) -> dict[str, Any]:
    return OPTIONS | function.jit_options


def _bind(function: Any) -> Callable:
    """A copy of the function, in which the name of each callee stands for its compiled form."""
    names = function.__globals__ | {name: _callee(callee) for name, callee in callees(function).items()}
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__)


@cache
def _callee(function: Callable) -> Callee:
    return Callee(_bind(function), _options(function) | {"forceinline": len(reached(function)) < SMALL})


def _through_cache(function: Callable, options: dict, signature: tuple, source: loop_cache.LoopSource) -> Any:
    """Numba's cache sees no change to a callee in another file, and runs damaged code.

    So it works in a temporary folder, whose files cache.py keeps and checks.
    """
    facts = signature, numba.__version__, _config.BOUNDSCHECK
    variant = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    with TemporaryDirectory() as scratch:
        with _setting("CACHE_DIR", scratch):
            dispatcher = numba.njit(function, cache=True, **options)
        folder = Path(dispatcher.stats.cache_path or "")
        if not folder.is_relative_to(scratch):
            raise OSError("Numba is set to keep its cache elsewhere")
        if kept := loop_cache.read(source, variant):
            for name, content in marshal.loads(kept).items():
                (folder / name).write_bytes(content)
        code = dispatcher.compile(signature)
        if dispatcher.stats.cache_misses:
            loop_cache.write(
                source, variant, marshal.dumps({f.name: f.read_bytes() for f in folder.iterdir()})
            )
    return code


class _Progress(event.Listener):
    def __init__(self, name: str) -> None:
        self.name, self.parts = name.strip("_").replace("_", " "), set[str]()

    def on_start(self, started: event.Event) -> None:
        if (part := started.data["qualname"]) not in self.parts:
            self.parts.add(part)
            progress.report(f"compiling, which later runs reuse: {self.name}, part {len(self.parts)}")

    def on_end(self, ended: event.Event) -> None:
        pass
