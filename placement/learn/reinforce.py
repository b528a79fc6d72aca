"""REINFORCE. Observations and rewards come from a vector environment, and from nowhere else."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from placement.envs.gym.construct.state import MOST_OPENINGS
from placement.learn import credit
from placement.learn.choices import Sampler
from placement.learn.divergence import LastGood, check_finite
from placement.learn.heads.common import KEEP_UNSURE
from placement.learn.instance import Instance, Names
from placement.learn.network import Network
from placement.learn.rollout import Reader, Rollout, play

MAX_GRADIENT_NORM = 1.0
LEAST_BONUS = 0.1
RATE_DECAY = (0.55, 1.0), (1.0, 0.1)  # shares of the run, and of the learning rate there
KEPT_BASELINES = 4096


class Reinforce:
    def __init__(self, network: Network, envs: VectorEnv, names: Names) -> None:
        self.network, self.settings, self.envs = network, network.settings, envs
        self.read = Reader(names, network)
        self.parameters = [weights for weights in network.parameters() if weights.requires_grad]
        self.optimizer = torch.optim.Adam(self.parameters, self.settings.learning_rate, fused=True)
        self.baselines: dict[str, np.ndarray] = {}  # by problem: the moving mean of each step's return
        self.last_good = LastGood(self.parameters)  # as they were before the latest step
        self._latest: Instance | None = None

    def update(self, rng: np.random.Generator, progress: float, options: Mapping[str, Any]) -> list[Rollout]:
        """Play batches of episodes on one problem, and take one step. `progress` runs from 0 to 1."""
        if self.settings.sweeps and "follow" not in options:
            options = {"opening": int(rng.integers(MOST_OPENINGS)), **options}
        # With one seed they all draw one problem, and so are each other's baseline.
        seeds: Any = [int(rng.integers(2**62))] * self.envs.num_envs
        observation, _ = self.envs.reset(seed=seeds, options=dict(options))
        key, self._latest = self.read(observation)
        encoding = self.network(self._latest)

        rollouts = [play(self.network, encoding, self.envs, observation, Sampler(rng), KEEP_UNSURE)]
        while len(rollouts) < self.settings.episodes_in_a_row:
            # Episodes that all earn the same teach nothing, so the next ones are bolder.
            is_stuck = self.settings.reheat > 1 and np.ptp(rollouts[-1].rewards.sum(axis=1)) < 1e-9
            if is_stuck and "follow" not in options:
                observation, _ = self.envs.reset(seed=seeds, options=dict(options))
            else:
                observation, _ = self.envs.reset(options={"follow": rollouts[-1].best})
            sampler = Sampler(rng, heat=self.settings.reheat if is_stuck else 1.0)
            rollouts.append(play(self.network, encoding, self.envs, observation, sampler, KEEP_UNSURE))

        self._step(torch.stack([self._loss(rollout, key, progress) for rollout in rollouts]).sum(), progress)
        return rollouts

    def check_weights(self) -> None:
        """Each update tries the weights that the one before left. This does so for the last."""
        if self._latest is not None:
            self.network(self._latest)

    def _loss(self, rollout: Rollout, key: str, progress: float) -> torch.Tensor:
        check_finite(rollout.rewards, "the rewards")
        settings, instance, samples = self.settings, rollout.context.instance, self.envs.num_envs
        bonus = credit.geometric(settings.entropy, settings.final_entropy, progress)
        # A reward of 1 is the whole graph's time. Scaled so, it is one node's, on a graph of any size.
        rewards, nats = rollout.rewards * instance.count, rollout.choices[-1].entropy / samples
        by_step = self._advantages(
            credit.returns(rewards, settings, nats, instance.is_pipeline), key, progress
        )
        by_node = np.take_along_axis(by_step, rollout.actor.step_of, axis=1)
        loss = torch.stack([choices.loss(by_node, bonus) for choices in rollout.choices]).sum()
        # A larger bonus makes episodes differ more. Over it, the gradient keeps its size through a run.
        return loss / (samples * max(bonus, LEAST_BONUS))

    def _step(self, loss: torch.Tensor, progress: float) -> None:
        self.optimizer.zero_grad()
        if loss.requires_grad:
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        check_finite(norm, "the gradients")
        self.last_good.keep()
        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate * float(
            np.interp(progress, *RATE_DECAY)
        )
        self.optimizer.step()

    def _advantages(self, returns: np.ndarray, key: str, progress: float) -> np.ndarray:
        if self.settings.baseline == "optimistic":
            return credit.optimistic_advantages(returns, credit.geometric(*credit.SOFTNESS, progress))
        baseline = mean = returns.mean(axis=0)
        if self.settings.baseline == "moving" and (
            key in self.baselines or len(self.baselines) < KEPT_BASELINES
        ):
            baseline = self.baselines.get(key, mean)
            baseline = baseline if baseline.shape == mean.shape else mean
            self.baselines[key] = baseline + (1 - credit.BASELINE_DECAY) * (mean - baseline)
        return returns - baseline
