"""Checking plans and timing them against each other, in heats."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from placement.envs.measure.timer import Measurement
from placement.envs.measure.workload import EXAMPLE, Workload
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.graphs.formats.dims import ranges_in
from placement.graphs.support import progress
from placement.graphs.support.errors import some
from placement.proof.baselines import likely_baselines
from placement.proof.reference import Reference

SECONDS_A_PLAN = 0.15
ROUNDS = 3
ROUNDS_BEFORE_DROPPING = 2


def describe(plan: Plan) -> str:
    devices = ", ".join(dict.fromkeys(stage.device for stage in plan.stages))
    if plan.rewrites:
        return f"{len(plan.rewrites[-1]['shares'])} shards on {devices}"
    return f"unsplit on {devices}" if len(plan.stages) == 1 else f"{len(plan.stages)} stages on {devices}"


class Race:
    """The record of the plans that were tried on one workload: each has `seconds`, or is in `failures`."""

    def __init__(
        self, problem: Problem, reference: Reference, workload: Workload = EXAMPLE, step: str = "measuring"
    ) -> None:
        self.problem, self.reference, self.workload = problem, reference, workload
        self.baselines = list(likely_baselines(problem))  # the unsplit plans that a split must beat
        self.ranges = ranges_in(problem.graph.source.dims)
        self.seconds: dict[Plan, float] = {}  # all on the scale of the first heat
        self.failures: dict[Plan, str] = {}
        self.interrupted = False
        self.step = step  # for progress reports
        self.allowed = cache(lambda plan: simulate(problem, plan).feasible)  # by the hard limits

    def best(self, among: Iterable[Plan] | None = None) -> Plan | None:
        """The fastest of those, or else of all that keep the hard limits."""
        plans = filter(self.allowed, self.seconds) if among is None else filter(self.seconds.get, among)
        return min(plans, key=self.seconds.__getitem__, default=None)

    def fail(self, plan: Plan, reason: str) -> None:
        self.failures[plan] = reason
        self.seconds.pop(plan, None)

    def check(self, plan: Plan, workload: Workload, beside: Sequence[Plan] = ()) -> bool:
        """Whether it runs and gives the right outputs; if not, it has failed."""
        progress.report(f"{self.step}: checking the outputs of {describe(plan)}")
        if not (outcome := self.reference.run(plan, workload, beside)).ok:
            self.fail(plan, outcome.error)
            return False
        comparison = self.reference.compare(plan, outcome.value, workload, [*beside, plan])
        if comparison is None and plan.rewrites:
            self.fail(plan, "the unsplit model gives no outputs to check shards against")
        elif comparison is not None and not comparison.matches:
            wrong, runtime = some(comparison.mismatched), self.reference.runtime
            self.fail(plan, f"its outputs {wrong} differ from the unsplit model's on {runtime}")
        return plan not in self.failures

    def _admit(self, plan: Plan, beside: Sequence[Plan]) -> bool:
        """Whether it may be timed. Shards are checked on inputs that vary along the batch."""
        varied = [Workload(self.workload.sizes, rewrite["dim"]) for rewrite in plan.rewrites]
        return all(self.check(plan, workload, beside) for workload in varied or [self.workload])

    def run(self, plans: Iterable[Plan]) -> None:
        """Time new plans in heats, each against the fastest so far."""
        stopwatch = self.reference.stopwatch
        waiting = [plan for plan in dict.fromkeys(plans) if plan not in (*self.seconds, *self.failures)]
        while waiting:
            leader = self.best(self.seconds)
            heat = [] if leader is None else [leader]
            progress.report(f"{self.step}: compiling {len(waiting)} plans")
            stopwatch.compile(waiting, heat)
            while waiting and len(heat) < stopwatch.room:
                if self._admit(plan := waiting.pop(0), heat):
                    heat.append(plan)
            if heat and heat != [leader]:
                seconds = SECONDS_A_PLAN * len(heat)
                self._record(
                    self.time(heat, self.workload, seconds, ROUNDS, race_after=ROUNDS_BEFORE_DROPPING)
                )

    def time(
        self, plans: Sequence[Plan], workload: Workload, seconds: float, rounds: int, **options: Any
    ) -> dict[Plan, Measurement]:
        """Fresh timings of those that do not fail."""
        progress.report(f"{self.step}: timing {'; '.join(map(describe, plans))}")
        timed = self.reference.stopwatch.measure(plans, seconds, rounds, workload=workload, **options)
        for plan, measurement in zip(plans, timed, strict=True):
            if measurement.error is not None:
                self.fail(plan, measurement.error)
        return {plan: measurement for plan, measurement in zip(plans, timed, strict=True) if measurement.ok}

    def _record(self, timed: dict[Plan, Measurement]) -> None:
        """Heats compare through their first plan, which cancels changes in the machine's speed."""
        if timed:
            anchor, pace = next(iter(timed.items()))
            scale = self.seconds.get(anchor, pace.seconds)
            self.seconds |= {plan: scale * pace.speedup_over(other) for plan, other in timed.items()}


def run_heats(
    problem: Problem, reference: Reference, workload: Workload, splits: Sequence[Plan], spares: Sequence[Plan]
) -> Race:
    """Check and time the unsplit model, then the splits. The `spares` run only if nothing else does."""
    race = Race(problem, reference, workload, step="proof 2 of 4, the heats")
    try:
        race.run(race.baselines)
        race.run(splits)
        if race.best() is None:
            race.run(spares)
    except KeyboardInterrupt:
        race.interrupted = True
    return race
