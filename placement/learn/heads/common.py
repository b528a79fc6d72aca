"""What every head is given."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from placement.learn.choices import Choices, log_softmax
from placement.learn.grouping import Grouping
from placement.learn.instance import DEVICE_COLUMNS, Instance

PREFERENCES = 1 + DEVICE_COLUMNS


class Scene(NamedTuple):
    """A head's forward takes a Scene and returns Choices: a device for each slot of the grouping."""

    instance: Instance
    inputs: Tensor  # (nodes, width) before the encoder
    z: Tensor  # (nodes, width) after it
    encode: Callable[[Tensor], Tensor]
    grouping: Grouping
    start: np.ndarray  # (samples, nodes) the devices before any move
    rng: np.random.Generator

    def describe_groups(self) -> Tensor:
        """(rows, 2 * width). The first node keeps a group recognisable while other members come and go."""
        first = self.z.index_select(0, self.instance.tensor(self.grouping.first))
        return torch.cat([self.grouping.pooled, first], dim=1)

    def log_probs(self, preferences: Tensor, rows: np.ndarray | slice) -> Tensor:
        """Over the devices, for some groups: preferences weigh a device's traits and the time on it."""
        instance, seconds = self.instance, self.grouping.seconds[rows]
        lost = instance.tensor(np.log1p((seconds - seconds.min(axis=1, keepdims=True)) / instance.unit))
        logits = preferences[:, 1:] @ instance.device_features.T + preferences[:, :1] * lost
        return log_softmax(logits, instance.tensor(instance.nodes.allowed[self.grouping.first[rows]]))


def choices_by_turn(grouping: Grouping, log_probs: list[Tensor], drawn: list[np.ndarray]) -> Choices:
    """From a head that takes one group of every sample at each turn."""
    taken = np.flatnonzero(grouping.turns().ravel() >= 0)
    table = torch.stack(log_probs, dim=1).flatten(0, 1)
    return Choices(table, taken, np.stack(drawn, axis=1).ravel()[taken], grouping.slot)
