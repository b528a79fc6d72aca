"""The two-way sweep with a fixed rule: a list scheduler that runs forwards and backwards in turn."""

import itertools
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from placement.budget import Budget
from placement.envs.gym.construct.state import PRIORITY, Openings, Sweep, Sweeper
from placement.envs.gym.construct.sweep import advance, begin
from placement.envs.plan import Plan
from placement.envs.problem import Problem
from placement.graphs.loops import compiled, sized
from placement.placers.list_scheduling import repair

DEFAULT_SWEEPS = 16
PRIORITY_NOISE = 0.04  # makes the runs differ, once each opening has had one
STEPS_PER_OPTION = 60


@compiled
def _follow_rule(s: Sweep, opening: bool) -> None:
    begin(s, opening)
    for _ in range(len(s.ops)):
        advance(s, s.cursor[0].favourite)


def sweeps_in_runs(budget: Budget, openings: Openings, length: int) -> Iterator[tuple[Sweep, int, bool]]:
    """A sweep to fill, the number of its run, and whether it opens the run. Each is then scored once."""
    problem, count, new_pair = (
        budget.problem,
        budget.evaluations or DEFAULT_SWEEPS,
        lru_cache(1)(Sweeper.new_pair),
    )
    for run, step in map(divmod, itertools.count(), itertools.repeat(length)):
        pair = new_pair(openings.sweeper(run))
        yield (s := pair[(run + step) % 2]), run, step == 0
        devices, order = s.grown.placement, s.grown.order
        is_last = budget.spent + 1 >= count or budget.exhausted
        if is_last and s.grown.has_limits and not (budget.candidates and budget.candidates[0].feasible):
            devices, order = repair(problem, devices, order)
        budget.evaluate(devices, order)
        if is_last:
            return


def sweep(problem: Problem, budget: Budget) -> Plan:
    """Each sweep reads how the last one laid out the rest of the graph. No score steers them."""
    rng = np.random.default_rng(budget.seed)
    steps = (
        problem.seconds.size * STEPS_PER_OPTION * min(budget.evaluations or DEFAULT_SWEEPS, DEFAULT_SWEEPS)
    )
    openings = Openings(problem)
    for s, run, opening in sweeps_in_runs(budget, openings, DEFAULT_SWEEPS // openings.count):
        s.priority[:] = PRIORITY + rng.normal(0, PRIORITY_NOISE * (run >= openings.count), s.priority.shape)
        sized(_follow_rule, steps)(s, opening)
    return budget.best_plan()
