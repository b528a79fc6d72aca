"""The learned methods as placers: each trains a fresh policy on the one problem, within the budget."""

import warnings
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from placement.budget import Budget
from placement.envs.gym.construct.state import Openings
from placement.envs.gym.scoring import Allowance, AllowanceSpent
from placement.envs.plan import Plan
from placement.envs.problem import Problem
from placement.envs.threads import one_thread
from placement.learn.divergence import DivergedError
from placement.learn.network import Network
from placement.learn.policy import Policy
from placement.learn.policy_file import PRETRAINED, load_policy
from placement.learn.reinforce import Reinforce
from placement.learn.rollout import largest_batch, make_envs
from placement.learn.samples import Best
from placement.learn.settings import PRESETS, REFINE, MethodSettings

# With no limit given, small graphs need fewer updates and large ones can afford fewer.
BASE_UPDATES, UPDATES_PER_NODE = 40, 2
MOST_STEPS = 4_000_000  # of a whole run; a move of Refine-v1 counts as one for each node that it encodes
# It also stops once the mean sample has stayed this near the best one for so many updates.
SETTLED_GAP, SETTLED_UPDATES = 0.005, 10
UPDATES_PER_OPENING = 8  # where sweeps have a second order, they begin afresh so often
FEWEST_UPDATES = 100  # a small budget gets small batches


def share_spent(spent: int, evaluations: int | None, elapsed: float, seconds: float | None) -> float:
    return max(spent / (evaluations or np.inf), elapsed / (seconds or np.inf))


def batch_size(settings: MethodSettings, ops: int, evaluations: int | None) -> int:
    affordable = settings.samples if evaluations is None else max(8, evaluations // FEWEST_UPDATES)
    return min(settings.samples, affordable, largest_batch(ops))


@dataclass(frozen=True)
class LearnedPlacer:
    method: str

    def __call__(self, problem: Problem, budget: Budget, /) -> Plan:
        settings = PRESETS[self.method]
        envs = make_envs(settings, problem, batch_size(settings, len(problem.graph), budget.evaluations))
        envs.episodes.allowance = Allowance(max(budget.evaluations_left, 1), evaluate=budget.evaluate)
        best = Best(budget, envs)
        with one_thread(), closing(envs), suppress(AllowanceSpent):
            with budget.paused():  # torch loads its optimisers on first use
                learner = Reinforce(Network(settings, budget.seed), envs, envs.columns)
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
    affordable = MOST_STEPS // (learner.envs.num_envs * settings.episodes_in_a_row * steps)
    return max(1, min(settings.updates, BASE_UPDATES + UPDATES_PER_NODE * nodes, affordable))


def _learn(learner: Reinforce, budget: Budget, best: Best) -> None:
    """With one problem, each update can go on from the last one's best episode."""
    limited = budget.evaluations is not None or budget.seconds is not None
    updates = np.inf if limited else _default_updates(learner, len(budget.problem.graph))
    rng = np.random.default_rng(budget.seed)
    done = settled = 0
    has_two_orders = learner.settings.sweeps and Openings(budget.problem).count > 2
    options = {"opening": 0} if has_two_orders else {}
    while done == 0 or not (
        budget.exhausted or done >= updates or (settled >= SETTLED_UPDATES and not limited)
    ):
        spent = share_spent(budget.spent, budget.evaluations, budget.elapsed, budget.seconds)
        *earlier, last = learner.update(rng, min(1.0, max(spent, done / updates)), options)
        for rollout in (*earlier, last):
            best.note(rollout)
        if learner.settings.episodes_in_a_row > 1:
            options = {"follow": last.best}
        if has_two_orders and done % UPDATES_PER_OPENING == UPDATES_PER_OPENING - 1:
            options = {"opening": done // UPDATES_PER_OPENING + 1}
        mean = last.info["predicted_seconds"].mean()
        near = abs(mean - budget.candidates[0].seconds) <= SETTLED_GAP * mean
        done, settled = done + 1, settled + 1 if near and last.info["feasible"].mean() > 0.5 else 0


@cache
def _shipped() -> Policy:
    return load_policy(PRETRAINED)


def pretrained(problem: Problem, budget: Budget) -> Plan:
    """The policy in the package."""
    with budget.paused():
        policy = _shipped()
    return policy(problem, budget)


hsdag = LearnedPlacer("hsdag")
hsdag_paper = LearnedPlacer("hsdag-paper")
placeto = LearnedPlacer("placeto")
placeto_paper = LearnedPlacer("placeto-paper")
rnn = LearnedPlacer("rnn")
