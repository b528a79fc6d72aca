"""What runs in the worker process: compile one configuration, check it, and time it beside the default."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format, Layout

from placement.envs.measure.timer import time_interleaved
from placement.graphs.support.errors import PlacementError
from placement.rank.generate.hlo import HloGraph, read_hlo
from placement.rank.generate.programs import TimedProgram, build

ROUNDS = 3
TOLERANCE = 1e-3  # of an output's largest value


class CompileConfig(NamedTuple):
    """What differs from the default."""

    layouts: Sequence[tuple[int, ...]] | None = None  # minor to major, for the arguments and then the results
    chunk: int | None = None
    flags: Mapping[str, Any] | None = None


class ProgramOutline(NamedTuple):
    graph: HloGraph
    ranks: list[int]  # of the arguments and then the results
    batch: int


def _compile(program: TimedProgram, trial: CompileConfig) -> Callable[[], Any]:
    placed: dict[str, Any] = {}
    if trial.layouts is not None:
        device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
        formats = [Format(Layout(major_to_minor=layout[::-1]), device) for layout in trial.layouts]
        count = len(program.arrays)
        placed = {"in_shardings": formats[:count], "out_shardings": formats[count:]}
    jitted = jax.jit(partial(program.run, trial.chunk), **placed)
    compiled = jitted.lower(*program.arrays).compile(dict(trial.flags or {}))
    return partial(compiled, *jax.device_put(program.arrays, placed.get("in_shardings")))


@lru_cache(maxsize=1)
def _default(name: str) -> tuple[TimedProgram, Callable[[], Any]]:
    jax.clear_caches()  # frees the memory of the program before
    program = build(name)
    return program, _compile(program, CompileConfig())


def describe(name: str) -> ProgramOutline:
    program, default = _default(name)
    lowered = jax.jit(partial(program.run, None), keep_unused=True).lower(*program.arrays)
    return ProgramOutline(read_hlo(lowered), [x.ndim for x in (*program.arrays, *default())], program.batch)


def time_trial(name: str, trial: CompileConfig) -> tuple[float, float]:
    """The least CPU seconds of a call, for the trial and for the default, in interleaved rounds."""
    program, default = _default(name)
    candidate = _compile(program, trial)
    for found, wanted in zip(map(np.asarray, candidate()), map(np.asarray, default()), strict=True):
        if not np.abs(found - wanted).max() <= TOLERANCE * np.abs(wanted).max():
            raise PlacementError("its outputs differ from the default's")
    calls = [lambda: jax.block_until_ready(candidate()), lambda: jax.block_until_ready(default())]
    ours, theirs = time_interleaved(calls, 0.0, ROUNDS, clock=time.process_time, warm_up_calls=0)
    return min(ours.samples), min(theirs.samples)
