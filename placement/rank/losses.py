"""Training losses. Each takes scores (..., configs), lower meaning faster, and the targets (configs,)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def targets_of(runtimes: np.ndarray) -> Tensor:
    """Standardised log runtimes, in float64 because runtimes of one graph can differ in the eighth digit."""
    logs = np.log(runtimes)
    return torch.from_numpy((logs - logs.mean()) / (logs.std() or 1.0))


def pairwise_hinge(scores: Tensor, targets: Tensor) -> Tensor:
    """The slower of each pair should score higher by 1. Ties teach nothing."""
    slower = (targets[:, None] > targets).to(scores.dtype)
    shortfall = torch.relu((1 - scores)[..., :, None] + scores[..., None, :])
    return (shortfall.flatten(-2) @ slower.flatten()).mean() / slower.sum().clamp(min=1)


def list_mle(scores: Tensor, targets: Tensor) -> Tensor:
    """The negative log-likelihood, per draw, of drawing the configurations fastest first."""
    slowest_first = -scores[..., torch.argsort(targets, descending=True, stable=True)]
    return (torch.logcumsumexp(slowest_first, -1) - slowest_first).mean()


def mean_squared_error(scores: Tensor, targets: Tensor) -> Tensor:
    return (scores - targets.to(scores.dtype)).square().mean()


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "hinge": pairwise_hinge,
    "listmle": list_mle,
    "mse": mean_squared_error,
}
