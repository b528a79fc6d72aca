"""A function inside a compiled loop. Only this file uses Numba's private names, so it bounds its version.

With `njit`, Numba optimises each function and makes machine code for it, and does both again in each caller.
The first search then takes 1.7 to 1.9 times as long, whatever its public settings. Here a callee is only
translated, and that work is done once, for the loop that Python calls.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.extending import models, register_model, typeof_impl


class _Unoptimised(codegen.JITCodeLibrary):
    """Code that is only ever linked into a caller."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class Callee(types.Callable, types.Dummy):
    def __init__(self, function: Callable, options: dict[str, Any]) -> None:
        self.function, self.options = function, options
        self.results: dict[tuple, Any] = {}
        super().__init__(f"callee({function.__name__}@{id(function)})")

    def get_call_type(self, context: Any, args: tuple, kws: Any) -> Any:
        # One translation serves all widths of integer, and all literal values.
        args = tuple(types.int64 if isinstance(a, types.Integer) else types.unliteral(a) for a in args)
        if args not in self.results:
            self.results[args] = self._translate(args)
        return self.results[args].signature

    def _translate(self, args: tuple) -> Any:
        target = cpu_target.target_context
        flags: Any = compiler.Flags()
        options = self.options | {"nopython": True, "no_cpython_wrapper": True, "no_rewrites": True}
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = True
        library = _Unoptimised(target.codegen(), self.function.__name__)
        result = compiler.compile_extra(
            cpu_target.typing_context, target, self.function, args, None, flags, {}, library
        )
        target.insert_user_function((self, args), result.fndesc, [library])
        return result

    def get_call_signatures(self) -> tuple[list, bool]:
        return [result.signature for result in self.results.values()], True

    def get_impl_key(self, sig: Any) -> Any:
        return self, sig.args


register_model(Callee)(models.OpaqueModel)
typeof_impl.register(Callee, lambda callee, context: callee)
