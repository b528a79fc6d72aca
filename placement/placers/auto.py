"""The default method: start from the quick placers, then anneal the best."""

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator.orders import fastest_seconds
from placement.envs.simulator.state import may_overflow
from placement.graphs.support.loops import repeated
from placement.placers import exact
from placement.placers.annealing import compiling_ahead, is_near_bound, refine
from placement.placers.bounds import lower_bound
from placement.placers.budget import Budget
from placement.placers.minimum_cut import minimum_cut, takes_turns
from placement.placers.starts import START_EVALUATIONS, installed, try_start

LIST_SCHEDULES = 7  # about what the starts ask of the one loop that they share
START_SHARE = 0.15  # of the time left
# Above this size the starts that seldom win or cannot gain are left out, and `sweep` makes fewer passes.
LARGE_OPS = 100_000
FEWEST_START_EVALUATIONS = 12


def auto(problem: Problem, budget: Budget) -> Plan:
    budget.bound = lower_bound(problem)
    if takes_turns(problem):
        minimum_cut(problem, budget)
        if budget.solved or not budget.evaluations_left:
            return budget.best_plan()
    with compiling_ahead(problem, budget), repeated(LIST_SCHEDULES):
        _try_starts(problem, budget)
    refine(problem, budget)
    is_provable = len(problem.graph) <= exact.PROVABLE_OPS and len(problem.cluster) <= exact.MAX_DEVICES
    if is_provable and not (budget.candidates[0].feasible or budget.exhausted):
        _try(budget, "exact")
    return budget.best_plan()


def _try_starts(problem: Problem, budget: Budget) -> None:
    _try(budget, "heft")
    if budget.evaluations_left:  # even when time is up: no plan may lose to one device
        _try(budget, "single")
    starts = _starts(problem)
    for number, name in enumerate(starts, 1):
        if budget.exhausted or budget.solved or (len(problem.graph) > LARGE_OPS and is_near_bound(budget)):
            break
        _try(budget, name, START_SHARE, f", start {number} of {len(starts)}")


def _starts(problem: Problem) -> list[str]:
    starts = ["contiguous"] * _runs_may_gain(problem) + ["sweep", "heft-links"]
    if len(problem.graph) <= LARGE_OPS:
        starts += installed("cpop", "etf", "metis")
    return starts


def _runs_may_gain(problem: Problem) -> bool:
    """Runs of ops that follow each other gain no latency on a device that is the fastest for every op."""
    t = problem.tables
    is_fastest = (problem.allowed & (problem.seconds == fastest_seconds(problem)[:, None])).all(axis=0)
    return bool(t.prefers_few_cuts or may_overflow(problem.graph.arrays, t) or not is_fastest.any())


def _try(budget: Budget, method: str, share: float = 1.0, label: str = "") -> None:
    seconds = None if budget.seconds is None else max(budget.seconds_left * share, 1e-3)
    most = max(FEWEST_START_EVALUATIONS, START_EVALUATIONS * min(1.0, LARGE_OPS / len(budget.problem.graph)))
    try_start(budget, method, most, seconds, label)
