"""What every head is given, and the actor of those that place all groups in one step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from placement.learn.choices import Choices, Sampler, log_softmax
from placement.learn.grouping import Grouping
from placement.learn.instance import DEVICE_COLUMNS, Instance

PREFERENCES = 1 + DEVICE_COLUMNS
# Values of Context.sure. Training drops near-certain draws, which have almost no gradient. No probability
# reaches 2, so with that none is dropped.
KEEP_UNSURE, KEEP_ALL = 0.998, 2.0


class Context(NamedTuple):
    instance: Instance
    inputs: Tensor  # (nodes, width) before the encoder
    z: Tensor  # (nodes, width) after it
    encode_at: Callable[[Tensor, np.ndarray], Tensor]  # runs the encoder again: see PolicyNetwork.start
    grouping: Grouping
    sampler: Sampler
    sure: float  # a draw at least this likely need not be kept
    takes_player: bool  # whether the environment accepts a compiled Player as one action for all steps

    def describe_groups(self) -> Tensor:
        """(rows, 2 * width). The first node keeps a group recognisable while other members come and go."""
        first = self.z.index_select(0, self.instance.tensor(self.grouping.first))
        return torch.cat([self.grouping.pooled, first], dim=1)

    def logits(self, preferences: Tensor, rows: np.ndarray | slice) -> Tensor:
        """Over the devices, for some groups: preferences weigh a device's traits and the time on it."""
        seconds = self.grouping.seconds[rows]
        lost = self.instance.tensor(np.log1p(seconds - seconds.min(axis=1, keepdims=True)))
        return preferences[:, 1:] @ self.instance.device_features.T + preferences[:, :1] * lost

    def masked(self, logits: Tensor, rows: np.ndarray | slice) -> Tensor:
        return log_softmax(logits, self.instance.tensor(self.instance.allowed[self.grouping.first[rows]]))

    def log_probs(self, preferences: Tensor, rows: np.ndarray | slice) -> Tensor:
        return self.masked(self.logits(preferences, rows), rows)


class Actor(Protocol):
    step_of: np.ndarray  # (samples, nodes) the step at which each node got its device

    def act(self, observation: Mapping[str, Any]) -> Any:
        """The actions for the environment's `step`."""
        ...

    def choices(self) -> Choices:
        """Once the episodes are over: the draws that it kept, with gradients."""
        ...


class OneShotActor:
    def __init__(self, head: nn.Module, context: Context) -> None:
        self._choices: Choices = head(context)
        self._devices = context.grouping.spread(self._choices.option)
        self.step_of = np.zeros_like(self._devices)

    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        padding = observation["action_mask"].shape[1] - self._devices.shape[1]
        return np.pad(self._devices, ((0, 0), (0, padding)))

    def choices(self) -> Choices:
        return self._choices
