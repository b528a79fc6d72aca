"""Tuning from Python."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from placement.graphs.formats.traced.sources import is_program
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike
from placement.tune.jobs.internals import held_accelerator
from placement.tune.jobs.space import FlagFile, read_flag_file
from placement.tune.jobs.store import Store
from placement.tune.search import Search, TuneOptions, Tuning
from placement.tune.workers import TuningWorkers
from placement.tune.workload import capture_call, capture_model, platform_of


def autotune(
    model: str | Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    store: PathLike,
    seconds: float = 60.0,
    trials: int | None = None,
    strategy: str = "evolution",
    space: PathLike | None = None,
    numerics: bool = False,
    again: bool = False,
    seed: int = 0,
    keep_data: bool = False,
    ray: str | None = None,
) -> Tuning:
    """Search XLA's settings for a JAX program, and put a confirmed gain in `store` for `placement.jit`.

    `model` is a function, called as `model(*args, **kwargs)`, or "file.py:function" or "zoo:jax-NAME".
    The keywords are the flags of `placement tune`. If this process holds a GPU or TPU, the trials run in it.
    """
    extension = FlagFile() if space is None else read_flag_file(space)
    options = TuneOptions(seconds, trials, strategy, extension, numerics, again, seed, keep_data)
    if not callable(model):
        with TuningWorkers(held_accelerator(), ray=ray) as workers:
            return tune_model(workers, Store(store), model, {}, options)
    started = time.monotonic()
    workload = capture_call(model, args, kwargs or {})
    with TuningWorkers(platform_of(model, args, kwargs or {}), ray=ray) as workers:
        Store(store).create()
        return Search(workers, Store(store), workload, options, started).run()


def tune_model(
    workers: TuningWorkers, store: Store, model: str, dims: Mapping[str, int], options: TuneOptions
) -> Tuning:
    """A worker builds the program, so that this process takes no device."""
    if not is_program(model):
        raise InputError(f"{model}: the tuner takes a JAX program, as file.py:function or zoo:jax-NAME")
    started = time.monotonic()
    workload = workers.executors.run(capture_model, model, dims).unwrap()
    store.create()
    return Search(workers, store, workload, options, started).run()
