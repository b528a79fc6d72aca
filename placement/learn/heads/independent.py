"""HSDAG's placer: an MLP gives each group a distribution over the devices."""

import numpy as np
from torch import nn

from placement.learn.choices import Choices, draw, log_softmax
from placement.learn.encoders import mlp
from placement.learn.heads.common import Scene
from placement.learn.instance import DEVICE_COLUMNS


class IndependentHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.preferences = mlp(2 * width, width, DEVICE_COLUMNS + 1)

    def forward(self, scene: Scene) -> Choices:
        instance, grouping = scene.instance, scene.grouping
        preferences = self.preferences(scene.describe_groups())
        lost = np.log1p((grouping.seconds - grouping.seconds.min(axis=1, keepdims=True)) / instance.unit)
        logits = preferences[:, 1:] @ instance.device_features.T + preferences[:, :1] * instance.tensor(lost)
        log_probs = log_softmax(logits, instance.tensor(instance.nodes.allowed[grouping.first]))
        return Choices(log_probs, grouping.row, draw(log_probs, grouping.row, scene.rng), grouping.slot)
