"""The Numba side of kernels.py.

Left alone, Numba optimises each function and makes machine code for it, and does both again in each caller.
Here a callee is only translated, and that work is done once, for the kernel that Python calls.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numba
from numba import types
from numba.core import codegen, compiler, serialize
from numba.core.caching import NullCache
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.extending import models, register_model

from placement.graphs import loop_cache, progress
from placement.graphs.garbage import without_collecting
from placement.graphs.kernel_lowering import PIPELINES

SHARED_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Compiling:
    """How far the current compilation is. Numba runs one at a time."""

    name, done, total = "", 0, 0

    def begin(self, source: loop_cache.Source) -> None:
        self.name, self.done, self.total = source.name.strip("_").replace("_", " "), 0, source.functions
        self.advance()

    def advance(self) -> None:
        self.done = min(self.done + 1, self.total)
        progress.report(f"compiling, which later runs reuse: {self.name}, part {self.done} of {self.total}")


_compiling = _Compiling()


class _DiskCache(NullCache):
    def __init__(self, source: loop_cache.Source, is_lean: bool) -> None:
        self.source, self.is_lean = source, is_lean

    @staticmethod
    def _variant(signature: Any) -> str:
        facts = (
            signature,
            numba.__version__,
            numba.config.BOUNDSCHECK,
            cpu_target.target_context.codegen().magic_tuple(),
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if code := loop_cache.read(self.source, self._variant(sig)):
            if self.is_lean:  # it needs none of Numba's library, which takes half a second to import
                rtsys.initialize(target_context)
            else:
                target_context.refresh()
            return compiler.CompileResult._rebuild(target_context, *pickle.loads(code))
        _compiling.begin(self.source)
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        loop_cache.write(self.source, self._variant(sig), serialize.dumps(cres._reduce()))


class _Dispatcher(CPUDispatcher):
    waiting: Callable[[], AbstractContextManager]

    def compile(self, sig: Any) -> Any:
        with self.waiting(), without_collecting():
            return super().compile(sig)


def dispatcher(
    function: Callable,
    options: dict[str, Any],
    source: loop_cache.Source,
    waiting: Callable[[], AbstractContextManager],
) -> Callable:
    """The kernel as Python calls it."""
    if numba.config.DISABLE_JIT:
        return function
    result = _Dispatcher(function, targetoptions=SHARED_OPTIONS | options | {"nogil": True})
    result.waiting, result._cache = waiting, _DiskCache(source, options.get("_nrt") is False)
    return result


class _Unoptimised(codegen.JITCodeLibrary):
    """Code that is only ever linked into a caller."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Callee(types.Callable, types.Dummy):
    """The type of a kernel inside another."""

    def __init__(self, function: Callable, options: dict[str, Any]) -> None:
        self.function, self.options = function, options
        self.results: dict[tuple, Any] = {}
        super().__init__(f"kernel({function.__module__}.{function.__qualname__}@{id(function)})")

    def get_call_type(self, context: Any, args: tuple, kws: dict) -> Any:
        # One translation serves all widths of integer, and all literal values.
        args = tuple(types.int64 if isinstance(a, types.Integer) else types.unliteral(a) for a in args)
        if args not in self.results:
            self.results[args] = self._translate(args)
        return self.results[args].signature

    def _translate(self, args: tuple) -> Any:
        target, flags = cpu_target.target_context, compiler.Flags()
        options: dict[str, Any] = SHARED_OPTIONS | self.options | {"no_cpython_wrapper": True}
        pipeline = PIPELINES[options.pop("lowering", "usual")]
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = True
        library = _Unoptimised(target.codegen(), self.function.__name__)
        result = compiler.compile_extra(
            cpu_target.typing_context, target, self.function, args, None, flags, {}, library, pipeline
        )
        target.insert_user_function((self, args), result.fndesc, [library])
        _compiling.advance()
        return result

    def get_call_signatures(self) -> tuple[list, bool]:
        return [result.signature for result in self.results.values()], True

    def get_impl_key(self, sig: Any) -> Any:
        return self, sig.args


register_model(_Callee)(models.OpaqueModel)


def callee_type(function: Callable, options: dict[str, Any]) -> types.Type:
    return _Callee(function, options)
