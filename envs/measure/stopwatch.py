"""Measuring the plans of one graph. A plan that fails, crashes or hangs is a result, and not an error."""

from collections.abc import Iterator, Sequence
from typing import Self

from placement.envs.executors.backends import make_executor
from placement.envs.measure.bench import BURST_SIZES, Effort
from placement.envs.measure.isolation import RemoteBench
from placement.envs.measure.limits import TimeLimits
from placement.envs.measure.timer import MIN_ROUNDS, Measurement
from placement.envs.measure.workers import Outcome
from placement.envs.measure.workload import EXAMPLE, Workload
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.graphs.graph import Graph

# Plans that take turns are all compiled, and each holds about two copies of the weights.
RESIDENT_BYTES = 1.5e9
MAX_RESIDENT = 8


class Stopwatch:
    def __init__(
        self, graph: Graph, cluster: Cluster, objective: str = "latency", ray: str | None = None
    ) -> None:
        self._graph, self._cluster, self._objective = graph.source.original or graph, cluster, objective
        self._bench = RemoteBench(self._graph, cluster, make_executor, ray)
        self._limits = TimeLimits()
        self._resident: list[Plan] = []  # the plans that the worker has compiled, the latest last
        # How many plans can stay compiled at once.
        self.room = max(2, min(MAX_RESIDENT, int(RESIDENT_BYTES / (2 * graph.weight_bytes + 1))))

    def _bare(self, plan: Plan) -> Plan:
        """Only what decides how it runs, so that equal plans are compiled once."""
        plan = plan.checked(self._graph, self._cluster)
        return Plan(plan.stages, objective=self._objective, fallbacks=plan.fallbacks, rewrites=plan.rewrites)

    def time_ops(self, device: Device) -> Outcome:
        """Its value is that of `Backend.time_ops`."""
        return self._bench.call("time_ops", device, timeout=self._limits.of())

    def _kept(self, plans: Sequence[Plan], beside: Sequence[Plan]) -> list[Plan]:
        """Which other plans stay compiled: those in `beside`, then the latest while there is room."""
        others = [plan for plan in self._resident if plan not in plans]
        kept = [plan for plan in others if plan in beside]
        spare = [plan for plan in reversed(others) if plan not in beside]
        return [*reversed(spare[: max(0, self.room - len(kept) - len(plans))]), *kept]

    def compile(self, plans: Sequence[Plan], beside: Sequence[Plan] = ()) -> None:
        """Compile the first of these ahead of their use, several at a time, as far as there is room."""
        plans = [self._bare(plan) for plan in plans[: max(0, self.room - len(beside))]]
        if len(set(plans) - set(self._resident)) > 1:
            kept = self._kept(plans, beside)
            outcome = self._bench.call("compile", plans, kept, timeout=len(plans) * self._limits.of(plans))
            self._resident = [*kept, *plans] if outcome.ok else []

    def outputs(
        self, plan: Plan, beside: Sequence[Plan] = (), workload: Workload = EXAMPLE, twice: bool = True
    ) -> Outcome:
        """Compile and run a plan; the value is its `Outputs`. The plans `beside` it stay compiled.

        Running it `twice` finds the outputs that are random.
        """
        plan = self._bare(plan)
        kept = self._kept([plan], beside)
        outcome = self._bench.call("outputs", plan, kept, workload, twice, timeout=self._limits.of([plan]))
        if outcome.ok:
            self._limits.record([plan], outcome.seconds)
        self._resident = [*kept, plan] if outcome.ok else kept
        return outcome

    def measure(
        self,
        plans: Sequence[Plan],
        seconds: float = 1.0,
        min_rounds: int = MIN_ROUNDS,
        *,
        race_after: int | None = None,
        workload: Workload = EXAMPLE,
        busy: bool = False,
    ) -> list[Measurement]:
        """Time the plans against each other, for about `seconds` in all once they are compiled."""
        plans = [self._bare(plan) for plan in plans]
        distinct, effort = list(dict.fromkeys(plans)), Effort(seconds, min_rounds, race_after)
        results = {}
        outcome = self._time(distinct, effort, workload, busy)
        if not outcome.ok and len(distinct) > 1:  # find out whose fault it is
            for plan in distinct:
                if not (alone := self._time([plan], Effort(0.0, 1), workload, False)).ok:
                    results[plan] = Measurement(error=alone.error)
            distinct = [plan for plan in distinct if plan not in results]
            outcome = self._time(distinct, effort, workload, busy)
        timed = outcome.value if outcome.ok else [Measurement(error=outcome.error)] * len(distinct)
        results.update(zip(distinct, timed, strict=True))
        return [results[plan] for plan in plans]

    def _time(self, plans: list[Plan], effort: Effort, workload: Workload, busy: bool) -> Outcome:
        if not plans:
            return Outcome("ok", [])
        runs = len(plans) * (BURST_SIZES[0] if self._objective == "throughput" else 1)
        timeout = effort.seconds + runs * self._limits.of(plans)
        kept = self._kept(plans, ())
        outcome = self._bench.call("time", plans, effort, workload, busy, kept, timeout=timeout)
        self._resident = [*kept, *plans] if outcome.ok else []
        if outcome.ok:
            self._limits.record(plans, outcome.seconds)
        return outcome

    def heats(self, anchor: Plan, plans: Sequence[Plan]) -> Iterator[list[Plan]]:
        """Groups that fit in memory together. Each starts with `anchor`, through which they compare."""
        others = [plan for plan in dict.fromkeys(plans) if plan != anchor]
        for first in range(0, max(1, len(others)), self.room - 1):
            yield [anchor, *others[first : first + self.room - 1]]

    def close(self) -> None:
        self._bench.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
