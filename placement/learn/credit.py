"""Which rewards a choice answers for, and how that compares with the other episodes of its batch."""

import numpy as np

from placement.graphs.loops import compiled
from placement.learn.settings import MethodSettings

# The lead, in mean node times, that makes one sample count e times as much as another. It grows over a run,
# so that the policy first chases its best samples and in the end makes its typical one good.
SOFTNESS = (1.5, 20.0)
BASELINE_DECAY = 0.9
FEW_NATS = 2.0


def geometric(start: float, end: float, progress: float) -> float:
    return start * (end / start) ** progress


@compiled
def _discount(rewards: np.ndarray, discount: float) -> None:
    for row in range(len(rewards)):
        for step in range(rewards.shape[1] - 2, -1, -1):
            rewards[row, step] += discount * rewards[row, step + 1]


def returns(rewards: np.ndarray, settings: MethodSettings, nats: float, is_pipeline: bool) -> np.ndarray:
    """(samples, steps): each step's return, as a blend of the discounted one and the undiscounted one.

    The more random choices an episode has (`nats` is its entropy), the more of a distant reward is noise, and
    the more the discounted return weighs. A pipeline is not discounted: a cut affects all later stages.
    """
    to_go = np.cumsum(rewards[:, ::-1], axis=1)[:, ::-1]
    if settings.credit != "schedule":
        return to_go
    discounted, weight = rewards.copy(), 1.0 if is_pipeline else FEW_NATS / max(nats, FEW_NATS)
    _discount(discounted, settings.discount)
    return (1 - weight) * discounted + weight * to_go


def optimistic_advantages(returns: np.ndarray, temperature: float) -> np.ndarray:
    """The gradient of a soft maximum over the samples rather than of their mean.

    Only the best placement found matters. Under the mean, one ruinous cut outweighs many small gains, and
    the policy retreats to one device before it finds the splits that need several choices to be right.
    """
    weights = np.exp((returns - returns.max(axis=0)) / temperature)
    return temperature * (weights / weights.mean(axis=0) - 1)
