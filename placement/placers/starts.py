"""Running a quick method on a part of a search's budget, for the plans that the search starts from."""

from importlib.util import find_spec

from placement.envs.problem.plan import Plan
from placement.placers.budget import Budget
from placement.placers.methods import find_placer

START_EVALUATIONS = 16


def installed(*methods: str) -> list[str]:
    """pymetis has no wheel for some systems."""
    return [name for name in methods if name != "metis" or find_spec("pymetis")]


class _Part(Budget):
    def best_plan(self) -> Plan:
        """Only its candidates are read, and listing a large graph's stages by name takes long."""
        return Plan(())


def try_start(
    budget: Budget, method: str, evaluations: float, seconds: float | None = None, label: str = ""
) -> None:
    with budget.paused():
        placer = find_placer(method)
    part = _Part(budget.problem, int(min(evaluations, budget.evaluations_left)), seconds, budget.seed)
    part.activity = f"trying {method}{label}"
    part.count(0)
    try:
        placer(budget.problem, part)
    finally:  # also on Ctrl-C
        budget.spent += part.spent
        for candidate in part.candidates[:2]:
            budget.keep(candidate)
