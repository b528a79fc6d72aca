"""placement/Construct-v0: build a schedule, one op a step."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from placement.envs.gym.construct.driver import Sweeps
from placement.envs.gym.construct.player import Player
from placement.envs.gym.construct.state import OP_COLUMNS, OPTION_COLUMNS, PRIORITY, PRIORITY_TERMS
from placement.envs.gym.environment import PlacementEnv, PlacementVectorEnv
from placement.envs.gym.episodes import Episodes
from placement.envs.gym.options import EnvOptions
from placement.envs.gym.rendering import Gantt, growing_gantt
from placement.envs.gym.source import ProblemsLike
from placement.envs.simulator.growing.state import NONE
from placement.graphs.graph import MAX_OPS
from placement.graphs.support.errors import InputError, PlacementError

MOST_NODES = 32_768


class ConstructEpisodes(Episodes):
    id = "placement/Construct-v0"
    defaults = EnvOptions(coarsening="none", max_nodes=MOST_NODES, order="sweep")
    pads_nodes = False
    reset_options = ("problem", "follow", "opening", "priority")
    step_columns: ClassVar = {"options": OPTION_COLUMNS, "step": OP_COLUMNS}

    def __init__(self, count: int, source: ProblemsLike, options: Mapping[str, Any]) -> None:
        super().__init__(count, source, options)
        self._sweeps = Sweeps(count, self.layout.devices)
        self._unsplit = np.ones(count)  # each row's seconds
        self._has_moved = np.zeros(count, np.bool_)

    def action_space(self) -> spaces.Space:
        return spaces.Discrete(self.layout.devices)

    def step_spaces(self) -> dict[str, spaces.Space]:
        return {
            "op": spaces.Discrete(MAX_OPS),
            "node": spaces.Discrete(self.layout.nodes),
            "options": spaces.Box(-8, 8, (self.layout.devices, len(OPTION_COLUMNS)), np.float32),
            "step": spaces.Box(-1, 1, (len(OP_COLUMNS),), np.float32),
            "action_mask": spaces.MultiBinary(self.layout.devices),
        }

    def state(self) -> dict[str, np.ndarray]:
        ops, tables = self._sweeps.op.clip(0), self._sweeps.columns
        nodes = [one.nodes.coarse.node_of[op] for one, op in zip(self.prepared, ops.tolist(), strict=True)]
        return {
            "op": ops,
            "node": np.array(nodes, np.int64),
            "options": tables.options.copy(),
            "step": tables.ops.copy(),
            "action_mask": tables.mask.copy(),
        }

    def gantt(self, row: int) -> Gantt:
        return super().gantt(row) if self.done[row] else growing_gantt(self._sweeps.current[row].grown)

    def _begin(
        self, rows: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]
    ) -> None:
        change = np.asarray(options.get("priority", 0.0), np.float64)
        if change.shape not in ((), (2, PRIORITY_TERMS)) or not np.isfinite(change).all():
            raise InputError(f"priority must be 2 rows of {PRIORITY_TERMS} finite weights")
        if not isinstance(opening := options.get("opening", 0), int | np.integer):
            raise InputError(f"opening must be a whole number, not {opening!r}")
        prepared = [self.prepared[row] for row in rows.tolist()]
        if (followed := self.followed(rows, options)) is None:
            self._sweeps.open(
                rows.tolist(), [one.openings for one in prepared], int(opening), PRIORITY + change
            )
        else:
            self._sweeps.follow(rows.tolist(), followed.tolist(), PRIORITY + change)
        self._sweeps.look(rows)
        for row in rows:
            self.scored[row] = None
        self._unsplit[rows], self._has_moved[rows] = [one.unsplit_seconds for one in prepared], False

    def _advance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        self._sweeps.step(rows, actions)
        self._has_moved[rows] = True
        earned = self._expected_value(self._sweeps.estimate[rows], self._unsplit[rows])
        if (ended := self._sweeps.op[rows] == NONE).any():
            earned[ended] = self._final_value(rows[ended])
        return earned

    def step_to_end(self, player: Player) -> np.ndarray:
        """The (rows, steps) rewards that `step` would have given for the player's actions."""
        if len(set(self.prepared)) != 1 or self._has_moved.any():
            raise PlacementError("a Player needs episodes that have just begun, all on one problem")
        rows, self._has_moved[:] = np.arange(self.count), True
        estimates = self._sweeps.finish(player, self.prepared[0].nodes.coarse.node_of)
        self._sweeps.look(rows)
        earned = self._expected_value(estimates, self._unsplit[:, None])
        earned[:, -1] = self._final_value(rows)
        return np.diff(earned, axis=1, prepend=0.0)

    def _expected_value(self, estimates: np.ndarray, unsplit: np.ndarray) -> np.ndarray:
        return self.value(estimates, unsplit) if self.options.dense else np.zeros(estimates.shape)

    def _final_value(self, rows: np.ndarray) -> np.ndarray:
        return self.score_grown(rows, {row: self._sweeps.current[row].grown for row in rows.tolist()})


class ConstructEnv(PlacementEnv):
    """An episode is one sweep, which offers each op once.

    Observation: the problem; the `op` in hand, its `node` and the `step`'s columns; `options`, which has a
    row of columns for each device; and `action_mask`, which keeps the hard limits as far as they can be seen.
    Action: a device for the op. In place of one that the mask forbids, the classical rule chooses.
    Reward: the change in the unsplit time over the expected one, which at the last step is the plan's.
    """

    kind = ConstructEpisodes


class ConstructVectorEnv(PlacementVectorEnv):
    kind = ConstructEpisodes
    episodes: ConstructEpisodes

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """A `Player` as the action takes every step of the episodes. The rewards have a column for each."""
        if isinstance(actions, Player):
            return self._outcome(self.episodes.step_to_end(actions))
        return super().step(actions)
