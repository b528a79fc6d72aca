"""HSDAG's placer: an MLP gives each group a distribution over the devices."""

from torch import nn

from placement.learn.choices import Choices, draw
from placement.learn.encoders import mlp
from placement.learn.heads.common import PREFERENCES, Scene


class IndependentHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.preferences = mlp(2 * width, width, PREFERENCES)

    def forward(self, scene: Scene) -> Choices:
        grouping = scene.grouping
        log_probs = scene.log_probs(self.preferences(scene.describe_groups()), slice(None))
        return Choices(log_probs, grouping.row, draw(log_probs, grouping.row, scene.rng), grouping.slot)
