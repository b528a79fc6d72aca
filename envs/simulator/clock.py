"""A clock that stands still while Numba compiles or loads a kernel, since that is not search time."""

import time
from typing import Any

from numba.core import event

from placement.graphs import progress


class _Compiling(event.Listener):
    depth, since, seconds = 0, 0.0, 0.0

    def on_start(self, event: Any) -> None:
        self.depth += 1
        if self.depth == 1:
            self.since = time.perf_counter()

    def on_end(self, event: Any) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.seconds += time.perf_counter() - self.since


class _Announcing(event.Listener):
    def on_start(self, event: Any) -> None:
        progress.report("compiling loops, which later runs reuse")

    def on_end(self, event: Any) -> None:
        pass


_compiling = _Compiling()
event.register("numba:compile", _Announcing())
event.register("numba:compiler_lock", _compiling)


def clock_without_compiling() -> float:
    return time.perf_counter() - _compiling.seconds
