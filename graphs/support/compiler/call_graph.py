"""Which functions a compiled loop calls."""

from collections.abc import Callable
from functools import cache
from inspect import unwrap
from typing import Any


def is_loop(value: Any) -> bool:
    """Whether it was declared `compiled` or `inlined`."""
    return hasattr(value, "jit_options")


@cache
def callees(function: Any) -> dict[str, Any]:
    """The plain functions that this one calls, by the names under which it knows them."""
    known = function.__globals__
    return {name: unwrap(known[name]) for name in function.__code__.co_names if is_loop(known.get(name))}


def reached(function: Callable) -> list[Any]:
    """The function and all that it calls, directly or not."""
    found = [function]
    for caller in found:
        found += [callee for callee in dict.fromkeys(callees(caller).values()) if callee not in found]
    return found
