"""placement/Refine-v0: Placeto's environment, which moves one node at a time."""

from typing import Any

import numpy as np
from gymnasium import spaces

from placement.envs.gym.base import PlacementEnv
from placement.envs.problem import Problem
from placement.graphs.errors import InputError, PlacementError, unknown

REWARDS = ("dense", "terminal")
STARTS = ("random", "single")


class RefineEnv(PlacementEnv):
    """An episode visits each node once, in topological order, from a `random` or `single`-device start.

    Observation: the coarsened graph, with `placement`, `visited`, `cursor` and `action_mask`.
    Action: a device for the node at the cursor. One that the mask forbids leaves the node where it is.
    Reward: `dense` is the drop in seconds + penalties; `terminal` is 0, then minus their final value.
    """

    def __init__(
        self, problem: Problem, *, reward: str = "dense", start: str = "random", **options: Any
    ) -> None:
        if reward not in REWARDS:
            raise InputError(unknown("reward", reward, REWARDS))
        if start not in STARTS:
            raise InputError(unknown("start", start, STARTS))
        super().__init__(problem, **options)
        self._dense, self._start = reward == "dense", start
        nodes, devices = self._nodes, len(problem.cluster)
        self._turns = np.flatnonzero(nodes.follows == np.arange(nodes.count))
        self._turn = len(self._turns)
        self._placement = nodes.home.astype(np.int64)
        self._cost = 0.0
        self.action_space = spaces.Discrete(devices)
        assert isinstance(self.observation_space, spaces.Dict)
        self.observation_space = spaces.Dict(
            {
                **self.observation_space.spaces,
                "placement": spaces.MultiDiscrete(np.full(nodes.count, devices)),
                "visited": spaces.MultiBinary(nodes.count),
                "cursor": spaces.Discrete(nodes.count),
                "action_mask": spaces.MultiBinary(devices),
            }
        )

    @property
    def _cursor(self) -> int:
        return int(self._turns[min(self._turn, len(self._turns) - 1)])

    def action_masks(self) -> np.ndarray:
        """(devices,) bool: where the node at the cursor may go."""
        return self._nodes.allowed[self._cursor].copy()

    def _observe(self) -> dict[str, Any]:
        follows = self._nodes.follows
        return super()._observe() | {
            "placement": self._placement[follows],
            "visited": np.isin(follows, self._turns[: self._turn]).astype(np.int8),
            "cursor": np.int64(self._cursor),
            "action_mask": self.action_masks().astype(np.int8),
        }

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        nodes = self._nodes
        start = nodes.random_choices(self.np_random, 1)[0] if self._start == "random" else nodes.home
        self._placement, self._turn = start.astype(np.int64), 0
        self._cost = self._score(self._placement)
        return self._observe(), self._info()

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if self._turn == len(self._turns):
            raise PlacementError("the episode is over; call reset()")
        if not self.action_space.contains(action):
            raise InputError(
                f"an action is a device from 0 to {len(self.problem.cluster) - 1}, not {action!r}"
            )
        moved = self.action_masks()[int(action)] and self._placement[self._cursor] != action
        if moved:
            self._placement[self._cursor] = action
        self._turn += 1
        done, before = self._turn == len(self._turns), self._cost
        if self._dense:
            self._cost = self._score(self._placement) if moved else before
            return self._observe(), before - self._cost, done, False, self._info()
        if done:
            return self._observe(), -self._score(self._placement), True, False, self._info()
        return self._observe(), 0.0, False, False, {}
