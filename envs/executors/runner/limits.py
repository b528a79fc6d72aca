"""Checking at each call that values keep the limits within which OpenVINO computes what a model means."""

import math
import os
import threading
from collections.abc import Callable, Iterable

import numpy as np

from .errors import RefusedError
from .stage import CompiledStage, Entry, StageCall, Values

INT32 = (-(2**31), 2**31 - 1)

Limits = dict[str, tuple[float, float]]
Compiler = Callable[[], CompiledStage]


def read_limits(stage: Entry, wide_integers: Iterable[str]) -> Limits:
    """JSON has no infinity, so null stands for no lower limit."""
    given = {x: (-math.inf if a is None else a, b) for x, (a, b) in stage.get("limits", {}).items()}
    return dict.fromkeys(wide_integers, INT32) | given


def first_outside(limits: Limits, values: Values) -> str | None:
    """NaN is outside any limits."""
    for name, (low, high) in limits.items():
        array = values[name]
        # They find NaN as `min` and `max` do, which take several times as long to start.
        if array.size and not (low <= array.item(array.argmin()) and array.item(array.argmax()) <= high):
            return name
    return None


def widened(bits: np.ndarray) -> np.ndarray:
    """A bfloat16 is the upper half of a float32."""
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


class Spare:
    """The same stage on ONNX Runtime, for requests that break a limit. It is compiled if one ever comes."""

    def __init__(self, compile_stage: Compiler | None) -> None:
        self._compile = compile_stage
        self._locks: dict[int, threading.Lock] = {}
        self._calls: dict[int, StageCall] = {}  # by process, since a session's threads do not survive a fork

    def run(self, values: Values, name: str, limit: tuple[float, float]) -> None:
        if self._compile is None:
            raise RefusedError(
                f"{name!r} has NaN or a value outside {limit[0]:.10g} to {limit[1]:.10g}, for which OpenVINO "
                "would give wrong outputs. An export --to onnx serves such requests with ONNX Runtime"
            )
        with self._locks.setdefault(process := os.getpid(), threading.Lock()):
            if process not in self._calls:
                self._calls[process] = self._compile().new_call()
        self._calls[process](values)
