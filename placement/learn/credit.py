"""Which choice answers for which part of a placement's time, and how that compares with other samples."""

import numpy as np

from placement.envs.gym.base import penalised_seconds
from placement.envs.gym.nodes import TINY_SECONDS
from placement.envs.gym.scoring import Trials
from placement.envs.simulator import Scores
from placement.learn.instance import Instance
from placement.learn.settings import Settings

HORIZON = 16  # nodes
# The lead, in mean node times, that makes one sample count e times as much as another. It grows over a run,
# so that the policy first chases its best samples and in the end makes its typical one good.
SOFTNESS = (1.5, 20.0)
BASELINE_DECAY = 0.9


def geometric(start: float, end: float, progress: float) -> float:
    return start * (end / start) ** progress


def total_costs(instance: Instance, settings: Settings, scores: Scores) -> np.ndarray:
    """(samples,) seconds and penalties."""
    if settings.memory_penalty:
        return penalised_seconds(instance.nodes, scores, settings.memory_penalty)
    over = scores.excess_bytes / max(instance.problem.tables.capacity.min(), 1.0)
    return scores.seconds + instance.ceiling * (~scores.feasible + over + scores.violations)


def stretch_seconds(instance: Instance, trials: Trials) -> np.ndarray:
    """(samples, nodes): how long the schedule took to get from shortly before each node to well after it.

    What happens far from a node is noise to its choice.
    """
    count = instance.nodes.count
    reached = np.maximum.accumulate(trials.ends[:, instance.nodes.coarse.last_ops], axis=1)
    before, after = np.zeros((len(reached), HORIZON + 1)), np.repeat(reached[:, -1:], 2 * HORIZON, axis=1)
    running = np.cumsum(np.hstack([before, reached, after]), axis=1)
    means = (running[:, HORIZON:] - running[:, :-HORIZON]) / HORIZON  # [p]: over the nodes just before p
    return means[:, 2 * HORIZON + 1 : 2 * HORIZON + 1 + count] - means[:, :count]


def rewards_from(costs: np.ndarray, instance: Instance, reward: str) -> np.ndarray:
    """Each shape is scaled to have the slope of the linear one at the time of the unsplit model."""
    relative = np.maximum(costs, TINY_SECONDS) / instance.nodes.work
    shaped = {"linear": -relative, "inverse": 1 / relative, "sqrt": -2 * np.sqrt(relative)}[reward]
    return shaped * instance.nodes.count


def optimistic_advantages(rewards: np.ndarray, temperature: float) -> np.ndarray:
    """The gradient of a soft maximum over the samples rather than of their mean.

    Only the best placement found matters. Under the mean, one ruinous cut outweighs many small gains, and
    the policy retreats to one device before it finds the splits that need several choices to be right.
    """
    weights = np.exp((rewards - rewards.max(axis=0)) / temperature)
    return temperature * (weights / weights.mean(axis=0) - 1)
