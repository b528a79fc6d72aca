"""placement/OneShot-v1: place the whole graph in one action."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from placement.envs.gym.environment import PlacementEnv, PlacementVectorEnv
from placement.envs.gym.episodes import Episodes


class OneShotEpisodes(Episodes):
    id = "placement/OneShot-v1"

    def action_space(self) -> spaces.Space:
        return spaces.MultiDiscrete(np.full(self.layout.nodes, self.layout.devices))

    def action_words(self) -> str:
        return f"{super().action_words()} for each of the {self.layout.nodes} nodes"

    def step_spaces(self) -> dict[str, spaces.Space]:
        return {"action_mask": spaces.MultiBinary([self.layout.nodes, self.layout.devices])}

    def state(self) -> dict[str, np.ndarray]:
        mask = np.zeros((self.count, self.layout.nodes, self.layout.devices), np.int8)
        mask[:, :, 0] = 1  # padding has one choice
        for prepared, rows in self.by_problem(np.arange(self.count)):
            count, width = prepared.nodes.allowed.shape
            mask[rows, :count, :width] = prepared.nodes.allowed
        return {"action_mask": mask}

    def _begin(
        self, rows: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]
    ) -> None:
        for row in rows:
            self.scored[row] = None

    def _advance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        values = np.zeros(len(rows))
        for prepared, places in self.by_problem(rows):
            choices = actions[places, : prepared.nodes.count]
            choices = np.where(choices < len(prepared.problem.cluster), choices, prepared.nodes.home)
            values[places] = self.score(rows[places], prepared.nodes.expand(choices))
        self.done[rows] = True
        return values


class OneShotEnv(PlacementEnv):
    """An episode is one step.

    Observation: the problem, and `action_mask`.
    Action: a device for each node. A node that may not run there goes to the fastest device where it may.
    Reward: the unsplit time over the plan's.
    """

    kind = OneShotEpisodes


class OneShotVectorEnv(PlacementVectorEnv):
    kind = OneShotEpisodes
