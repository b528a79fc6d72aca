"""From placements to their scores, in the simulator or on real devices."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import plan_from
from placement.graphs.support.errors import InputError

if TYPE_CHECKING:
    from placement.envs.measure.stopwatch import Stopwatch

SECONDS_PER_PLAN = 0.05

PlanTimer = Callable[[Plan], float]  # a plan's measured seconds; inf if it failed


class ScoredPlacement(NamedTuple):
    devices: np.ndarray  # (ops,)
    order: np.ndarray  # (ops,)
    seconds: float
    excess_bytes: float
    violations: int
    is_measured: bool
    unsplit_seconds: float  # predicted, or measured beside it

    @property
    def feasible(self) -> bool:
        return self.excess_bytes == 0 and self.violations == 0


def check_measurable(problem: Problem) -> None:
    if not (problem.cluster.is_real and problem.graph.source.model is not None):
        raise InputError(f"to be measured, {problem.graph.name} needs a runnable model and real devices")


class Measurer:
    """Times plans with a function of the user's, or on the real devices of one problem after another."""

    def __init__(self, timer: PlanTimer | None) -> None:
        self._timer = timer
        self._stopwatch: Stopwatch | None = None
        self._problem: Problem | None = None

    def retime(
        self, problem: Problem, scored: Sequence[ScoredPlacement], unsplit: Plan
    ) -> list[ScoredPlacement]:
        """Each is timed beside the `unsplit` plan, so that the machine's drift cancels in their ratio.

        A placement that breaks a hard limit is never run. One that fails to run counts as a violation. Both
        keep their predicted seconds.
        """
        timed: dict[Plan, list[float]] = {}

        def retimed(placed: ScoredPlacement) -> ScoredPlacement:
            plan = plan_from(problem, placed.devices, placed.order)
            if plan not in timed:
                timed[plan] = self._time(problem, [plan] if plan == unsplit else [plan, unsplit])
            seconds, beside = timed[plan][0], timed[plan][-1]
            if not np.isfinite(seconds):
                return placed._replace(violations=1)
            beside = beside if np.isfinite(beside) else placed.unsplit_seconds
            return placed._replace(seconds=seconds, is_measured=True, unsplit_seconds=beside)

        return [retimed(placed) if placed.feasible else placed for placed in scored]

    def _time(self, problem: Problem, plans: list[Plan]) -> list[float]:
        if self._timer is not None:
            return [self._timer(plan) for plan in plans]
        if self._stopwatch is None or self._problem is not problem:
            from placement.envs.measure.stopwatch import Stopwatch

            self.close()
            self._stopwatch = Stopwatch(problem.graph, problem.cluster, problem.objective)
            self._problem = problem
        return [timing.seconds for timing in self._stopwatch.measure(plans, SECONDS_PER_PLAN * len(plans))]

    def close(self) -> None:
        if self._stopwatch is not None:
            self._stopwatch.close()
            self._stopwatch = None
