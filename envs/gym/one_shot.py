"""placement/OneShot-v0: place the whole graph in one action."""

from typing import Any

import numpy as np
from gymnasium import spaces

from placement.envs.gym.base import PlacementEnv
from placement.envs.gym.nodes import TINY_SECONDS
from placement.envs.problem import Problem
from placement.graphs.errors import InputError


class OneShotEnv(PlacementEnv):
    """An episode is one step.

    Observation: the coarsened graph, which never changes.
    Action: a device for each node. A node that may not run there goes to the fastest device where it may.
    Reward: 1 / (seconds + penalties).
    """

    def __init__(self, problem: Problem, **options: Any) -> None:
        super().__init__(problem, **options)
        self.action_space = spaces.MultiDiscrete(np.full(self._nodes.count, len(problem.cluster)))

    def action_masks(self) -> np.ndarray:
        """(nodes * devices,) bool, node by node."""
        return self._nodes.allowed.flatten()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._latest = None
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        action = np.asarray(action)
        if action.dtype.kind not in "iu" or not self.action_space.contains(action.astype(np.int64)):
            raise InputError(
                f"an action needs a device from 0 to {len(self.problem.cluster) - 1} "
                f"for each of the {self._nodes.count} nodes"
            )
        reward = 1 / max(self._score(action), TINY_SECONDS)
        return self._observe(), reward, True, False, self._info()
