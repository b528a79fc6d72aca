"""The costs on a task graph's nodes and edges, from Python values or from the text of a file."""

import ast
import math
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any

from placement.graphs.support.errors import InputError

SIZES = ("output_bytes", "weight_bytes", "state_bytes")
NODE_KEYS = ("type", "group", "seconds", "flops", *SIZES)
EDGE_KEYS = ("bytes", "seconds")
AMBIGUOUS_KEYS = ("weight", "cost", "size")  # other tools use each for a time and for a size
MAX_MAPPING_CHARACTERS = 100_000


def facts_named(facts: Mapping[Any, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Those with one of these keys in any letter case. One that is None or blank is not given."""
    found: dict[str, Any] = {}
    for key, value in facts.items():
        is_blank = value is None or (isinstance(value, str) and not value.strip())
        if (name := plain_key(key)) in keys and not is_blank:
            if name in found and found[name] != value:
                raise InputError(f"{name} is given twice, as {found[name]!r} and {value!r}")
            found[name] = value
    return found


def plain_key(key: object) -> str:
    return str(key).strip().lower()


def as_number(value: Any) -> float:
    """NaN if it is none."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return math.nan


def amount(key: str, value: Any) -> float:
    if isinstance(value, bool) or not 0 <= (number := as_number(value)) < math.inf:
        raise InputError(f"{key} is {value!r}; write a plain number of 0 or more, such as 1500 or 0.25")
    return number


def byte_count(key: str, value: Any) -> Any:
    """Benchmarks count in units of their own, so a fraction stays one."""
    number = amount(key, value)
    return int(number) if number.is_integer() else number


def op_times(value: Any) -> dict[str, Any]:
    """An op's `seconds` and `device_seconds`, from a number or a mapping by device, or the text of either."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = ast.literal_eval(value.strip()[:MAX_MAPPING_CHARACTERS])
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise InputError(f"seconds is {value!r}; write it like {{'cpu': 2.5, 'gpu': 1}}") from None
    if not isinstance(value, Mapping):
        return {"seconds": None if value is None else amount("seconds", value)}
    by_device = {
        str(name): math.inf if x is None or as_number(x) == math.inf else amount(f"seconds on {name!r}", x)
        for name, x in value.items()
    }
    if not (finite := [seconds for seconds in by_device.values() if seconds < math.inf]):
        raise InputError("seconds has a time for no device")
    return {"seconds": fmean(finite), "device_seconds": by_device}


def edge_costs(facts: Mapping[Any, Any], output_bytes: Any) -> tuple[Any, float | None] | None:
    """Its bytes and its recorded time. None if it has neither, and so carries its source's one output."""
    if not (costs := facts_named(facts, EDGE_KEYS)):
        for key in facts_named(facts, AMBIGUOUS_KEYS):
            raise InputError(f"its {key} is ambiguous; call it seconds if it is a time, or bytes if a size")
        return None
    seconds = amount("seconds", costs["seconds"]) if "seconds" in costs else None
    return byte_count("bytes", costs.get("bytes", output_bytes)), seconds
