"""The two-way sweep with a fixed rule: a list scheduler that runs forwards and backwards in turn."""

import itertools
from collections.abc import Callable

import numpy as np

from placement.envs.gym.construct.driver import Sweeps
from placement.envs.gym.construct.player import Player
from placement.envs.gym.construct.state import PRIORITY, Openings
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.placers.budget import Budget
from placement.placers.list_scheduling import repair

DEFAULT_SWEEPS = 16
PRIORITY_NOISE = 0.04  # makes the runs differ, once each opening has had one
STEPS_PER_OPTION = 60  # the work of trying one op on one device, as `sized` counts it


def sweep(problem: Problem, budget: Budget) -> Plan:
    """Each sweep reads how the last one laid out the rest of the graph. No score steers them."""
    rng, openings = np.random.default_rng(budget.seed), Openings(problem)

    def by_rule(run: int) -> tuple[np.ndarray, None]:
        return PRIORITY + rng.normal(0, PRIORITY_NOISE * (run >= openings.count), PRIORITY.shape), None

    return best_of_runs(budget, openings, DEFAULT_SWEEPS // openings.count, by_rule)


def best_of_runs(
    budget: Budget,
    openings: Openings,
    length: int,
    prepare: Callable[[int], tuple[np.ndarray, Player | None]],
) -> Plan:
    """Runs of `length` sweeps, each scored once. From a run's number, `prepare` gives a sweep's priority
    weights, and its player or None for the rule. If nothing fits by the last sweep, that one is repaired.
    """
    problem, count = budget.problem, budget.evaluations or DEFAULT_SWEEPS
    work = problem.seconds.size * STEPS_PER_OPTION * min(count, DEFAULT_SWEEPS)
    sweeps, node_of = Sweeps(1, len(problem.cluster), work), np.arange(len(problem.graph))
    for number in itertools.count():
        run, turn = divmod(number, length)
        priority, player = prepare(run)
        if turn == 0:
            sweeps.open([0], [openings], run, priority)
        else:
            sweeps.follow([0], [0], priority)
        sweeps.finish(player, node_of)
        grown = sweeps.current[0].grown
        devices, order = grown.placement, grown.order
        is_last = budget.spent + 1 >= count or budget.exhausted
        if is_last and grown.has_limits and not (budget.candidates and budget.candidates[0].feasible):
            devices, order = repair(problem, devices, order)
        budget.evaluate(devices, order)
        if is_last:
            break
    return budget.best_plan()
