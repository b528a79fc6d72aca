"""The driver of sweeps, which Construct-v0 and the classical method `sweep` share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from placement.envs.gym.construct.columns import describe
from placement.envs.gym.construct.player import Player, choose
from placement.envs.gym.construct.state import Columns, Openings, Sweep, Sweeper, copy_result, new_columns
from placement.envs.gym.construct.sweep import advance, begin, is_open_to
from placement.envs.simulator.growing.state import NONE
from placement.graphs.support.compiler.struct_type import struct_at
from placement.graphs.support.loops import compiled, sized


@compiled
def _begin_or_follow_rule(s: Sweep, opening: bool, estimates: np.ndarray) -> None:
    """Begin a sweep or, with `estimates` to fill, take its steps. As two loops, it compiles 4 s longer."""
    if len(estimates) == 0:
        begin(s, opening)
    for step in range(len(estimates)):
        advance(s, s.cursor[0].favourite)
        estimates[step] = s.cursor[0].estimate


@compiled
def _step_sweeps(
    like: Sweep,
    addresses: np.ndarray,
    rows: np.ndarray,
    devices: np.ndarray,
    c: Columns,
    ops: np.ndarray,
    estimates: np.ndarray,
) -> None:
    for i in range(len(rows)):
        row, here = rows[i], devices[i]
        s = struct_at(like, addresses[row])
        if here != NONE:
            advance(s, here if here < len(s.devices) and is_open_to(s, here) else s.cursor[0].favourite)
        describe(s, c, row)
        ops[row], estimates[row] = s.cursor[0].op, s.cursor[0].estimate


@compiled
def _follow_player(s: Sweep, player: Player, node_of: np.ndarray, row: int, estimates: np.ndarray) -> None:
    for step in range(len(s.ops)):
        cursor = s.cursor[0]
        advance(s, choose(s, player, row, step, node_of[cursor.op]))
        estimates[step] = cursor.estimate


class Sweeps:
    """A sweep in each row. `open` or `follow` begins it, and `step` or `finish` places its ops.

    `work` is the size of the whole job, as `sized` takes it. A small one does not wait for the compiler.
    """

    def __init__(self, count: int, devices: int, work: float = math.inf) -> None:
        self.current: dict[int, Sweep] = {}  # by row
        # Filled by `step` and `look`: each row's op in hand, its columns, and the plan's expected seconds.
        self.op, self.estimate = np.zeros(count, np.int64), np.zeros(count)
        self.columns = new_columns(count, devices)
        self._pairs: dict[int, tuple[Sweeper, tuple[Sweep, Sweep]]] = {}
        self._addresses, self._work = np.zeros(count, np.int64), work

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has addresses of its own, and the two views of each table must share their memory again."""
        vars(self).update(state)
        copied, self.columns = self.columns, new_columns(*self.columns.mask.shape)
        for name in ("options", "ops", "mask"):
            getattr(self.columns, name)[...] = getattr(copied, name)
        for row, sweep in self.current.items():
            self._addresses[row] = sweep.address

    def open(
        self, rows: Sequence[int], openings: Sequence[Openings], opening: int, priority: np.ndarray
    ) -> None:
        """Begin sweeps that know of no earlier one. `openings` are those of each row's problem."""
        for row, own in zip(rows, openings, strict=True):
            self._take(row, own.sweeper(opening), backward=opening % 2 == 1)
        self._begin(rows, True, priority)

    def follow(self, rows: Sequence[int], followed: Sequence[int], priority: np.ndarray) -> None:
        """Begin sweeps that read the finished ones in the `followed` rows, and run the other way."""
        earlier = [(self._pairs[row][0], self.current[row]) for row in followed]
        for row, (sweeper, last) in zip(rows, earlier, strict=True):
            sweep = self._take(row, sweeper, backward=not last.grown.way.backward)
            if last.ahead is not sweep.ahead:
                copy_result(last, sweep)
        self._begin(rows, False, priority)

    def _take(self, row: int, sweeper: Sweeper, backward: bool) -> Sweep:
        if row not in self._pairs or self._pairs[row][0] is not sweeper:
            self._pairs[row] = sweeper, sweeper.new_pair()
        sweep = self.current[row] = self._pairs[row][1][int(backward)]
        self._addresses[row] = sweep.address
        return sweep

    def _begin(self, rows: Sequence[int], opening: bool, priority: np.ndarray) -> None:
        begin_sweep = sized(_begin_or_follow_rule, self._work)
        for row in rows:
            self.current[row].priority[:] = priority
            begin_sweep(self.current[row], opening, np.zeros(0))

    def step(self, rows: np.ndarray, devices: np.ndarray) -> None:
        """Place each row's op in hand. In place of a device that is not open to it, the rule chooses."""
        _step_sweeps(self.current[0], self._addresses, rows, devices, self.columns, self.op, self.estimate)

    def look(self, rows: np.ndarray) -> None:
        """Describe each row's op in hand, and place nothing."""
        self.step(rows, np.full(len(rows), NONE))

    def finish(self, player: Player | None, node_of: np.ndarray) -> np.ndarray:
        """Take all steps of sweeps that have just begun on one problem. With no player, the rule chooses.

        Returns the (rows, steps) estimates that stepping would have shown.
        """
        estimates = np.empty((len(self.current), len(node_of)))
        node_of = np.require(node_of, np.int64, ["C", "W"])
        for row, sweep in self.current.items():
            if player is None:
                sized(_begin_or_follow_rule, self._work)(sweep, False, estimates[row])
            else:
                _follow_player(sweep, player, node_of, row, estimates[row])
        return estimates
