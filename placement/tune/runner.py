"""Compiling and timing one program's candidates in the workers. A candidate that fails is a result."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from placement.envs.measure.workers import Outcome
from placement.graphs.support.errors import PlacementError
from placement.tune import xla
from placement.tune.jobs.stablehlo import without_printed_arrays
from placement.tune.jobs.store import CompilerSettings
from placement.tune.measuring import Baseline, Timing, measure
from placement.tune.workers import GROUP_SIZE, MIN_TIMEOUT, TuningWorkers, raise_worker_errors
from placement.tune.workload import TuningWorkload

TIMEOUT_FACTOR = 20  # a candidate has hung once it takes this many times as long as the default
FIRST_RUN_TIMEOUT_FACTOR = 10
KEPT_EXECUTABLES = 32


def _failure(outcome: Outcome, step: str) -> Timing:
    assert outcome.status in ("error", "crash", "timeout")
    error, details = map(without_printed_arrays, (outcome.error, outcome.details))
    return Timing(outcome.status, error=f"while {step}: {error}", details=details)


class TrialRunner:
    """`on_failure` is called for every candidate that fails."""

    def __init__(
        self,
        workers: TuningWorkers,
        workload: TuningWorkload,
        on_failure: Callable[[CompilerSettings, Timing], object] | None = None,
    ) -> None:
        self._workers, self._workload, self._on_failure = workers, workload, on_failure
        self.in_process = workers.in_process
        self._key = secrets.token_hex(8)
        self._executables: dict[str, bytes] = {}
        self.batch = max(GROUP_SIZE * workers.executors.size, workers.compilers.size)

        module, flags = workload.source(CompilerSettings())
        built = workers.compilers.run(xla.compile_module, workers.target, module, flags)
        executable = self._usable(built)
        self._baseline = Baseline(
            workers.target, workload.program.inputs, workload.example, module, executable
        )
        # Random inputs can send a loop round for ever, so the default has a limit too.
        ran = self._send(
            [], 0, False, False, FIRST_RUN_TIMEOUT_FACTOR * max(workers.timeout or 0, MIN_TIMEOUT)
        )
        self._usable(ran)
        self.compile_timeout = workers.timeout or max(MIN_TIMEOUT, TIMEOUT_FACTOR * built.seconds)
        self.run_timeout = workers.timeout or max(MIN_TIMEOUT, 10 * TIMEOUT_FACTOR * ran.seconds)

    def _usable(self, outcome: Outcome) -> Any:
        if not outcome.ok:
            name = self._workload.program.name
            raise PlacementError(f"{name} cannot be tuned with its default settings: {outcome.error}")
        return outcome.value

    def can_build(self, settings: CompilerSettings) -> bool:
        return self._workload.program.variant(settings.sizes) is not None

    def screen(self, candidates: Sequence[CompilerSettings], seconds_each: float) -> list[Timing]:
        """Short timings of many candidates, shared among the execute workers."""
        ready = self._compile(candidates)
        groups = [ready[start : start + GROUP_SIZE] for start in range(0, len(ready), GROUP_SIZE)]
        threads = ThreadPoolExecutor(self._workers.executors.size)
        try:
            timed = threads.map(lambda group: self._time(group, seconds_each * len(group), False), groups)
            return self._report_failures(candidates, [timing for group in timed for timing in group])
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a timing

    def compare(
        self, candidates: Sequence[CompilerSettings], seconds: float, fresh: bool = False
    ) -> list[Timing]:
        """Time all in one interleaved run; with `fresh`, in a process that has run nothing else."""
        return self._report_failures(candidates, self._time(self._compile(candidates), seconds, True, fresh))

    def _report_failures(self, candidates: Sequence[CompilerSettings], timings: list[Timing]) -> list[Timing]:
        for settings, timing in zip(candidates, timings, strict=True):
            if self._on_failure and not timing.ok:
                self._on_failure(settings, timing)
        return timings

    def _compile(self, candidates: Sequence[CompilerSettings]) -> list[bytes | Timing]:
        workers = self._workers
        built: dict[str, bytes | Timing] = dict(self._executables)
        building = {
            settings.key: workers.compilers.submit(
                xla.compile_module,
                workers.target,
                *self._workload.source(settings),
                timeout=self.compile_timeout,
            )
            for settings in candidates
            if settings.key not in built
        }
        for key, future in building.items():
            outcome = raise_worker_errors(future.result())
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
            outcome = raise_worker_errors(
                self._send(executables, seconds, thorough, fresh, self.run_timeout + seconds)
            )
            if outcome.ok:
                timings = outcome.value
            elif len(executables) == 1:
                timings = [_failure(outcome, "running")]
            else:  # time each alone, to find the one that failed
                share = seconds / len(executables)
                timings = [self._time([code], share, thorough, fresh)[0] for code in executables]
        remaining = iter(timings)
        return [next(remaining) if isinstance(code, bytes) else code for code in group]

    def _send(
        self, executables: Sequence[bytes], seconds: float, thorough: bool, fresh: bool, timeout: float
    ) -> Outcome:
        pool = self._workers.executors
        hold = "cpu" if self._workers.target.platform == "cpu" else None  # an accelerator is its worker's own
        task = executables, seconds, thorough
        if not fresh:
            outcome = pool.run(measure, self._key, None, *task, timeout=timeout, hold=hold)
            if not outcome.ok or outcome.value is not None:
                return outcome
        # This worker must first load JAX and the baseline, so its time limit is longer.
        run = self._workers.run_in_new_process if fresh else pool.run
        return run(measure, self._key, self._baseline, *task, timeout=timeout + MIN_TIMEOUT, hold=hold)
