"""What a policy shows of its episodes: to a researcher, and in the plan that it returns."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import evaluate, plan_from
from placement.learn.choices import to_numpy
from placement.learn.reinforce import Rollout
from placement.placers.budget import Budget
from placement.placers.list_scheduling import repair
from placement.placers.sweep import sweep

MOST_EXPLAINED_OPS = 20_000


@dataclass(frozen=True, eq=False)
class Samples:
    """Placements of one problem, by op. The seconds are predicted."""

    devices: np.ndarray  # (count, ops)
    orders: np.ndarray  # (count, ops) as `pl.evaluate` and `pl.plan_from` take them
    groups: np.ndarray  # (count, ops) numbered from 0; a group's ops share a device
    seconds: np.ndarray  # (count,)
    feasible: np.ndarray  # (count,)
    log_prob: Tensor  # (count,) of the groups and the devices, with gradients
    probabilities: np.ndarray  # (count, ops, devices) from which each op's device was drawn
    embeddings: np.ndarray  # (ops, width)


def samples_of(envs: Any, rollout: Rollout) -> Samples:
    scored, node_of, (count, nodes) = rollout.scored, envs.node_of, rollout.leader.shape
    devices = np.stack([placed.devices for placed in scored])
    width = rollout.context.instance.seconds.shape[1]
    groups, probabilities = _describe_draws(rollout, node_of, devices, width)
    return Samples(
        devices=devices,
        orders=np.stack([placed.order for placed in scored]),
        groups=groups,
        seconds=np.array([placed.seconds for placed in scored]),
        feasible=np.array([placed.feasible for placed in scored]),
        log_prob=torch.stack([choices.log_prob(count, nodes) for choices in rollout.choices]).sum(dim=0),
        probabilities=probabilities,
        embeddings=to_numpy(rollout.context.z)[node_of],
    )


def _describe_draws(
    rollout: Rollout, node_of: np.ndarray, devices: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each op's group, and the odds of its draw. An op with no draw of its own device had no choice."""
    made, leader = rollout.choices[-1], rollout.leader
    labels = leader[:, node_of] * width + devices
    groups = np.stack([np.unique(row, return_inverse=True)[1] for row in labels])
    own, of_group = np.full((2, *leader.shape), -1)
    own.ravel()[made.slot] = of_group[made.slot // leader.shape[1], leader.ravel()[made.slot]] = np.arange(
        len(made.slot)
    )
    draw = np.where(own >= 0, own, np.take_along_axis(of_group, leader, axis=1))[:, node_of]
    probabilities = np.eye(width, dtype=np.float32)[devices]
    drawn = np.append(made.option, -1)[draw] == devices
    if drawn.any():
        probabilities[drawn] = np.exp(to_numpy(made.log_probs))[made.row[draw[drawn]]]
    return groups, probabilities


class BestEpisode:
    """The episode behind a budget's best placement."""

    def __init__(self, budget: Budget, envs: Any) -> None:
        self._budget, self._envs = budget, envs
        self._found: tuple[Rollout, np.ndarray] | None = None

    def note(self, rollout: Rollout) -> None:
        devices = np.stack([placed.devices for placed in rollout.scored])
        if np.array_equal(devices[rollout.best], self._budget.candidates[0].devices):
            self._found = rollout, devices

    def plan(self) -> Plan:
        """Only if no sample keeps the memory limits and stage caps is the closest one repaired."""
        problem, best = self._budget.problem, self._budget.candidates[0]
        if not best.feasible:
            return _repaired(problem, best.devices, self._budget.seed)
        plan = self._budget.best_plan()
        if self._found is None or len(best.devices) > MOST_EXPLAINED_OPS:
            return plan
        rollout, devices = self._found
        if not np.array_equal(devices[rollout.best], best.devices):
            return plan
        with torch.no_grad():
            described = _describe_draws(rollout, self._envs.node_of, devices, len(problem.cluster))
        groups, odds = (part[rollout.best] for part in described)
        confidence = odds[np.arange(len(odds)), best.devices].astype(float).round(3)
        return replace(
            plan, results={"policy": {"groups": groups.tolist(), "confidence": confidence.tolist()}}
        )


def _repaired(problem: Problem, wished: np.ndarray, seed: int) -> Plan:
    devices, order = repair(problem, wished)
    if not evaluate(problem, devices[None], order[None]).feasible[0]:
        plan = sweep(problem, spare := Budget(problem, seed=seed))
        if spare.candidates[0].feasible:
            warnings.warn(
                "none of the policy's samples could be made to fit, so this plan is sweep's", stacklevel=2
            )
            return plan
    return plan_from(problem, devices, order)
