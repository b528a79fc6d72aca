"""The two baselines: one device, and random placements."""

import numpy as np

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import evaluate
from placement.envs.simulator.orders import upward_order
from placement.placers.budget import Budget
from placement.placers.list_scheduling import grant, or_packed

RANDOM_SAMPLES = 1000
OPS_PER_BATCH = 200_000


def unsplit_placements(problem: Problem) -> np.ndarray:
    """All ops on one device, for each device that may run them all, the fastest first.

    If there is none, each device takes the ops that it may run, and the others go where they are fastest.
    """
    t, count = problem.tables, len(problem.cluster)
    by_group = np.zeros((problem.groups.max() + 1, count))
    np.add.at(by_group, problem.groups, np.where(problem.allowed, problem.seconds, np.inf))
    fallback = by_group.argmin(axis=1)[problem.groups]
    whole = np.flatnonzero(problem.allowed.all(axis=0))
    homes = whole if len(whole) else np.arange(count)
    rows = np.array([np.where(problem.allowed[:, home], home, fallback) for home in homes], np.int32)
    seconds = problem.seconds[np.arange(len(fallback)), rows].sum(axis=1) + t.launch[homes]
    return rows[np.lexsort((seconds, t.capacity[homes] < problem.graph.weight_bytes))]


def unsplit_seconds(problem: Problem) -> float:
    """Predicted, on the best device that can hold the model; inf if none can."""
    placements = unsplit_placements(problem)
    scores = evaluate(problem, placements)
    alone = scores.feasible & (placements == placements[:, :1]).all(axis=1)
    return float(scores.seconds[alone].min(initial=np.inf))


def single(problem: Problem, budget: Budget) -> Plan:
    """The whole model on the best one device."""
    budget.evaluate(unsplit_placements(problem)[: int(min(budget.evaluations_left, len(problem.cluster)))])
    return budget.best_plan()


def random(problem: Problem, budget: Budget) -> Plan:
    """The best of many placements, each op on a device drawn from those that it may use."""
    rng = np.random.default_rng(budget.seed)
    t, order = problem.tables, upward_order(problem)
    first_members = t.members[t.member_ptr[:-1]]
    chances = problem.allowed[first_members].cumsum(axis=1)
    left = RANDOM_SAMPLES if (budget.evaluations, budget.seconds) == (None, None) else budget.evaluations_left
    if left > 1 and t.has_memory_limit:
        left -= 1  # for `or_packed`
    while left and not (budget.spent and budget.exhausted):
        count = int(min(left, max(1, OPS_PER_BATCH // problem.seconds.size)))
        draws = rng.integers(chances[:, -1], size=(count, len(chances)))
        devices, orders = (draws[..., None] >= chances).sum(axis=2)[:, problem.groups], order
        if t.has_memory_limit or t.max_stages.min() < len(order):
            fitted = [grant(problem, row, order)[:2] for row in devices]
            devices, orders = map(np.array, zip(*fitted, strict=True))
        budget.evaluate(devices, orders)
        left -= count
    return or_packed(problem, budget)
