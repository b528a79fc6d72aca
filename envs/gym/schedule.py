"""placement/Schedule-v0: build a schedule by choosing both the next op and its device."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from placement.envs.gym.environment import PlacementEnv, PlacementVectorEnv
from placement.envs.gym.episodes import Episodes
from placement.envs.gym.nodes import Nodes
from placement.envs.gym.observation import box
from placement.envs.gym.options import EnvOptions
from placement.envs.gym.rendering import Gantt, growing_gantt
from placement.envs.gym.source import ProblemsLike, ProblemSource
from placement.envs.problem.problem import Problem
from placement.envs.simulator.growing import Growing, finish, new_growing, place, reset, try_op
from placement.envs.simulator.growing.state import NONE
from placement.graphs.graph import MAX_OPS
from placement.graphs.support.compiler.struct_type import struct_at
from placement.graphs.support.errors import InputError
from placement.graphs.support.loops import compiled, inlined
from placement.graphs.support.structs import Struct

# Times are from the schedule's start, in the problem's `unit_seconds`. The loops below fill them in order.
STATE_COLUMNS = {
    "op_state": ("is_ready", "is_placed", "start", "finish"),
    # If the op went to the device now: the time of its new transfers, and the share of the memory in use.
    "options": ("start", "finish", "transfer", "fullness"),
    "device_state": ("free", "busy", "stages"),  # when its last op ends, and how long all of them took
    "link_state": ("free",),  # when its last tensor arrives; 0 where links do not queue
}


class ScheduleView(Struct):
    """What the agent sees of its schedules, with a row for each."""

    placement: np.ndarray  # (rows, ops) 0 until the op is placed
    op_state: np.ndarray  # (rows, ops, columns)
    options: np.ndarray  # (rows, ops, devices, columns) zeros where the mask forbids
    device_state: np.ndarray  # (rows, devices, columns)
    link_state: np.ndarray  # (rows, devices, devices, columns) from a device, to a device
    action_mask: np.ndarray  # (rows, ops, devices) int8


@compiled
def _step_schedules(
    like: Growing,
    addresses: np.ndarray,
    rows: np.ndarray,
    actions: np.ndarray,
    units: np.ndarray,
    view: ScheduleView,
) -> None:
    """Take an allowed action in each row, or begin where its op is NONE. The row's view must be zeros."""
    for i in range(len(rows)):
        s, op = struct_at(like, addresses[i]), actions[i, 0]
        if op == NONE:
            reset(s)
        else:
            try_op(s, op)
            place(s, op, actions[i, 1])
        if s.totals[0].placed == len(s.ops):
            finish(s)
            view.action_mask[rows[i], 0, 0] = 1  # some agents cannot read an empty mask
        _show_ops(s, view, rows[i], units[i])
        _show_devices(s, view, rows[i], units[i])


@inlined
def _show_ops(s: Growing, view: ScheduleView, row: int, unit: float) -> None:
    for number in range(len(s.ops)):
        op, x = s.ops[number], view.op_state[row, number]
        if op.placed_on != NONE:
            view.placement[row, number] = op.placed_on
            x[1], x[2], x[3] = 1.0, op.start / unit, op.finish / unit
        elif op.blockers == 0:
            x[0] = 1.0
            _show_options(s, view, row, number, unit)


@inlined
def _show_options(s: Growing, view: ScheduleView, row: int, op: int, unit: float) -> None:
    """A ready op may go where it breaks the hard limits least, so it always has a device."""
    least = try_op(s, op)
    for here in range(len(s.devices)):
        option, x = s.options[here], view.options[row, op, here]
        if option.excess == least:
            view.action_mask[row, op, here] = 1
            x[0], x[1] = option.start / unit, option.finish / unit
            x[2], x[3] = option.transfer / unit, option.fullness


@inlined
def _show_devices(s: Growing, view: ScheduleView, row: int, unit: float) -> None:
    for here in range(len(s.devices)):
        device, x = s.devices[here], view.device_state[row, here]
        x[0], x[1], x[2] = device.free / unit, device.load / unit, device.stages
        for target in range(len(s.devices)):
            view.link_state[row, here, target, 0] = s.link_free[here, target] / unit


class OpSource(ProblemSource):
    """Each op is a node, under its own number."""

    def _make_nodes(self, problem: Problem, most: int) -> Nodes:
        if len(problem.graph) > most:
            raise InputError(
                f"{problem.graph.name} has {len(problem.graph):,} ops, and the environment's spaces have "
                f"room for {most:,}; make it with a larger max_nodes"
            )
        return Nodes(problem, "none", most, renumbers=False)


