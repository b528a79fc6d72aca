"""The measuring itself: compiling plans, running them and timing them. It usually lives in a worker."""

import ctypes
import gc
import math
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat

import numpy as np

from placement.envs.executors.backends import find_backend
from placement.envs.executors.cores import check_cores, mask_of
from placement.envs.executors.interface import Executor, Runnable, Values
from placement.envs.measure.comparison import Comparison, compare_outputs
from placement.envs.measure.machine import describe_machine
from placement.envs.measure.neighbour import busy_core
from placement.envs.measure.timer import MIN_ROUNDS, Measurement, time_calls, time_interleaved
from placement.envs.measure.workload import EXAMPLE, Workload
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.graphs.formats import pieces
from placement.graphs.graph import Graph

ExecutorMaker = Callable[[Graph, Cluster], Executor]

REQUESTS_WITH_STATE = 3
# A period is the time of a burst of requests over their number, so it includes filling the pipeline.
BURST_SECONDS = 0.3
BURST_SIZES = (12, 64)
BURST_WAVES = 3  # a burst has at least this many times the requests that a plan keeps in flight
COMPILES_AT_ONCE = 2


@dataclass(frozen=True)
class Effort:
    """How long plans are timed, as `time_interleaved` takes it."""

    seconds: float = 1.0
    min_rounds: int = MIN_ROUNDS
    race_after: int | None = None


@dataclass(frozen=True)
class Outputs:
    """What a plan computed."""

    arrays: dict[str, np.ndarray]
    precisions: dict[str, str]
    random: tuple[str, ...] = ()  # outputs that differed between two runs, and are left out of `arrays`

    def compare(self, expected: "Outputs", behind: Mapping[str, Collection[str]] | None = None) -> Comparison:
        precisions = (*self.precisions.values(), *expected.precisions.values())
        return compare_outputs(self.arrays, expected.arrays, precisions, behind)


class Bench:
    def __init__(self, graph: Graph, cluster: Cluster, make_executor: ExecutorMaker) -> None:
        self.graph, self._cluster, self._make_executor = graph, cluster, make_executor
        self._compiled: dict[Plan, Runnable] = {}
        self._made_inputs: dict[Workload, Values] = {}
        self._last_workload: dict[Plan, Workload] = {}  # a plan is warm only for what it last ran

    @cached_property
    def _executor(self) -> Executor:
        return self._make_executor(self.graph, self._cluster)

    def _inputs(self, workload: Workload) -> Values:
        if workload not in self._made_inputs:
            self._made_inputs[workload] = workload.inputs(self.graph, self._executor)
        return self._made_inputs[workload]

    def keep_only(self, plans: Sequence[Plan]) -> None:
        unwanted = [plan for plan in self._compiled if plan not in plans]
        for plan in unwanted:
            self._compiled.pop(plan).close()
            self._last_workload.pop(plan, None)
        if unwanted:
            self._return_memory()

    def _return_memory(self) -> None:
        """The C library keeps freed blocks, and compiling frees several copies of the weights."""
        if self.graph.weight_bytes > 2**24:
            gc.collect()
            if sys.platform == "linux":
                with suppress(AttributeError):
                    ctypes.CDLL(None).malloc_trim(0)

    def _runnable(self, plan: Plan) -> Runnable:
        if plan not in self._compiled:
            self._compiled[plan] = self._executor(plan)
            self._return_memory()
        return self._compiled[plan]

    def compile(self, plans: Sequence[Plan], keep: Sequence[Plan] = ()) -> None:
        """Compile ONNX and OpenVINO plans side by side. One that fails is left to fail when it is used."""
        self.keep_only([*plans, *keep])
        new = [plan for plan in plans if plan not in self._compiled]
        if len(new) > 1 and self.graph.source.format in pieces.FORMATS:
            with ThreadPoolExecutor(COMPILES_AT_ONCE) as threads:
                jobs = {plan: threads.submit(self._executor, plan) for plan in new}
            self._compiled |= {plan: job.result() for plan, job in jobs.items() if job.exception() is None}
            self._return_memory()

    def outputs(self, plan: Plan, keep: Sequence[Plan], workload: Workload, twice: bool) -> Outputs:
        self.keep_only([plan, *keep])
        runnable, inputs = self._runnable(plan), self._inputs(workload)
        requests = REQUESTS_WITH_STATE if any(op.state_bytes for op in self.graph.ops) else 1

        def run() -> dict[str, np.ndarray]:
            runnable.reset()
            return runnable.to_numpy([runnable(inputs) for _ in range(requests)][-1])

        first, random = run(), []
        if twice:
            random = compare_outputs(run(), first, runnable.precisions.values()).mismatched
        self._last_workload[plan] = workload
        steady = {name: array for name, array in first.items() if name not in random}
        return Outputs(steady, dict(runnable.precisions), tuple(random))

    def time(
        self,
        plans: Sequence[Plan],
        effort: Effort,
        workload: Workload = EXAMPLE,
        busy: bool = False,
        keep: Sequence[Plan] = (),
    ) -> list[Measurement]:
        """With `busy`, another program spins on the last core that the first plan uses."""
        self.compile(plans, keep)
        runnables, inputs = [self._runnable(plan) for plan in plans], self._inputs(workload)
        calls: list[Callable[[], object]] = [partial(runnable, inputs) for runnable in runnables]
        for plan, call in zip(plans, calls, strict=True):
            if self._last_workload.get(plan) != workload:
                call()
                self._last_workload[plan] = workload
        bursts = [1] * len(plans)
        if plans[0].objective == "throughput":
            (seconds,) = time_calls(calls[0])
            bursts = [burst_size(seconds, runnable.depth) for runnable in runnables]
            calls = [partial(_burst, *pair, inputs) for pair in zip(runnables, bursts, strict=True)]
        with busy_core(self._last_core(plans[0])) if busy else nullcontext():
            timings = time_interleaved(
                calls,
                effort.seconds,
                effort.min_rounds,
                warm_up_calls=int(max(bursts) > 1),
                race_after=effort.race_after if len(set(bursts)) == 1 else None,
            )
        libraries = (find_backend(d.backend).LIBRARY for d in self._cluster.devices if d.backend)
        machine = describe_machine(libraries)
        return [
            Measurement(tuple(x / burst for x in timed.samples), None, dict(runnable.precisions), machine)
            for runnable, burst, timed in zip(runnables, bursts, timings, strict=True)
        ]

    def _last_core(self, plan: Plan) -> set[int] | None:
        cores = [core for stage in plan.stages for core in self._cluster.device(stage.device).cores]
        return mask_of(Device("neighbour", cores=(max(cores),))) if cores else None

    def time_ops(self, device: Device) -> np.ndarray:
        self.keep_only(())
        check_cores(device)
        try:
            return find_backend(device.backend, self.graph).time_ops(self.graph, device)
        finally:
            self._return_memory()


def burst_size(request_seconds: float, depth: int) -> int:
    """Whole waves of the requests that a plan keeps in flight, so that no copy idles through the last one."""
    wanted = np.clip(BURST_SECONDS / request_seconds, *BURST_SIZES)
    return depth * max(BURST_WAVES, math.ceil(wanted / depth))


def _burst(runnable: Runnable, count: int, inputs: Values) -> None:
    deque(runnable.stream(repeat(inputs, count)), maxlen=0)
