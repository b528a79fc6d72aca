"""Optimal plans: by minimum cut for two devices that take turns, and by CP-SAT for small graphs."""

from concurrent.futures import ThreadPoolExecutor, wait

from placement.envs.hardware.threads import core_count
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError
from placement.placers.budget import Budget
from placement.placers.list_scheduling import or_packed
from placement.placers.merging import merge_stages
from placement.placers.minimum_cut import minimum_cut, takes_turns
from placement.placers.starts import START_EVALUATIONS, installed, try_start

MAX_OPS = 64
MAX_DEVICES = 16
PROVABLE_OPS = 12  # up to about here, a proof takes seconds
DEFAULT_WORK = 20.0  # in the solver's deterministic seconds
WORKERS = 4  # its different strategies matter more than the cores
STARTS = ("heft", "single", "sweep", "heft-links", "cpop", "etf", "contiguous", "metis")


def exact(problem: Problem, budget: Budget) -> Plan:
    """The best plan there is, or the best found when time ends; `budget.bound` says how far it got."""
    is_small = len(problem.graph) <= MAX_OPS and len(problem.cluster) <= MAX_DEVICES
    cut_fits = takes_turns(problem) and minimum_cut(problem, budget)
    if not (is_small or cut_fits or budget.solved):
        raise InputError(
            f"the exact method takes at most {MAX_OPS} ops and {MAX_DEVICES} devices, and this problem has "
            f"{len(problem.graph):,} and {len(problem.cluster)}. It takes any number of ops only on two "
            'devices with execution = "sequential", where no limit on memory or stages binds; use auto'
        )
    _try_starts(budget, ignores_clock=is_small)
    if is_small and not budget.solved and budget.evaluations_left:
        _solve_constraints(problem, budget)
        merge_stages(problem, budget)
    return or_packed(problem, budget)


def _try_starts(budget: Budget, ignores_clock: bool) -> None:
    """The solver's first plans are poor, and its time may end there. On a small graph these take moments."""
    for name in installed(*STARTS):
        spare = budget.evaluations_left - (budget.spent > 0)  # the last is for the solver's plan
        if spare < 1 or budget.solved or (budget.exhausted and not ignores_clock):
            return
        try_start(budget, name, min(spare, START_EVALUATIONS))


def _solve_constraints(problem: Problem, budget: Budget) -> None:
    with budget.paused():
        from ortools.sat.python import cp_model

        from placement.placers.exact_model import GapWatcher, PlanModel

    model, solver = PlanModel(problem), cp_model.CpSolver()
    solver.parameters.random_seed = budget.seed % 2**31
    solver.parameters.catch_sigint_signal = False
    if budget.seconds is None:
        solver.parameters.num_workers = 1  # the same plan every time
        solver.parameters.max_deterministic_time = DEFAULT_WORK
    else:
        solver.parameters.num_workers = max(WORKERS, core_count())
        solver.parameters.max_time_in_seconds = budget.seconds_left
    watcher = GapWatcher()
    solver.best_bound_callback = watcher.on_bound
    with ThreadPoolExecutor(1) as thread:  # so that this thread hears Ctrl-C
        solving = thread.submit(solver.solve, model.model, watcher)
        try:
            while not wait([solving], 0.2).done:
                progress.report(f"solving exactly: {watcher.status}")
        finally:
            solver.stop_search()
            if solving.result() in (cp_model.OPTIMAL, cp_model.FEASIBLE):
                budget.simulate(model.plan(solver))
                budget.bound = max(budget.bound, model.proven_seconds(solver))
