"""REINFORCE: one update of a network on one problem."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from placement.envs.gym.scoring import Trials
from placement.graphs.errors import InputError
from placement.learn import credit
from placement.learn.instance import Instance
from placement.learn.network import Network, Samples

Score = Callable[[np.ndarray], Trials]  # of (placements, ops) devices

MAX_GRADIENT_NORM = 1.0
FEWEST_UPDATES = 100  # a small budget gets small batches


class Update(NamedTuple):
    evaluations: int
    mean_seconds: float  # of the sampled placements
    best_seconds: float  # of those that keep the limits; inf if none does
    feasible_share: float
    entropy: float  # nats a sample
    groups: float  # mean number a sample


class Learner:
    """`evaluations` is the whole budget, where there is one."""

    def __init__(self, network: Network, evaluations: int | None = None) -> None:
        self.network, self.settings = network, network.settings
        self.samples = self.settings.samples
        if evaluations is not None:
            self.samples = min(self.samples, max(8, evaluations // FEWEST_UPDATES))
        self.parameters = list(network.parameters())
        self.optimizer = torch.optim.Adam(self.parameters, self.settings.learning_rate, fused=True)
        self.baselines: dict[int, np.ndarray] = {}  # by problem: the moving mean of each node's reward

    def update(
        self,
        instance: Instance,
        score: Score,
        rng: np.random.Generator,
        *,
        progress: float,
        most: float = np.inf,
        problem_number: int = 0,
    ) -> Update:
        """Sample, score with at `most` that many evaluations, and step. `progress` runs from 0 to 1."""
        settings, nodes = self.settings, instance.nodes
        by_moves = settings.credit == "moves" and most >= 2
        count = int(min(self.samples, instance.largest_batch, most // (1 + by_moves)))
        samples = self.network(instance, count, rng)
        trials = score(nodes.expand(samples.placed))
        scores, evaluations = trials.scores, count
        costs = np.repeat(credit.total_costs(instance, settings, scores)[:, None], nodes.count, axis=1)
        if by_moves:
            before, scored = self.costs_before_moves(instance, samples, score, most - count)
            rewards, evaluations = (before - costs) / instance.unit, count + scored
        else:
            if settings.credit == "schedule" and trials.has_timeline:
                costs += credit.stretch_seconds(instance, trials) - scores.seconds[:, None]
            rewards = credit.rewards_from(costs, instance, settings.reward)

        bonus = credit.geometric(settings.entropy, settings.final_entropy, progress)
        advantages = self._advantages(rewards, progress, problem_number)
        losses, entropies = zip(*(made.loss(advantages, bonus) for made in samples.choices), strict=True)
        self.optimizer.zero_grad()
        (torch.stack(losses).sum() / (count * bonus)).backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * min(1.0, 2.1 - 2 * progress)
        self.optimizer.step()
        return Update(
            evaluations,
            float(scores.seconds.mean()),
            float(scores.seconds[scores.feasible].min(initial=np.inf)),
            float(scores.feasible.mean()),
            sum(entropies) / count,
            float((samples.leader == np.arange(nodes.count)).sum() / count),
        )

    def costs_before_moves(
        self, instance: Instance, samples: Samples, score: Score, most: float
    ) -> tuple[np.ndarray, int]:
        """(samples, nodes) the cost at each node's turn, and the evaluations that it took.

        Dense rewards from a turn onwards sum to this cost less the final one. Only a move changes it.
        """
        numbers = np.arange(instance.nodes.count)
        fresh = np.ones(samples.placed.shape, np.bool_)
        fresh[:, 1:] = ((samples.placed != samples.start) & (samples.leader == numbers))[:, :-1]
        if fresh.sum() > most:  # the budget's last update falls back on the starting cost
            fresh[:, 1:] = False
        sample, turn = np.nonzero(fresh)
        states = np.where(
            samples.leader[sample] < turn[:, None], samples.placed[sample], samples.start[sample]
        )
        step = instance.largest_batch
        costs = [
            credit.total_costs(instance, self.settings, score(instance.nodes.expand(part)).scores)
            for part in np.split(states, range(step, len(states), step))
        ]
        return np.concatenate(costs)[np.cumsum(fresh) - 1].reshape(fresh.shape), len(states)

    def _advantages(self, rewards: np.ndarray, progress: float, problem_number: int) -> np.ndarray:
        if self.settings.baseline == "optimistic":
            return credit.optimistic_advantages(rewards, credit.geometric(*credit.SOFTNESS, progress))
        baseline = mean = rewards.mean(axis=0)
        if self.settings.baseline == "moving":
            baseline = self.baselines.get(problem_number, mean)
            if baseline.shape != mean.shape:
                raise InputError("the checkpoint is damaged: its baselines are not those of these graphs")
            self.baselines[problem_number] = baseline + (1 - credit.BASELINE_DECAY) * (mean - baseline)
        return rewards - baseline
