"""What the cache holds from earlier runs: a profile that may have gone stale, and splits that lost."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from placement.envs.costs.cache import cached
from placement.envs.costs.profile import ProfiledCosts, profile_costs
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate

# A profile is stale if all predictions are off by the first factor, or any one by the second.
# The second is larger because a busy moment easily spoils one timing.
ALL_STALE, ONE_STALE = 1.5, 2.0
STALE_SECONDS = 1e-3  # smaller differences are within the noise of one call
STALE_NOTE = "the cached profile was far from what was measured now, so the model was profiled again"


def may_be_stale(problem: Problem) -> bool:
    """Throughput cannot show it: it runs copies side by side, which the simulator does not model."""
    return (
        isinstance(problem.costs, ProfiledCosts)
        and problem.costs.from_cache
        and problem.objective == "latency"
    )


def is_stale(problem: Problem, measured: Mapping[Plan, float]) -> bool:
    """Whether the costs are from the cache, and mispredict these unsplit plans."""
    if not may_be_stale(problem):
        return False
    pairs = [sorted((simulate(problem, plan).seconds, seconds)) for plan, seconds in measured.items()]
    errors = [more / less if more > less + STALE_SECONDS else 1.0 for less, more in pairs] or [1.0]
    return min(errors) > ALL_STALE or max(errors) > ONE_STALE


def profiled_again(problem: Problem, refresh: bool = True) -> Problem:
    return problem.with_costs(profile_costs(problem.graph, problem.cluster, refresh))


class Losers:
    """Splits that lost under this profile, which would lead a new search to them again."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._known = set(self._entry([], refresh=False)["plans"])

    def _entry(self, plans: list[str], refresh: bool) -> dict[str, Any]:
        problem = self._problem
        if not isinstance(problem.costs, ProfiledCosts):
            return {"plans": []}
        key = ["losers", problem.objective, hashlib.sha256(problem.seconds.tobytes()).hexdigest()]
        return cached(key, [], lambda: {"plans": plans}, refresh)

    def __contains__(self, plan: Plan) -> bool:
        return _digest(plan) in self._known

    def add(self, plans: Iterable[Plan]) -> None:
        self._known.update(map(_digest, plans))
        self._entry(sorted(self._known), refresh=True)


def _digest(plan: Plan) -> str:
    return hashlib.sha256(repr((plan.stages, plan.rewrites)).encode()).hexdigest()[:16]
