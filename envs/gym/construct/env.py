"""placement/Construct-v0: build a schedule, one op a step."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from placement.envs.gym.construct.columns import describe
from placement.envs.gym.construct.state import (
    OP_COLUMNS,
    OPTION_COLUMNS,
    PRIORITY,
    PRIORITY_TERMS,
    Columns,
    Sweep,
    Sweeper,
    copy_result,
    new_columns,
)
from placement.envs.gym.construct.sweep import advance, begin, is_open_to
from placement.envs.gym.environment import PlacementEnv, PlacementVectorEnv
from placement.envs.gym.episodes import Episodes
from placement.envs.gym.options import EnvOptions
from placement.envs.gym.source import Source
from placement.graphs.errors import InputError
from placement.graphs.graph import MAX_OPS
from placement.graphs.loops import compiled
from placement.graphs.struct_type import struct_at

MOST_NODES = 32_768
BEGIN_OPENING, BEGIN_FOLLOWING = -1, -2  # in place of an action


@compiled
def _step_rows(
    like: Sweep,
    addresses: np.ndarray,
    rows: np.ndarray,
    actions: np.ndarray,
    c: Columns,
    ops: np.ndarray,
    estimates: np.ndarray,
) -> None:
    for i in range(len(rows)):
        row, here = rows[i], actions[i]
        s = struct_at(like, addresses[row])
        if here < 0:
            begin(s, here == BEGIN_OPENING)
        else:
            advance(s, here if here < len(s.devices) and is_open_to(s, here) else s.cursor[0].favourite)
        describe(s, c, row)
        ops[row], estimates[row] = s.cursor[0].op, s.cursor[0].estimate


class ConstructEpisodes(Episodes):
    id = "placement/Construct-v0"
    defaults = EnvOptions(coarsening="none", max_nodes=MOST_NODES, order="sweep")
    pads_nodes = False
    reset_options = ("problem", "follow", "opening", "priority")
    step_columns: ClassVar = {"options": OPTION_COLUMNS, "step": OP_COLUMNS}

    def __init__(self, count: int, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(count, source, options)
        self.sweeps: dict[int, Sweep] = {}  # by row
        self.addresses = np.zeros(count, np.int64)
        self.step_tables = new_columns(count, self.layout.devices)
        self._pairs: dict[int, tuple[Sweeper, tuple[Sweep, Sweep]]] = {}
        self._op, self._estimate, self._unsplit = np.zeros(count, np.int64), np.zeros(count), np.ones(count)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has addresses of its own, and its tables' two views must share their memory again."""
        vars(self).update(state)
        tables, self.step_tables = self.step_tables, new_columns(self.count, self.layout.devices)
        for name in ("options", "ops", "mask"):
            getattr(self.step_tables, name)[...] = getattr(tables, name)
        self.addresses = np.array(
            [self.sweeps[row].address if self.sweeps else 0 for row in range(self.count)]
        )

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
        ops, tables = self._op.clip(0), self.step_tables
        nodes = [one.nodes.coarse.node_of[op] for one, op in zip(self.prepared, ops.tolist(), strict=True)]
        return {
            "op": ops,
            "node": np.array(nodes, np.int64),
            "options": tables.options.copy(),
            "step": tables.ops.copy(),
            "action_mask": tables.mask.copy(),
        }

    def _begin(
        self, rows: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]
    ) -> None:
        followed, earlier, pairs = self.followed(rows, options), dict(self.sweeps), dict(self._pairs)
        priority = np.asarray(options.get("priority", 0.0), np.float64)
        if priority.shape not in ((), (2, PRIORITY_TERMS)) or not np.isfinite(priority).all():
            raise InputError(f"priority must be 2 rows of {PRIORITY_TERMS} finite weights")
        if not isinstance(opening := options.get("opening", 0), int | np.integer):
            raise InputError(f"opening must be a whole number, not {opening!r}")
        for place, row in enumerate(rows.tolist()):
            prepared = self.prepared[row]
            sweeper = prepared.openings.sweeper(opening) if followed is None else pairs[followed[place]][0]
            if row not in self._pairs or self._pairs[row][0] is not sweeper:
                self._pairs[row] = sweeper, sweeper.new_pair()
            last = None if followed is None else earlier[followed[place]]
            backward = opening % 2 if last is None else not last.grown.way.backward
            sweep = self.sweeps[row] = self._pairs[row][1][backward]
            if last is not None and last.ahead is not sweep.ahead:
                copy_result(last, sweep)
            sweep.priority[:], self.trials[row] = PRIORITY + priority, None
            self.addresses[row], self._unsplit[row] = sweep.address, prepared.unsplit_seconds
        self._step(rows, np.full(len(rows), BEGIN_OPENING if followed is None else BEGIN_FOLLOWING))

    def _step(self, rows: np.ndarray, actions: np.ndarray) -> None:
        _step_rows(self.sweeps[0], self.addresses, rows, actions, self.step_tables, self._op, self._estimate)

    def _advance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        self._step(rows, actions)
        earned = self._expected_value(self._estimate[rows], self._unsplit[rows])
        if (ended := self._op[rows] < 0).any():
            earned[ended] = self._finish(rows[ended])
        return earned

    def _expected_value(self, estimates: np.ndarray, unsplit: np.ndarray) -> np.ndarray:
        return self.value(estimates, unsplit) if self.options.dense else np.zeros(estimates.shape)

    def _finish(self, rows: np.ndarray) -> np.ndarray:
        values = np.zeros(len(rows))
        for _, places in self.by_problem(rows):
            grown = [self.sweeps[row].grown for row in rows[places].tolist()]
            devices, orders = (
                np.stack([one.placement for one in grown]),
                np.stack([one.order for one in grown]),
            )
            values[places] = self.score(rows[places], devices, orders)
        self.done[rows] = True
        return values

    def rewards_after(self, estimates: np.ndarray) -> np.ndarray:
        """(rows, steps), for compiled code that has finished all sweeps and kept each estimate."""
        earned = self._expected_value(estimates, self._unsplit[:, None])
        earned[:, -1] = self._finish(np.arange(self.count))
        return np.diff(earned, axis=1, prepend=0.0)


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
