"""The learned methods as placers: each trains a fresh policy on the one problem, within the budget."""

from dataclasses import dataclass

import numpy as np
import torch

from placement.budget import Budget, Candidate
from placement.envs.gym.scoring import Trials, simulate_placements
from placement.envs.plan import Plan
from placement.envs.problem import Problem
from placement.envs.simulator import plan_from
from placement.envs.threads import one_thread
from placement.learn.instance import Instance
from placement.learn.learner import Learner
from placement.learn.network import Network
from placement.learn.settings import PRESETS
from placement.placers.list_scheduling import repair

KEPT_PER_BATCH = 4
# With no limit given, small graphs need fewer updates and large ones can afford fewer.
BASE_UPDATES, UPDATES_PER_NODE = 150, 4
MOST_WORK, NODE_WORK = 100_000_000, 10  # in simulated ops: of a whole run, and of sampling one node
# It also stops once the mean sample has stayed this near the best one for so many updates.
SETTLED_GAP, SETTLED_UPDATES = 0.005, 30


def score_within(budget: Budget, devices: np.ndarray) -> Trials:
    trials = simulate_placements(budget.problem, devices)
    seconds, excess, violations = trials.scores
    budget.count(len(devices))
    for row in np.lexsort((seconds, excess, violations))[:KEPT_PER_BATCH]:
        figures = float(seconds[row]), float(excess[row]), int(violations[row])
        budget.keep(Candidate(*figures, devices[row].copy(), trials.orders[row].copy()))
    return trials


def best_that_fits(budget: Budget) -> Plan:
    """The best sample. Only if none keeps the memory limits and stage caps is the closest one repaired."""
    best = budget.candidates[0]
    if best.feasible:
        return budget.best_plan()
    return plan_from(budget.problem, *repair(budget.problem, best.devices))


def share_spent(spent: int, evaluations: int | None, elapsed: float, seconds: float | None) -> float:
    return max(spent / (evaluations or np.inf), elapsed / (seconds or np.inf))


@dataclass(frozen=True)
class LearnedPlacer:
    method: str

    def __call__(self, problem: Problem, budget: Budget, /) -> Plan:
        with one_thread():
            with budget.paused():  # torch loads its optimisers on first use
                learner = Learner(Network(PRESETS[self.method], budget.seed), budget.evaluations)
            _learn(learner, Instance(problem, learner.settings, torch.device("cpu")), budget)
        return best_that_fits(budget)


def _default_updates(learner: Learner, instance: Instance) -> int:
    nodes, samples = instance.nodes.count, min(learner.samples, instance.largest_batch)
    affordable = MOST_WORK // (samples * (len(instance.problem.graph) + NODE_WORK * nodes))
    return max(1, min(learner.settings.updates, BASE_UPDATES + UPDATES_PER_NODE * nodes, affordable))


def _learn(learner: Learner, instance: Instance, budget: Budget) -> None:
    limited = budget.evaluations is not None or budget.seconds is not None
    updates = np.inf if limited else _default_updates(learner, instance)
    rng = np.random.default_rng(budget.seed)
    done = settled = 0
    while done == 0 or not (
        budget.exhausted or done >= updates or (settled >= SETTLED_UPDATES and not limited)
    ):
        spent = share_spent(budget.spent, budget.evaluations, budget.elapsed, budget.seconds)
        update = learner.update(
            instance,
            lambda devices: score_within(budget, devices),
            rng,
            progress=min(1.0, max(spent, done / updates)),
            most=budget.evaluations_left,
        )
        near = abs(update.mean_seconds - budget.candidates[0].seconds) <= SETTLED_GAP * update.mean_seconds
        done, settled = done + 1, settled + 1 if near and update.feasible_share > 0.5 else 0


hsdag = LearnedPlacer("hsdag")
hsdag_paper = LearnedPlacer("hsdag-paper")
placeto = LearnedPlacer("placeto")
placeto_paper = LearnedPlacer("placeto-paper")
rnn = LearnedPlacer("rnn")
