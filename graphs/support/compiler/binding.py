"""From a loop and the functions that it calls to machine code."""

import hashlib
import marshal
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core import event
from numba.extending import models, register_model, typeof_impl

from placement.graphs.support import progress
from placement.graphs.support.compiler import cache as loop_cache
from placement.graphs.support.compiler.array_type import forward_array
from placement.graphs.support.compiler.call_graph import callees, caller_counts, calls_once
from placement.graphs.support.compiler.struct_type import struct_type
from placement.graphs.support.garbage import without_collecting
from placement.graphs.support.structs import Struct

OPTIONS = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
CALLEE_OPTIONS = {"no_cpython_wrapper": True, "no_rewrites": True}  # both only save time in compiling
LARGE = 12  # functions in a callee and below it

_config: Any = numba.config  # its settings appear only at run time
_lock = threading.Lock()
_shared: dict[Callable, "_Callee"] = {}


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
    with without_collecting(), event.install_listener("numba:compile", _Progress(source.name)):
        bound = _bind(function, caller_counts(function))
        try:
            return _through_cache(bound, _options(function), signature, source)
        except OSError:  # the disk is full, or has no folder for temporary files
            return numba.njit(bound, **_options(function)).compile(signature)


def _type_of(argument: Any) -> types.Type:
    if isinstance(argument, Struct):
        return struct_type(argument.layout)
    found = numba.typeof(argument)
    return forward_array(found) if isinstance(found, types.Array) else found


def _options(function: Any) -> dict[str, Any]:
    return OPTIONS | function.jit_options


def _bind(function: Any, counts: dict[Callable, int]) -> Callable:
    """A copy of the function, in which the name of each callee stands for its compiled form.

    Numba optimises a function together with all that it calls, and does so again in each of its callers.
    So a callee with many functions below it is pasted into its caller, if it has only one. Without
    that, the annealer takes about twice as long to compile.
    """
    names = dict(function.__globals__)
    for name, callee in callees(function).items():
        is_large = len(caller_counts(callee)) >= LARGE
        if is_large and counts[callee] == 1 and calls_once(function, name):
            names[name] = numba.njit(_bind(callee, counts), inline="always")
            continue
        if callee not in _shared:
            options: dict[str, Any] = _options(callee) | CALLEE_OPTIONS | {"forceinline": not is_large}
            _shared[callee] = _Callee(numba.njit(_bind(callee, counts), **options))
        names[name] = _shared[callee]
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__)


class _Callee(types.Dispatcher):
    """A function that is compiled once for all widths of integer and all literal values, not for each."""

    def __init__(self, compiled: Any) -> None:
        super().__init__(compiled)
        self.compiled = compiled  # Numba's own reference is weak

    def get_call_type(self, context: Any, args: tuple, kws: Any) -> Any:
        wide = tuple(types.int64 if isinstance(a, types.Integer) else types.unliteral(a) for a in args)
        return super().get_call_type(context, wide, kws)


register_model(_Callee)(models.OpaqueModel)
typeof_impl.register(_Callee, lambda callee, context: callee)


def _through_cache(function: Callable, options: dict, signature: tuple, source: loop_cache.LoopSource) -> Any:
    """Numba's cache sees no change to a callee in another file, and runs damaged code.

    So it works in a temporary folder, whose files cache.py keeps and checks.
    """
    facts = signature, numba.__version__, _config.BOUNDSCHECK
    variant = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    with TemporaryDirectory() as scratch:
        usual, _config.CACHE_DIR = _config.CACHE_DIR, scratch
        try:
            dispatcher = numba.njit(function, cache=True, **options)
        finally:
            _config.CACHE_DIR = usual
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
        self.name, self.parts = name.strip("_").replace("_", " "), 0

    def on_start(self, started: event.Event) -> None:
        self.parts += 1
        progress.report(f"compiling, which later runs reuse: {self.name}, part {self.parts}")

    def on_end(self, ended: event.Event) -> None:
        pass
