"""Every use of JAX's private names, in one place.

JAX has no hook between lowering and compiling. Telling signatures apart in Python would cost time for each
array of each call, so the drop-in is JAX's own C++ dispatcher with another function for its cache misses.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any


def dispatcher(default: Any, choose: Callable[..., Any]) -> Any:
    """Like the jitted function `default`, but each new signature goes to the one that `choose` returns."""
    from jax._src import tree_util
    from jax._src.interpreters import pxla
    from jax._src.lib import _jax

    function, info = default._fun, default._jit_info
    if not hasattr(default, "_cache_miss"):
        raise AttributeError("jitted functions have no _cache_miss")
    compiles_alone()  # if JAX has changed, fail now rather than in a call

    def cache_miss(*args: Any, **kwargs: Any) -> Any:
        return choose(args, kwargs)._cache_miss(*args, **kwargs)

    dispatch: Any = _jax.pjit(
        str(getattr(function, "__name__", "function")),
        function,
        cache_miss,
        info.static_argnums,
        info.static_argnames,
        pxla.JitGlobalCppCacheKeys(),
        tree_util.dispatch_registry,
        pxla.cc_shard_arg,
        _jax.PjitFunctionCache(capacity=4096),
    )
    dispatch = wraps(function)(dispatch)
    dispatch._fun, dispatch._jit_info = function, info
    return dispatch


def compiles_alone() -> bool:
    """False inside `grad`, `vmap` or another `jit`, where a call is only part of a program."""
    is_untraced, disable_jit = _tracing_state()
    return is_untraced() and not disable_jit.value


@cache
def _tracing_state() -> tuple[Callable[[], bool], Any]:
    """Even an import that is done already costs a microsecond, and a recorded call would pay it."""
    from jax._src import config, core

    return core.trace_state_clean, config.disable_jit


def held_accelerator() -> str | None:
    """The platform of the accelerator that JAX has opened in this process. Asking opens none."""
    if (jax := sys.modules.get("jax")) is None:
        return None
    from jax._src import xla_bridge

    platform = jax.default_backend() if xla_bridge.backends_are_initialized() else "cpu"
    return None if platform == "cpu" else platform


def computation(lowered: Any) -> Any:
    """An object that JAX gives again for every lowering of the same signature."""
    return lowered._lowering


def first_device(lowered: Any) -> Any:
    return lowered._lowering._device_list[0]


def read_leaves(jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The leaves of the arguments that the program reads. JAX drops static and unused ones."""
    import jax

    info = jitted._jit_info
    static = {position % len(args) for position in info.static_argnums if -len(args) <= position < len(args)}
    positional = [value for position, value in enumerate(args) if position not in static]
    named = {name: value for name, value in kwargs.items() if name not in info.static_argnames}
    leaves = jax.tree.leaves((positional, named))
    kept = jitted.lower(*args, **kwargs)._lowering.compile_args["kept_var_idx"]
    return [leaf for position, leaf in enumerate(leaves) if position in kept]


def unwrapped(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside a `jax.jit` and the keywords that shape its program; any other as it is."""
    if type(function).__name__ != "PjitFunction":
        return function, {}
    info = function._jit_info
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames", "keep_unused")
    keywords = {name: getattr(info, name) for name in names}
    return function._fun, {**keywords, "compiler_options": dict(info.compiler_options_kvs)}
