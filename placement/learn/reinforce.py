"""REINFORCE, from an environment's rewards to a step of the optimiser. Every learned method trains here.

`Reinforce.update` is the whole algorithm, and the functions below it are its steps, in order. Observations
and rewards come from a vector environment, and from nowhere else.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from placement.envs.gym.construct.state import MOST_OPENINGS
from placement.envs.gym.scoring import ScoredPlacement
from placement.graphs.support.loops import compiled
from placement.learn.choices import Choices, Sampler
from placement.learn.divergence import LastGood, check_finite
from placement.learn.heads.common import KEEP_UNSURE, Actor, Context
from placement.learn.instance import Instance, InstanceCache, Names
from placement.learn.network import Encoding, PolicyNetwork
from placement.learn.settings import ONE_SHOT, MethodSettings

FEW_NATS = 2.0  # an episode with no more entropy than this is not discounted
# Under the optimistic baseline, an episode that leads by this many mean node times counts e times as much.
# It grows over a run, so that the policy first chases its best episodes and then makes its typical one good.
SOFTNESS = (1.5, 20.0)
BASELINE_DECAY = 0.9
LEAST_DEVIATION = 0.01  # of the mean return
KEPT_BASELINES = 4096
LEAST_BONUS = 0.1
MAX_GRADIENT_NORM = 1.0
RATE_DECAY = (0.55, 1.0), (1.0, 0.1)  # two shares of the run, and the share of the learning rate at each


@dataclass(eq=False)
class Rollout:
    """One batch of finished episodes."""

    rewards: np.ndarray  # (samples, steps)
    info: Mapping[str, np.ndarray]  # of the last step
    context: Context
    actor: Actor
    scored: Sequence[ScoredPlacement]  # for reports, where the environment is native; training never reads it

    @property
    def leader(self) -> np.ndarray:
        """(samples, nodes) the first node of each node's group."""
        return self.context.grouping.leader

    @property
    def best(self) -> int:
        return int(self.rewards.sum(axis=1).argmax())

    @cached_property
    def choices(self) -> tuple[Choices, ...]:
        """The grouper's random choices, and last the head's."""
        return (*self.context.grouping.choices, self.actor.choices())


class Reinforce:
    def __init__(self, network: PolicyNetwork, envs: VectorEnv, names: Names) -> None:
        self.network, self.settings, self.envs = network, network.settings, envs
        self.parameters = [weights for weights in network.parameters() if weights.requires_grad]
        self.optimizer = torch.optim.Adam(self.parameters, self.settings.learning_rate, fused=True)
        self.baselines: dict[str, np.ndarray] = {}  # by problem: the moving mean of each step's return
        self.last_good = LastGood(self.parameters)  # as they were before the latest step
        self._instances = InstanceCache(names, network.settings, network.device)
        self._latest: Instance | None = None

    def update(self, rng: np.random.Generator, progress: float, options: Mapping[str, Any]) -> list[Rollout]:
        """Play batches of episodes on one problem, and take one step. `progress` runs from 0 to 1."""
        network, settings, envs = self.network, self.settings, self.envs

        # 1. Draw a problem. With one seed all environments draw the same, so their episodes can be compared.
        if settings.sweeps and "follow" not in options:
            options = {"opening": int(rng.integers(MOST_OPENINGS)), **options}
        seeds: Any = [int(rng.integers(2**62))] * envs.num_envs
        if settings.environment == ONE_SHOT and "problem" in options:
            seeds = None  # nothing is left to draw, and seeding each row takes a tenth of an update
        observation, _ = envs.reset(seed=seeds, options=dict(options))
        key, instance = self._instances.read(observation)
        encoding, self._latest = network(instance), instance

        # 2. Play. Each further batch goes on from the best episode of the one before.
        rollouts = [play(network, encoding, envs, observation, Sampler(rng, shares_noise=True))]
        while len(rollouts) < settings.episodes_in_a_row:
            # Episodes that all earn the same teach nothing, so the next ones are bolder.
            is_stuck = settings.reheat > 1 and np.ptp(rollouts[-1].rewards.sum(axis=1)) < 1e-9
            if is_stuck and "follow" not in options:
                observation, _ = envs.reset(seed=seeds, options=dict(options))
            else:
                observation, _ = envs.reset(options={"follow": rollouts[-1].best})
            sampler = Sampler(rng, heat=settings.reheat if is_stuck else 1.0)
            rollouts.append(play(network, encoding, envs, observation, sampler))

        bonus, losses = _geometric(settings.entropy, settings.final_entropy, progress), []
        for rollout in rollouts:
            # 3. Rewards to returns. One node's share of the reward shrinks as the graph grows. Multiplying by
            # the number of nodes undoes that, so that one entropy bonus suits graphs of every size.
            check_finite(rollout.rewards, "the rewards")
            rewards, nats = rollout.rewards * instance.count, rollout.choices[-1].entropy / envs.num_envs
            returns = returns_of(rewards, settings, nats, instance.is_pipeline)

            # 4. Returns to advantages. Each node takes that of the step at which it got its device.
            by_step = self._advantages(returns, key, progress)
            advantages = np.take_along_axis(by_step, rollout.actor.step_of, axis=1)

            # 5. Advantages to a loss. A large bonus makes episodes differ more, and so the advantages larger.
            # Dividing by it keeps the gradient about the same size while the bonus falls.
            loss = torch.stack([policy_loss(choices, advantages, bonus) for choices in rollout.choices]).sum()
            losses.append(loss / (envs.num_envs * max(bonus, LEAST_BONUS)))

        # 6. The gradient, and a step of Adam.
        self._step(torch.stack(losses).sum(), progress)
        return rollouts

    def _advantages(self, returns: np.ndarray, key: str, progress: float) -> np.ndarray:
        """(samples, steps): how much each return beats the baseline of its step. `key` names the problem."""
        if self.settings.baseline == "optimistic":
            # The gradient of a soft maximum over the samples, since only the best plan found matters. Under
            # the mean, one ruinous cut outweighs many small gains, and the policy retreats to one device.
            softness = _geometric(*SOFTNESS, progress)
            weights = np.exp((returns - returns.max(axis=0)) / softness)
            return softness * (weights / weights.mean(axis=0) - 1)
        baseline = mean = returns.mean(axis=0)
        if self.settings.baseline == "scaled":
            # So that a problem with much to gain does not drown the others.
            return (returns - mean) / (returns.std(axis=0) + LEAST_DEVIATION * abs(mean) + 1e-12)
        has_room = key in self.baselines or len(self.baselines) < KEPT_BASELINES
        if self.settings.baseline == "moving" and has_room:
            baseline = self.baselines.get(key, mean)
            baseline = baseline if baseline.shape == mean.shape else mean
            self.baselines[key] = baseline + (1 - BASELINE_DECAY) * (mean - baseline)
        return returns - baseline

    def _step(self, loss: Tensor, progress: float) -> None:
        self.optimizer.zero_grad()
        if loss.requires_grad:
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        check_finite(norm, "the gradients")
        self.last_good.keep()
        rate = self.settings.learning_rate * float(np.interp(progress, *RATE_DECAY))
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()

    def check_weights(self) -> None:
        """Raise if the latest step made the network diverge. Only the next update would notice otherwise."""
        if self._latest is not None:
            self.network(self._latest)


