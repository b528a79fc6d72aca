"""Running a placer once or several times within the user's one budget."""

import math
from dataclasses import replace
from typing import Any

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import Schedule, simulate
from placement.graphs.support.errors import (
    InfeasibleError,
    InputError,
    repeating_interrupts,
    unwrapping_interrupts,
)
from placement.placers.bounds import largest_ops, lower_bound
from placement.placers.budget import Budget, Placer

SEARCHES_WHEN_MEASURING = 3


class PlacerRuns:
    """It adds up what the runs spend, and is the `Search` that the proof asks for more plans."""

    def __init__(
        self,
        placer: Placer,
        name: str,
        evaluations: int | None,
        seconds: float | None,
        seed: int,
        repeats: bool,
    ) -> None:
        self.placer, self.name, self.seed = placer, name, seed
        self.evaluations, self.seconds = evaluations, seconds
        self.repeats, self.mixes = repeats, name == "auto"
        self.runs_left = SEARCHES_WHEN_MEASURING if repeats else 1
        self._explained: list[Plan] = []  # plans for which a policy gave its groups and confidence
        self.spent, self.elapsed, self.bound, self.interrupted = 0, 0.0, 0.0, False

    def run(self, problem: Problem, start: Plan | None = None) -> list[Plan]:
        """The placer's own plan, then the other good ones that it scored."""
        budget = self._next_budget(problem)
        try:
            with unwrapping_interrupts(), repeating_interrupts():
                if start is not None and budget.evaluations_left > 1:
                    budget.simulate(start)
                plan = self.placer(problem, budget)
        except KeyboardInterrupt:
            if not (budget.candidates and budget.candidates[0].feasible):
                raise
            self.interrupted, plan = True, budget.best_plan()
        self.bound = self.bound or max(budget.bound, lower_bound(problem))
        self.spent += budget.spent
        self.elapsed += budget.elapsed
        if not isinstance(plan, Plan):
            raise InputError(f"the placer {self.name} must return a Plan, and returned {type(plan).__name__}")
        schedule = simulate(problem, replace(plan, cluster=None, results={}))
        if "policy" in plan.results:
            self._explained.append(plan)
        if not schedule.feasible:
            raise self._does_not_fit(problem, schedule)
        if not problem.cluster.is_real:
            return [schedule.plan]
        others = [candidate.to_plan(problem) for candidate in budget.candidates if candidate.feasible]
        return [schedule.plan, *(other for other in others if other != schedule.plan)]

    def _next_budget(self, problem: Problem) -> Budget:
        """While there may be another search, part of what is left is kept for it."""
        parts = max(2 if self.repeats else 1, self.runs_left)
        self.runs_left -= 1
        evaluations = None if self.evaluations is None else -(-(self.evaluations - self.spent) // parts)
        seconds = None if self.seconds is None else (self.seconds - self.elapsed) / parts
        return Budget(problem, evaluations, seconds, self.seed)

    def _does_not_fit(self, problem: Problem, closest: Schedule) -> InfeasibleError:
        advice = "" if self.name == "auto" else " The method auto searches harder."
        memory = f" {largest_ops(problem)}." if closest.excess_bytes else ""
        return InfeasibleError(
            f"the model does not fit in any plan that {self.name} found. In the closest, "
            f"{'; '.join(closest.violations)}.{memory}{advice}"
        )

    def explanation(self, plan: Plan) -> dict[str, Any]:
        """What a policy said of its own plan, if this one places the ops alike."""
        alike = (own for own in self._explained if not plan.rewrites and own.devices == plan.devices)
        return next(({"policy": own.results["policy"]} for own in alike), {})

    def again(self, problem: Problem, start: Plan | None = None) -> list[Plan]:
        """As `run`, but with no plans if the budget is spent or none fits."""
        out_of_time = self.seconds is not None and self.elapsed >= self.seconds
        out_of_evaluations = self.spent >= (self.evaluations or math.inf)
        if self.interrupted or out_of_time or out_of_evaluations:
            return []
        try:
            return self.run(problem, start)
        except InfeasibleError:
            return []