class ScheduleEpisodes(Episodes):
    id = "placement/Schedule-v0"
    # An agent that chooses the order can put off bad news, and so game any estimate of the end.
    defaults = EnvOptions(coarsening="none", dense=False)
    step_columns: ClassVar = STATE_COLUMNS

    def __init__(self, count: int, source: ProblemsLike, options: Mapping[str, Any]) -> None:
        if "order" in options or options.get("coarsening", "none") != "none":
            raise InputError("the agent of Schedule-v0 orders single ops, so it takes no order or coarsening")
        super().__init__(count, source, options)
        self._grown: dict[int, Growing] = {}  # by row
        self._units, self._work_left = np.ones((2, count))  # seconds
        arrays = {
            name: np.zeros((count, *space.shape), space.dtype) for name, space in self.step_spaces().items()
        }
        self._view = ScheduleView(**arrays)

    def _make_source(self, source: ProblemsLike, given: Mapping[str, Any]) -> ProblemSource:
        """Ops cannot be merged to fit, so given problems get the room that they need."""
        if source is None or callable(source) or "max_nodes" in given:
            return OpSource(source, self.options, pads_nodes=False)
        return OpSource(source, self.options.changed({"max_nodes": MAX_OPS}), pads_nodes=True)

    def action_space(self) -> spaces.Space:
        return spaces.MultiDiscrete([self.layout.nodes, self.layout.devices])

    def action_words(self) -> str:
        return f"an op from 0 to {self.layout.nodes - 1} and {super().action_words()}"

    def step_spaces(self) -> dict[str, Any]:
        ops, devices = self.layout.nodes, self.layout.devices
        rows = (ops,), (ops, devices), (devices,), (devices, devices)
        tables = zip(STATE_COLUMNS.items(), rows, strict=True)
        return {
            "placement": spaces.MultiDiscrete(np.full(ops, devices)),
            **{name: box(*shape, len(columns)) for (name, columns), shape in tables},
            "action_mask": spaces.MultiBinary([ops, devices]),
        }

    def _tables(self) -> dict[str, np.ndarray]:
        return {name: getattr(self._view, name) for name in ("placement", *STATE_COLUMNS, "action_mask")}

    def state(self) -> dict[str, np.ndarray]:
        return {name: table.copy() for name, table in self._tables().items()}

    def flat_masks(self) -> np.ndarray:
        """One for the op, then one for the device. A pair that they allow may still be forbidden."""
        mask = self._view.action_mask
        return np.concatenate([mask.any(axis=2), mask.any(axis=1)], axis=1)

    def gantt(self, row: int) -> Gantt:
        return super().gantt(row) if self.done[row] else growing_gantt(self._grown[row])

    def _begin(
        self, rows: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]
    ) -> None:
        for row in rows.tolist():
            prepared, self.scored[row] = self.prepared[row], None
            if row not in self._grown or self._grown[row].way is not prepared.forward:
                self._grown[row] = new_growing(prepared.problem, prepared.forward)
            self._units[row], self._work_left[row] = prepared.nodes.unit, prepared.nodes.work
        self._step(rows, np.full((len(rows), 2), NONE))

    def _step(self, rows: np.ndarray, actions: np.ndarray) -> None:
        for table in self._tables().values():
            table[rows] = 0
        addresses = np.array([self._grown[row].address for row in rows.tolist()])
        _step_schedules(self._grown[rows[0]], addresses, rows, actions, self._units[rows], self._view)

    def _allowed(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The actions, with the first allowed op or device in place of a forbidden one."""
        mask, (op, device) = self._view.action_mask, actions.T
        if mask[rows, op, device].all():
            return actions
        op = np.where(mask[rows, op].any(axis=1), op, mask[rows].any(axis=2).argmax(axis=1))
        return np.column_stack([op, np.where(mask[rows, op, device], device, mask[rows, op].argmax(axis=1))])

    def _advance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        actions = np.require(self._allowed(rows, actions), np.int64, ["C", "W"])
        self._step(rows, actions)
        earned = self._value_so_far(rows, actions[:, 0]) if self.options.dense else np.zeros(len(rows))
        if (ended := ~self._view.op_state[rows, :, 0].any(axis=1)).any():
            earned[ended] = self.score_grown(rows[ended], self._grown)
        return earned

    def _value_so_far(self, rows: np.ndarray, ops: np.ndarray) -> np.ndarray:
        """Of a plan that goes on from here with one op after another, each on its fastest device."""
        for row, op in zip(rows.tolist(), ops.tolist(), strict=True):
            self._work_left[row] -= self.prepared[row].nodes.seconds[op].min()
        clock = self._view.op_state[rows, :, 3].max(axis=1) * self._units[rows]
        unsplit = np.array([self.prepared[row].unsplit_seconds for row in rows.tolist()])
        return self.value(clock + self._work_left[rows], unsplit)


class ScheduleEnv(PlacementEnv):
    """An episode places each op once. No rule orders the ops, and nothing looks ahead.

    Observation: the problem, whose nodes are its ops; the schedule so far in `placement`, `op_state`,
    `device_state` and `link_state`; and for each op and device, `options` and `action_mask`.
    Action: [op, device], for any ready op, numbered as in `problem.graph.ops`. It goes last on the device.
    In place of an op or a device that the mask forbids, the first allowed one is taken.
    Reward: at the last step, the unsplit time over the plan's.
    """

    kind = ScheduleEpisodes


class ScheduleVectorEnv(PlacementVectorEnv):
    kind = ScheduleEpisodes
