"""Placeto's head as published: the encoder reads the whole placement again before every move."""

import numpy as np
from torch import nn

from placement.learn.choices import Choices, draw
from placement.learn.encoders import mlp
from placement.learn.heads.common import PREFERENCES, Scene, choices_by_turn
from placement.learn.instance import DEVICE_COLUMNS


class ReplayHead(nn.Module):
    """All episodes of a batch take each step together."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.device_code = nn.Linear(DEVICE_COLUMNS, width)
        self.status_code = nn.Embedding(3, width)  # waiting, current, visited
        self.preferences = mlp(width, 2 * width, PREFERENCES)

    def forward(self, scene: Scene) -> Choices:
        instance, grouping = scene.instance, scene.grouping
        codes = self.device_code(instance.device_features)
        placement, samples = scene.start, np.arange(len(scene.start))
        tables, drawn = [], []
        for turn in grouping.turns().T:
            cursor = grouping.first[grouping.row[turn]]
            status = 1 + np.sign(cursor[:, None] - grouping.leader)
            state = codes[instance.tensor(placement)] + self.status_code(instance.tensor(status))
            current = status == 1
            mean = instance.tensor(current / current.sum(axis=1, keepdims=True).clip(1))
            seen = (mean[:, None] @ scene.encode(scene.inputs + state))[:, 0]
            tables.append(scene.log_probs(self.preferences(seen), grouping.row[turn]))
            drawn.append(draw(tables[-1], samples, scene.rng))
            placement = np.where(current, drawn[-1][:, None], placement)
        return choices_by_turn(grouping, tables, drawn)
