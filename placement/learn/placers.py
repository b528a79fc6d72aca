"""The learned methods as placers: each trains a fresh policy on the one problem, within the budget."""

import warnings
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from placement.envs.gym.construct.state import Openings
from placement.envs.hardware.threads import one_thread
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.learn.divergence import DivergedError
from placement.learn.environments import batch_size, make_envs
from placement.learn.network import PolicyNetwork
from placement.learn.policy import Policy
from placement.learn.policy_file import PRETRAINED, load_policy
from placement.learn.reinforce import Reinforce
from placement.learn.samples import BestEpisode
from placement.learn.settings import PRESETS, REFINE
from placement.placers.budget import Budget, BudgetSpent

# With no limit given, small graphs need fewer updates and large ones can afford fewer.
BASE_UPDATES, UPDATES_PER_NODE = 40, 2
MOST_STEPS = 4_000_000  # of a whole run; a move of Refine-v1 counts as one for each node that it encodes
# It also stops once the mean sample has stayed this near the best one for so many updates.
SETTLED_GAP, SETTLED_UPDATES = 0.005, 10
# Where sweeps can take the ops in two orders, they begin afresh from the next opening after so many updates.
UPDATES_PER_OPENING = 8


@dataclass(frozen=True)
class LearnedPlacer:
    method: str

    def __call__(self, problem: Problem, budget: Budget, /) -> Plan:
        settings = PRESETS[self.method]
        count = batch_size(settings, len(problem.graph), budget.evaluations)
        envs = make_envs(settings, problem, count, meter=budget)
        best = BestEpisode(budget, envs)
        with one_thread(), closing(envs), suppress(BudgetSpent):
            with budget.paused():  # torch loads its optimisers on first use
                learner = Reinforce(PolicyNetwork(settings, budget.seed), envs, envs.columns)
            try:
                _learn(learner, budget, best)
            except DivergedError as error:
                if not budget.candidates:
                    raise
                warnings.warn(f"training diverged, so this is its best plan so far: {error}", stacklevel=2)
        return best.plan()


def _default_updates(learner: Reinforce, ops: int) -> int:
    settings = learner.settings
    nodes = min(ops, settings.max_nodes)
    steps = nodes * max(1, nodes // 8) if settings.environment == REFINE else ops
    if settings.head == "rounds":  # its many episodes share one pass of the network
        steps = max(1, ops // 8)
    affordable = MOST_STEPS // (learner.envs.num_envs * settings.episodes_in_a_row * steps)
    return max(1, min(settings.updates, BASE_UPDATES + UPDATES_PER_NODE * nodes, affordable))


def _learn(learner: Reinforce, budget: Budget, best: BestEpisode) -> None:
    """With one problem, each update can go on from the last one's best episode."""
    updates = np.inf if budget.has_limit else _default_updates(learner, len(budget.problem.graph))
    rng = np.random.default_rng(budget.seed)
    done = settled = 0
    has_two_orders = learner.settings.sweeps and Openings(budget.problem).count > 2
    options = {"opening": 0} if has_two_orders else {}
    while True:
        *earlier, last = learner.update(rng, max(budget.share_spent, done / updates), options)
        for rollout in (*earlier, last):
            best.note(rollout)
        if learner.settings.episodes_in_a_row > 1:
            options = {"follow": last.best}
        if has_two_orders and done % UPDATES_PER_OPENING == UPDATES_PER_OPENING - 1:
            options = {"opening": done // UPDATES_PER_OPENING + 1}
        mean = last.info["predicted_seconds"].mean()
        near = abs(mean - budget.candidates[0].seconds) <= SETTLED_GAP * mean
        done, settled = done + 1, settled + 1 if near and last.info["feasible"].mean() > 0.5 else 0
        if budget.exhausted or done >= updates or (settled >= SETTLED_UPDATES and not budget.has_limit):
            return


@cache
def _shipped() -> Policy:
    return load_policy(PRETRAINED)


def pretrained(problem: Problem, budget: Budget) -> Plan:
    """The policy in the package."""
    with budget.paused():
        policy = _shipped()
    return policy(problem, budget)


structure_aware = LearnedPlacer("structure-aware")
hsdag = LearnedPlacer("hsdag")
hsdag_paper = LearnedPlacer("hsdag-paper")
placeto = LearnedPlacer("placeto")
placeto_paper = LearnedPlacer("placeto-paper")
rnn = LearnedPlacer("rnn")
