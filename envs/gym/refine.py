"""placement/Refine-v1: Placeto's environment, which moves one node at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from placement.envs.gym.environment import PlacementEnv, PlacementVectorEnv
from placement.envs.gym.episodes import Episodes
from placement.envs.gym.ordering import ORDERINGS
from placement.envs.gym.rendering import Gantt, placed_gantt
from placement.envs.gym.source import ProblemsLike


class RefineEpisodes(Episodes):
    id = "placement/Refine-v1"
    reset_options = ("problem", "follow")

    def __init__(self, count: int, source: ProblemsLike, options: Mapping[str, Any]) -> None:
        super().__init__(count, source, options)
        self._placement = np.zeros((count, self.layout.nodes), np.int64)
        self._visited = np.zeros((count, self.layout.nodes), np.int8)
        self._mask = np.zeros((count, self.layout.devices), np.int8)
        self._turn, self._node = np.zeros((2, count), np.int64)
        self._value = np.full(count, np.nan)  # of the placement; NaN until it is scored

    def action_space(self) -> spaces.Space:
        return spaces.Discrete(self.layout.devices)

    def step_spaces(self) -> dict[str, spaces.Space]:
        return {
            "placement": spaces.MultiDiscrete(np.full(self.layout.nodes, self.layout.devices)),
            "visited": spaces.MultiBinary(self.layout.nodes),
            "node": spaces.Discrete(self.layout.nodes),
            "action_mask": spaces.MultiBinary(self.layout.devices),
        }

    def state(self) -> dict[str, np.ndarray]:
        arrays: tuple[np.ndarray, ...] = self._placement, self._visited, self._node, self._mask
        names = "placement", "visited", "node", "action_mask"
        return {name: values.copy() for name, values in zip(names, arrays, strict=True)}

    def gantt(self, row: int) -> Gantt:
        """Of the placement in hand, which may not have been scored."""
        problem, nodes = self.prepared[row].problem, self.prepared[row].nodes
        devices = nodes.expand(self._placement[[row], : nodes.count])
        order = ORDERINGS[self.options.order](problem, devices) if self.options.order in ORDERINGS else None
        return placed_gantt(problem, devices[0], order)

    def _begin(
        self, rows: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]
    ) -> None:
        self._visited[rows] = self._turn[rows] = self._mask[rows] = 0
        if (followed := self.followed(rows, options)) is not None:
            self._placement[rows], self._value[rows] = self._placement[followed], self._value[followed]
            for row, placed in zip(rows, [self.scored[row] for row in followed], strict=True):
                self.scored[row] = placed
        else:
            self._placement[rows], self._value[rows] = 0, np.nan
            for row, rng in zip(rows, rngs, strict=True):
                nodes, self.scored[row] = self.prepared[row].nodes, None
                start = nodes.random_choices(rng) if self.options.start == "random" else nodes.home
                self._placement[row, : nodes.count] = start[nodes.follows]
        for prepared, places in self.by_problem(rows):
            self._point(rows[places], prepared.nodes.deciders[0])

    def _point(self, rows: np.ndarray, node: np.ndarray) -> None:
        allowed = self.prepared[rows[0]].nodes.allowed
        self._node[rows], self._mask[rows, : allowed.shape[1]] = node, allowed[node]

    def _rescore(self, rows: np.ndarray) -> None:
        """Of rows that have one problem."""
        if len(rows := rows[np.isnan(self._value[rows])]):
            nodes = self.prepared[rows[0]].nodes
            self._value[rows] = self.score(rows, nodes.expand(self._placement[rows, : nodes.count]))

    def _advance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        for prepared, places in self.by_problem(rows):
            own, action, nodes = rows[places], actions[places], prepared.nodes
            node, placement = self._node[own], self._placement[own, : nodes.count]
            moves = (self._mask[own, action] == 1) & (self._placement[own, node] != action)
            members = nodes.follows == node[:, None]
            self._placement[own, : nodes.count] = np.where(
                members & moves[:, None], action[:, None], placement
            )
            self._visited[own, : nodes.count] |= members
            self._value[own[moves]] = np.nan
            self._turn[own] += 1
            self.done[own] = self._turn[own] == len(nodes.deciders)
            # Even an episode that moved nothing is scored, so that a budget of evaluations always ends.
            self._value[own[self.done[own] & (self.evaluations[own] == 0)]] = np.nan
            self._point(own, nodes.deciders[self._turn[own].clip(max=len(nodes.deciders) - 1)])
            self._rescore(own if self.options.dense else own[self.done[own]])
        return np.where(self.done[rows] | self.options.dense, self._value[rows], np.nan)


class RefineEnv(PlacementEnv):
    """An episode visits each node once, in topological order, from a full placement.

    Observation: the problem, with `placement`, `visited`, the `node` in hand and `action_mask`.
    Action: a device for that node. One that the mask forbids leaves the node where it is.
    Reward: the change in the unsplit time over the plan's, from 0 before the first step.
    """

    kind = RefineEpisodes


class RefineVectorEnv(PlacementVectorEnv):
    kind = RefineEpisodes