def play(
    network: PolicyNetwork,
    encoding: Encoding,
    envs: VectorEnv,
    observation: Mapping[str, Any],
    sampler: Sampler,
    sure: float = KEEP_UNSURE,
) -> Rollout:
    """From the `observation` of a reset to the end of the episodes, which are all of one length."""
    context, actor = network.start(encoding, envs, sampler, sure)
    rewards, is_over = [], False
    while not is_over:
        observation, reward, terminated, truncated, info = envs.step(actor.act(observation))
        rewards.append(np.array(reward, np.float64))
        is_over = bool(np.any(terminated | truncated))
    scored = list(envs.episodes.scored) if hasattr(envs, "episodes") else []
    return Rollout(np.column_stack(rewards), info, context, actor, scored)


def returns_of(rewards: np.ndarray, settings: MethodSettings, nats: float, is_pipeline: bool) -> np.ndarray:
    """(samples, steps): the sum of the rewards from each step on.

    Under the credit `schedule`, it is blended with the discounted sum. The more random an episode is (`nats`
    is its entropy), the more of a distant reward is noise, and the more the discounted sum weighs. A pipeline
    is not discounted, since a cut affects all later stages.
    """
    to_go = np.cumsum(rewards[:, ::-1], axis=1)[:, ::-1]
    if settings.credit != "schedule":
        return to_go
    discounted, weight = rewards.copy(), 1.0 if is_pipeline else FEW_NATS / max(nats, FEW_NATS)
    _discount(discounted, settings.discount)
    return (1 - weight) * discounted + weight * to_go


@compiled
def _discount(rewards: np.ndarray, discount: float) -> None:
    for row in range(len(rewards)):
        for step in range(rewards.shape[1] - 2, -1, -1):
            rewards[row, step] += discount * rewards[row, step + 1]


def policy_loss(choices: Choices, advantages: np.ndarray, entropy_bonus: float) -> Tensor:
    """It has the gradient of -advantage * log p(draw) + bonus * KL(p, prior), summed over the draws.

    The gradient of that divergence is the sum of p * log(p / prior) * grad log p. So both terms are constant
    weights on the table of log-probabilities, and the many draws never pass through autograd.
    """
    log_probs, (rows, options) = choices.log_probs, choices.log_probs.shape
    cells = choices.row * options + choices.option
    credit = np.bincount(cells, advantages.ravel()[choices.slot], rows * options)
    uses = np.bincount(choices.row, minlength=rows)
    with torch.no_grad():
        mass = torch.as_tensor(uses).to(log_probs)[:, None] * log_probs.exp()
        surprise = log_probs if choices.log_prior is None else log_probs - choices.log_prior
        weights = entropy_bonus * mass * surprise - torch.as_tensor(credit).to(log_probs).view(rows, options)
    return (weights * log_probs).sum()


def _geometric(start: float, end: float, progress: float) -> float:
    return start * (end / start) ** progress
