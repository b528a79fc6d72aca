"""Annealing in rounds. Each starts from the best plan, uses every core, and outlasts the one before."""

import math
from collections.abc import Sequence
from itertools import count
from operator import call

import numpy as np

from placement.envs.hardware.threads import core_count, run_together
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator.orders import fastest_seconds
from placement.envs.simulator.state import may_overflow
from placement.placers.annealing.chain import Chain, Slice
from placement.placers.annealing.local import LocalChain
from placement.placers.annealing.whole import WholeChain
from placement.placers.baselines import single
from placement.placers.bounds import lower_bound
from placement.placers.budget import Budget
from placement.placers.list_scheduling import heft
from placement.placers.merging import merge_stages, merge_trials

GROWTH = 4
FIRST_EFFORT = 1 / 16  # of a chain's `usual_evaluations`
SLICES = 100  # the temperature falls, and Ctrl-C is heard, between slices
SLICE_SECONDS = 0.1
PROGRESS = 5e-4  # a round that gains less than this share has stalled
STALLED_ROUNDS = 2
# With no limit given, in the chains' nominal seconds. On real devices, the costs' own error soon dominates.
DEFAULT_SECONDS, DEFAULT_SECONDS_IF_REAL, DEFAULT_SECONDS_PER_OP = 4.5, 1.0, 3e-5
SLOWEST_DEFAULT = 1.5  # on a large graph, a round's real seconds over the nominal ones of the whole search
# A counted budget is shared by this many threads on any machine, so that it gives the same plan on each.
COUNTED_THREADS = 2
MERGING_SHARE = 0.1  # the most of a counted budget that is kept for merging stages
ANNEALING_SHARE = 0.95  # of the time left


def anneal(problem: Problem, budget: Budget) -> Plan:
    """Anneal from the better of HEFT and one device."""
    heft(problem, budget)
    if budget.evaluations_left:
        single(problem, budget)
    refine(problem, budget)
    return budget.best_plan()


def refine(problem: Problem, budget: Budget) -> None:
    """Improve the budget's best placement until the budget ends, the bound is met or progress stops."""
    budget.bound = budget.bound or lower_bound(problem)
    if len(problem.cluster) > 1 or problem.tables.has_memory_limit:
        _Annealer(problem, budget).run()
    merge_stages(problem, budget)


def is_near_bound(budget: Budget) -> bool:
    """Whether no plan could gain enough on the best one to count as progress."""
    best = budget.candidates[0]
    return best.feasible and best.seconds <= budget.bound * (1 + PROGRESS)


class _Annealer:
    def __init__(self, problem: Problem, budget: Budget) -> None:
        self.problem, self.budget, self.rng = problem, budget, np.random.default_rng(budget.seed)
        self.threads = core_count() if budget.evaluations is None else COUNTED_THREADS
        self.kept_back = min(merge_trials(problem), budget.evaluations_left * MERGING_SHARE)
        self.nominal_limit, self.nominal_spent = math.inf, 0.0
        self.is_large = False  # the default effort follows the graph's size
        if budget.evaluations is None and budget.seconds is None:
            usual = DEFAULT_SECONDS_IF_REAL if problem.cluster.is_real else DEFAULT_SECONDS
            self.nominal_limit = max(usual, DEFAULT_SECONDS_PER_OP * len(problem.graph))
            self.is_large = self.nominal_limit > DEFAULT_SECONDS
        self.slowness = 1.0  # the last round's real seconds over its nominal ones
        self.is_last = False

    def run(self) -> None:
        budget, stalled = self.budget, 0
        if self.is_large and is_near_bound(budget):
            return
        for number in count():
            effort, before = FIRST_EFFORT * GROWTH**number, budget.candidates[0]
            kinds = self._kinds(before.feasible)
            for turn, kind in enumerate(kinds):
                if budget.exhausted or budget.solved:
                    return
                self._run_round(kind, effort, 1 / (len(kinds) - turn))
            after = budget.candidates[0]
            gained = after.rank[:2] < before.rank[:2] or after.seconds < before.seconds * (1 - PROGRESS)
            stalled = 0 if gained else stalled + 1
            if self.is_last or (stalled >= STALLED_ROUNDS and effort >= GROWTH):
                return

    def _kinds(self, start_fits: bool) -> list[type[Chain]]:
        if not (start_fits and LocalChain.serves(self.problem)):
            return [WholeChain]
        is_tight = may_overflow(self.problem.graph.arrays, self.problem.tables)
        return [LocalChain, WholeChain] if is_tight else [LocalChain]

    def _run_round(self, kind: type[Chain], effort: float, share: float) -> None:
        """With up to `share` of what is left. Evaluations here are those of one thread."""
        problem, budget, cost = self.problem, self.budget, kind.nominal_seconds(self.problem)
        chains = -(-self.threads // kind.most_threads(problem))
        width = self.threads // chains
        by_count = (budget.evaluations_left - self.kept_back) / self.threads - 1
        counted = min(by_count, (self.nominal_limit - self.nominal_spent) / cost) * share
        timed = budget.seconds_left * share * ANNEALING_SHARE
        if self.is_large:  # moves among far-flung ops can take many times their nominal seconds
            timed = min(timed, SLOWEST_DEFAULT * self.nominal_limit * share)
        evaluations = effort * kind.usual_evaluations(problem) / width
        # A round that would take a large part of what is left takes it all.
        if self.is_last or 2 * GROWTH * evaluations > min(counted, timed / cost / self.slowness):
            evaluations, self.is_last = counted, True
        if evaluations >= 1:
            started, nominal = budget.elapsed, self.nominal_spent
            team = [kind(problem, budget.candidates[0], width) for _ in range(chains)]
            try:
                self._cool(team, width, evaluations, timed)
            finally:  # also on Ctrl-C, so that the round's gains are kept
                budget.evaluate(*map(np.array, zip(*(chain.best for chain in team), strict=True)))
            self.slowness = (budget.elapsed - started) / max(cost, self.nominal_spent - nominal) or 1.0

    def _cool(self, team: Sequence[Chain], width: int, evaluations: float, seconds: float) -> None:
        """One round, of `evaluations` within `seconds`. Either may be infinite."""
        problem, budget, kind = self.problem, self.budget, team[0]
        cost = kind.nominal_seconds(problem)
        expected = evaluations if evaluations < math.inf else seconds / cost
        op_seconds = fastest_seconds(problem).mean() or budget.candidates[0].seconds / len(problem.graph)
        hottest, cooling = kind.temperatures(width * expected / kind.usual_evaluations(problem))
        size = max(
            min(expected / SLICES, SLICE_SECONDS / cost), min(expected / 8, kind.least_slice(problem)), 1
        )
        started, done = budget.elapsed, 0
        while done + 1 <= evaluations and (by_clock := (budget.elapsed - started) / seconds) < 1:
            # The clock steers a counted round only once it is clearly the tighter limit.
            progress = by_clock if evaluations == math.inf else max(done / evaluations, 2 * by_clock - 1)
            step = int(min(size, evaluations - done))
            part = Slice(step, float(op_seconds * hottest / cooling**progress), progress, expected)
            spent: list[int] = run_together(
                call, [job for chain in team for job in chain.jobs(part, self.rng)]
            )
            for chain in team:
                chain.end_slice()
            done += step
            self.nominal_spent += step * cost
            budget.effort_spent = self.nominal_spent / self.nominal_limit
            budget.count(sum(spent))
            if sum(spent) <= len(spent) and step >= 20:  # nothing may move
                break
