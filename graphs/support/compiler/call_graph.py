"""Which functions a compiled loop calls."""

import dis
from collections import Counter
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


def caller_counts(function: Callable) -> Counter[Any]:
    """The function and all that it reaches, each with its number of callers among them."""
    counts, queue = Counter({function: 0}), [function]
    for caller in queue:
        for callee in callees(caller).values():
            if callee not in counts:
                queue.append(callee)
            counts[callee] += 1
    return counts


def calls_once(function: Callable, name: str) -> bool:
    return sum(step.argval == name for step in dis.get_instructions(function)) == 1
