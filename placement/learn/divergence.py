"""Training that meets NaN or an infinity: it stops, and goes back to its last good weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from placement.graphs.support.errors import PlacementError, some


class DivergedError(PlacementError):
    """From training, `last_good` is the policy or the ranker as it was before that."""

    last_good: Any = None


class LastGood:
    """A copy of the latest weights whose loss and gradients were finite.

    The weights that first give NaN are finite themselves, so it is not enough to skip their step.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._weights = [weights.detach() for weights in parameters]
        self._copies = [weights.clone() for weights in self._weights]

    def keep(self) -> None:
        for copy, weights in zip(self._copies, self._weights, strict=True):
            copy.copy_(weights)

    def restore(self) -> None:
        for copy, weights in zip(self._copies, self._weights, strict=True):
            weights.copy_(copy)


def check_finite(values: torch.Tensor | np.ndarray, what: str) -> None:
    if not (np.isfinite(values) if isinstance(values, np.ndarray) else values.isfinite()).all():
        raise DivergedError(f"{what} are not finite")


def check_storable(arrays: Mapping[str, Any]) -> None:
    """Such a file would not open, and might replace one that does."""
    if broken := [name for name, values in arrays.items() if not np.isfinite(values).all()]:
        raise DivergedError(f"the weights are not saved, since {some(broken)} are not finite")
