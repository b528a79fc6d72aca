"""The tuner's workers. Some compile and others execute, and what goes wrong in either comes back as data."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import cached_property
from typing import Any, Self

from placement.envs.threads import core_count
from placement.envs.tuned.identity import Target
from placement.envs.tuned.store import FlagValue, Settings
from placement.envs.workers import Outcome, Pool
from placement.graphs.errors import PlacementError
from placement.tune import xla
from placement.tune.measuring import Baseline, Timing, measure, warm_up
from placement.tune.workload import Workload

GROUP = 6  # candidates that share one timing of the default
MOST_SPARES = 4
LEAST_TIMEOUT = 60.0
TIMEOUT_FACTOR = 20
KEPT_EXECUTABLES = 32


class Lab:
    """Workers on this machine or a Ray cluster.

    `platform` defaults to JAX's choice on this machine, and to "cpu" on Ray. `ray_resource` keeps the
    workers to the nodes that have it. `timeout` replaces the limit that follows from the default's times.
    """

    def __init__(
        self,
        platform: str | None = None,
        *,
        ray: str | None = None,
        ray_resource: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self.timeout = timeout
        self._ray = ray
        self._platform = platform or (None if ray is None else "cpu")
        self._env = {"JAX_PLATFORMS": "cpu"} if self._platform == "cpu" else {}
        self._resources = {ray_resource: 0.001} if ray_resource else {}
        if self._platform in ("gpu", "tpu"):
            self._resources[self._platform.upper()] = 1
        one_a_machine = ray is None or self._platform == "cpu"  # on Ray, accelerators get one each
        self.executors = Pool(ray=ray, env=self._env, resources=self._resources, spread=one_a_machine)
        self._checked: dict[tuple[str, FlagValue], str] = {}
        self._spares: list[Pool] = []

    @cached_property
    def target(self) -> Target:
        found: Target = self.executors.run(xla.find_target, self._platform).unwrap()
        return found

    @cached_property
    def compilers(self) -> Pool:
        """An accelerator's compiler needs the device, which only one process can have."""
        if self.target.platform != "cpu":
            return self.executors
        size = None if self._ray else min(core_count(), GROUP)
        return Pool(size, ray=self._ray, env=self._env, resources=self._resources)

    def refusals(self, pairs: Sequence[tuple[str, FlagValue]]) -> dict[tuple[str, FlagValue], str]:
        """The flag values that the installed compiler does not take, each with its reason."""
        asked = {
            pair: self.compilers.submit(xla.check_flag, self.target, *pair, timeout=LEAST_TIMEOUT)
            for pair in pairs
            if pair not in self._checked
        }
        self._checked |= {pair: _blameless(future.result()).error for pair, future in asked.items()}
        return {pair: self._checked[pair] for pair in pairs if self._checked[pair]}

    def run_in_new_process(self, function: Callable[..., Any], *args: Any, **options: Any) -> Outcome:
        """Loading JAX takes longer than a timing, so several processes load it at once, between timings."""
        if self.target.platform != "cpu" or self._ray is not None:
            return self.executors.run(function, *args, fresh=True, **options)
        if not self._spares:
            self._spares = [Pool(1, env=self._env) for _ in range(min(core_count(), MOST_SPARES))]
            wait([spare.submit(warm_up, "cpu") for spare in self._spares])
        with closing(self._spares.pop()) as spare:
            return spare.run(function, *args, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in (self.executors, *self._spares):
            pool.close()
        if "compilers" in vars(self):
            self.compilers.close()


def _blameless(outcome: Outcome) -> Outcome:
    """Raise what is no fault of the candidate, so that it is not held against it."""
    if outcome.status == "lost" or outcome.refusal is not None:
        outcome.unwrap()
    return outcome


def _failure(outcome: Outcome, step: str) -> Timing:
    assert outcome.status in ("error", "crash", "timeout")
    return Timing(outcome.status, error=f"while {step}: {outcome.error}", details=outcome.details)


class Bench:
    """One program in a lab. `on_failure` hears of every candidate that fails."""

    def __init__(
        self, lab: Lab, workload: Workload, on_failure: Callable[[Settings, Timing], object] | None = None
    ) -> None:
        self._lab, self._workload, self._on_failure = lab, workload, on_failure
        self._key = secrets.token_hex(8)
        self._executables: dict[str, bytes] = {}
        self.batch = max(GROUP * lab.executors.size, lab.compilers.size)

        module, flags = workload.source(Settings())
        built = lab.compilers.run(xla.compile_module, lab.target, module, flags)
        executable = self._usable(built)
        self._baseline = Baseline(lab.target, workload.program.inputs, workload.example, module, executable)
        # Made-up inputs can send a loop round for ever, so the default has a limit too.
        ran = self._send([], 0, False, False, 10 * max(lab.timeout or 0, LEAST_TIMEOUT))
        self._usable(ran)
        self.compile_timeout = lab.timeout or max(LEAST_TIMEOUT, TIMEOUT_FACTOR * built.seconds)
        self.run_timeout = lab.timeout or max(LEAST_TIMEOUT, 10 * TIMEOUT_FACTOR * ran.seconds)

    def _usable(self, outcome: Outcome) -> Any:
        if not outcome.ok:
            name = self._workload.program.name
            raise PlacementError(f"{name} cannot be tuned with its default settings: {outcome.error}")
        return outcome.value

    def can_build(self, settings: Settings) -> bool:
        return self._workload.program.variant(settings.sizes) is not None

    def screen(self, candidates: Sequence[Settings], seconds_each: float) -> list[Timing]:
        """A quick look at many, shared among the execute workers."""
        ready = self._compile(candidates)
        groups = [ready[start : start + GROUP] for start in range(0, len(ready), GROUP)]
        threads = ThreadPoolExecutor(self._lab.executors.size)
        try:
            timed = threads.map(lambda group: self._time(group, seconds_each * len(group), False), groups)
            return self._told(candidates, [timing for group in timed for timing in group])
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a timing

    def race(self, candidates: Sequence[Settings], seconds: float, fresh: bool = False) -> list[Timing]:
        """Time all in one interleaved run; with `fresh`, in a process that has run nothing else."""
        return self._told(candidates, self._time(self._compile(candidates), seconds, True, fresh))

    def _told(self, candidates: Sequence[Settings], timings: list[Timing]) -> list[Timing]:
        for settings, timing in zip(candidates, timings, strict=True):
            if self._on_failure and not timing.ok:
                self._on_failure(settings, timing)
        return timings

    def _compile(self, candidates: Sequence[Settings]) -> list[bytes | Timing]:
        lab = self._lab
        built: dict[str, bytes | Timing] = dict(self._executables)
        building = {
            settings.key: lab.compilers.submit(
                xla.compile_module,
                lab.target,
                *self._workload.source(settings),
                timeout=self.compile_timeout,
            )
            for settings in candidates
            if settings.key not in built
        }
        for key, future in building.items():
            outcome = _blameless(future.result())
            built[key] = outcome.value if outcome.ok else _failure(outcome, "compiling")
        good = [(key, code) for key, code in built.items() if isinstance(code, bytes)]
        self._executables = dict(good[-KEPT_EXECUTABLES:])
        return [built[settings.key] for settings in candidates]

    def _time(
        self, group: Sequence[bytes | Timing], seconds: float, thorough: bool, fresh: bool = False
    ) -> list[Timing]:
        executables = [code for code in group if isinstance(code, bytes)]
        timings: list[Timing] = []
        if executables:
            outcome = _blameless(
                self._send(executables, seconds, thorough, fresh, self.run_timeout + seconds)
            )
            if outcome.ok:
                timings = outcome.value
            elif len(executables) == 1:
                timings = [_failure(outcome, "running")]
            else:  # find the one to blame
                share = seconds / len(executables)
                timings = [self._time([code], share, thorough, fresh)[0] for code in executables]
        remaining = iter(timings)
        return [next(remaining) if isinstance(code, bytes) else code for code in group]

    def _send(
        self, executables: Sequence[bytes], seconds: float, thorough: bool, fresh: bool, timeout: float
    ) -> Outcome:
        pool = self._lab.executors
        hold = "cpu" if self._lab.target.platform == "cpu" else None  # an accelerator is its worker's own
        task = executables, seconds, thorough
        if not fresh:
            outcome = pool.run(measure, self._key, None, *task, timeout=timeout, hold=hold)
            if not outcome.ok or outcome.value is not None:
                return outcome
        # Loading JAX and the baseline is no part of a candidate's time.
        run = self._lab.run_in_new_process if fresh else pool.run
        return run(measure, self._key, self._baseline, *task, timeout=timeout + LEAST_TIMEOUT, hold=hold)
