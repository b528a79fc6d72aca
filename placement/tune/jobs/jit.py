"""The drop-in for `jax.jit`. Nothing that goes wrong here may stop a job: it warns and uses the defaults."""

import functools
import os
import random
import time
import types
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from placement.graphs.support.errors import import_extra
from placement.graphs.support.files import PathLike
from placement.tune.jobs import internals
from placement.tune.jobs.identity import fingerprint, target_of
from placement.tune.jobs.program import SIZES_NEED_DATA, Tunable, program_file
from placement.tune.jobs.store import Entries, Entry, Store
from placement.tune.jobs.usage import CallCounter, Delivery, Job, Use, job_in

STORE_VARIABLE = "PLACEMENT_TUNE_STORE"
RECORD_VARIABLE = "PLACEMENT_TUNE_RECORD"
ALWAYS_TIMED_CALLS = 32
LONGEST_UNTIMED_RUN = 1024


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    store: PathLike | None = None,
    record: PathLike | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    keep_data: bool = False,
    **keywords: Any,
) -> Any:
    """`jax.jit`, with the settings that `store` holds for each program, this hardware and this compiler.

    `record` names a folder for the programs and the time they use. The two default to PLACEMENT_TUNE_STORE
    and PLACEMENT_TUNE_RECORD. `sizes` lists values to try for parameters of the function, such as a chunk
    size. A record has made-up values in place of constant and closed-over arrays, unless `keep_data` is set.
    Other keywords are those of `jax.jit`.
    """
    if function is None:
        return functools.partial(
            jit, store=store, record=record, sizes=sizes, keep_data=keep_data, **keywords
        )
    store = store or os.environ.get(STORE_VARIABLE)
    record = record or os.environ.get(RECORD_VARIABLE)
    tunable = Tunable(function, sizes or {}, keywords)
    jitted = tunable.jitted()
    if store or record:
        job = job_in(Path(record)) if record else None
        chooser = Chooser(tunable, jitted, Path(store).absolute() if store else None, job, keep_data)
        try:
            jitted = internals.dispatcher(jitted, lambda *call: chooser.choose(*call).jitted)
        except (AttributeError, ImportError, TypeError) as error:
            warnings.warn(f"tuning is off, since this version of JAX is not supported: {error}", stacklevel=2)
        else:
            jitted = Recorded(jitted, chooser, job) if job else jitted
    jitted.tunable = tunable
    return jitted


@functools.lru_cache(maxsize=8)
def _read_store(path: Path, state: object) -> Entries:
    """Read, or complain, once for each `state` of the file."""
    try:
        return Store(path).read()
    except ValueError as error:
        warnings.warn(f"using the default compiler settings: {error}", stacklevel=2)
        return {}


def _entries(path: Path | None) -> Entries:
    if path is None or not path.exists():  # nothing has been tuned yet
        return {}
    status = path.stat()
    return _read_store(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@dataclass
class ChosenFunction:
    jitted: Any
    counter: CallCounter | None = None


class Chooser:
    """Decides, once for each signature, which jitted function serves it."""

    def __init__(
        self, tunable: Tunable, default: Any, store: Path | None, job: Job | None, keep_data: bool
    ) -> None:
        self._tunable, self._default, self._store, self._job = tunable, default, store, job
        self._keep_data = keep_data
        self._choices: weakref.WeakKeyDictionary[Any, ChosenFunction] = weakref.WeakKeyDictionary()
        self.programs = 0

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ChosenFunction:
        if not internals.compiles_alone():
            return ChosenFunction(self._default)
        lowered = self._default.lower(*args, **kwargs)  # an error here is the function's own
        try:
            computation = internals.computation(lowered)
            if computation not in self._choices:
                self._choices[computation] = ChosenFunction(self._default)
                self._choices[computation] = self._decide(lowered, args, kwargs)
                self.programs += 1
            return self._choices[computation]
        except Exception as error:
            self._warn("could not be looked up", error)
            return ChosenFunction(self._default)

    def _decide(self, lowered: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ChosenFunction:
        entries = _entries(self._store)
        choice = ChosenFunction(self._default)
        if not entries and not self._job:
            return choice
        program = fingerprint(lowered, self._tunable.compiler_options)
        target = target_of(internals.first_device(lowered))
        entry = entries.get((program, *target))
        delivery: Delivery = "missed"
        speedup = 1.0
        if entry and entry.status == "active":
            try:
                choice.jitted = self._compile(entry, args, kwargs)
                delivery, speedup = "applied", entry.evidence.speedup
            except Exception as error:
                self._warn("runs with the default settings, since its tuned ones failed", error)
                delivery = "failed"
        if self._job and self._capture(self._job.folder, program, args, kwargs):
            choice.jitted.lower(*args, **kwargs).compile()  # so that no timed call includes compiling
            choice.counter = CallCounter(Use(self._tunable.name, program, *target, delivery, speedup))
            self._job.counters.append(choice.counter)
        return choice

    def _compile(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuned = self._tunable.jitted(entry.settings.sizes, entry.settings.flags)
        lowered = tuned.lower(*args, **kwargs)
        if entry.settings.sizes and fingerprint(lowered, self._tunable.compiler_options) != entry.variant:
            raise ValueError("with the stored sizes it is no longer the program that was confirmed")
        lowered.compile()  # JAX keeps the result for the call
        return tuned

    def _capture(self, folder: Path, program: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            # A record that is there may have been made without these sizes or keep_data, so it is replaced.
            if self._tunable.sizes or self._keep_data or not program_file(folder, program).exists():
                capture = self._tunable.capture(args, kwargs)
                if capture.save(folder, self._keep_data).variants != capture.program.variants:
                    self._warn("is recorded without some sizes", SIZES_NEED_DATA)
        except Exception as error:
            self._warn("is not recorded", error)
            return False
        return True

    def _warn(self, what: str, error: Exception | str) -> None:
        warnings.warn(f"{self._tunable.name} {what}: {error}", stacklevel=2)


class Recorded:
    """Counts every call and times a random few. Calls in between count for the program last timed.

    Timing waits for the device, which ends JAX's asynchronous dispatch for that call.
    """

    def __init__(self, dispatch: Any, chooser: Chooser, job: Job) -> None:
        functools.update_wrapper(self, dispatch, updated=())
        self._dispatch, self._chooser, self._job = dispatch, chooser, job
        self._random = random.Random()
        self._counter: CallCounter | None = None
        self._calls = self._untimed_left = self._programs = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not internals.compiles_alone():
            return self._dispatch(*args, **kwargs)
        self._calls += 1
        if self._programs != self._chooser.programs:  # time a new program's first calls too
            self._programs, self._calls, self._untimed_left = self._chooser.programs, 1, 0
        if self._untimed_left <= 0:
            return self._timed(args, kwargs)
        self._untimed_left -= 1
        if self._counter:
            self._counter.calls += 1
        return self._dispatch(*args, **kwargs)

    def _timed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A random gap cannot fall in step with a loop that alternates between shapes.
        self._untimed_left = self._random.randint(
            0, min(self._calls // ALWAYS_TIMED_CALLS, LONGEST_UNTIMED_RUN)
        )
        counter = self._counter = self._chooser.choose(args, kwargs).counter
        if counter is None:
            return self._dispatch(*args, **kwargs)
        jax = import_extra("jax", "jax")
        jax.block_until_ready((args, kwargs))
        started = time.perf_counter()
        result = jax.block_until_ready(self._dispatch(*args, **kwargs))
        counter.timings.append(time.perf_counter() - started)
        counter.calls += 1
        self._job.save_if_due()
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_dispatch"), name)  # `lower`, `trace` and the rest
