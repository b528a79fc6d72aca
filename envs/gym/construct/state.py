"""The arrays of a sweep.

A sweep places every op once, from the inputs to the outputs or back. One that follows another runs the other
way, and so knows how the rest of the graph was last laid out. "Next" and "ahead" are meant in its direction.
"""

import numpy as np

from placement.envs.gym.construct.borders import StageBorders, find_borders, no_borders
from placement.envs.problem.problem import Problem
from placement.envs.simulator.cost_model import copy_in_seconds
from placement.envs.simulator.growing import Growing, directions, new_growing
from placement.envs.simulator.growing.state import OVERLAP, SEQUENTIAL, is_capped, record, regime_of
from placement.envs.simulator.orders import block_order, fastest_seconds, mean_transfer_seconds
from placement.graphs.arrays import row_numbers
from placement.graphs.support.structs import Struct

MOST_OPENINGS = 4
GAPS = 4  # idle spans remembered on each device
# Ready ops go by the time left after them, plus these terms of sweep._priority, in an opening sweep and in
# later ones. The weights were fitted on generated graphs.
PRIORITY = np.array(
    [[-0.25, 0.05, 0.35, -0.05, 0.05, 0.45, 0.3, 0], [-0.15, -0.05, -0.4, -0.05, -0.05, 0.15, 0, -0.05]]
)
PRIORITY_TERMS = PRIORITY.shape[1]

# What the op in hand would mean on one device. Times are over the least among the devices, unless they are
# durations or late, which is over the expected end. Each is t / (|t| + unit), in a unit of the op's own.
OPTION_TIMES = (
    "finish",
    "path",  # to the end of the graph, if the rest of the op's chain may move
    "anchored_path",  # if it stays where the last sweep had it
    "worst_path",  # or the path of the op that this one would delay
    "path_late",
    "delayed_late",
    "ahead",  # the path without the finish
    "overrun",  # path_late, if above 0
    "transfer",
    "shared_transfer",  # the part that other readers would share
    "link_wait",
    "idle",  # of the device, before the op
    "device_wait",
    "slower_chain",  # than on the fastest devices
    "launches",
    "waiting_chains",  # work in ready ops that continue a chain of this device
    "waiting_branches",  # and in those that start one
    "chain_finish",
    "balance",  # the device's end, with the work that the last sweep had left for it
    "balance_late",
    "slower_group",
    "join_cut",  # the chain's cheapest cut, if the latest input of the join ahead is elsewhere
    "join_late",
    "join_moved",  # the same cut, if the last sweep had the join elsewhere
    "start",
    "outgoing",  # what the stage would still have to copy out
    "slower",
    "cuts_ahead",  # what the cuts that memory forces would add: see borders.py
)
OPTION_FACTS = (
    "was_here",  # in the last sweep
    "has_latest_input",
    "speed",
    "fullness",
    "waste",
    "load",
    "weights",
    "rivals",
    "is_unused",
    "path_tie",  # three differences again, magnified for near ties
    "anchored_path_tie",
    "worst_path_tie",
    "rule",  # the score of the classical method `sweep`, over its least
    "cut_ahead",  # above 0 if no cheaper place to end the stage lies within its room
    "inputs_here",
    "has_first_input",
    "has_previous_op",
    "load_share",  # of the busiest device's
    "partners_here",  # the share of its readers' other inputs
    "speed_rank",  # 1 for the fastest device, then 1/2, 1/3
    "is_fastest",
    "cuts_ahead_share",  # the same time again, against the whole graph's
    "opens_stage",
    "has_mate",  # it took the latest op that shared a device with this one in the last sweep
)
OP_TIMES = (
    "seconds",
    "chain",
    "cut",
    "transfer_in",
    "transfer_out",
    "late",
    "mean_seconds",
    "extra_transfer_in",
)
OP_FACTS = (
    *("one", "is_opening", "is_backward", "continues_chain", "fan_in", "fan_out", "waiting", "is_tied"),
    *("is_staged", "is_sequential", "is_throughput", "has_limits", "is_capped", "progress"),
    "spare_memory",  # in the devices that may still start a stage, beyond the weights left
    "spare_work",  # the same for their share of the work left
    *("keeps_order", "knows_cuts", "launch", "unused_devices"),
)
OPTION_COLUMNS, OP_COLUMNS = OPTION_TIMES + OPTION_FACTS, OP_TIMES + OP_FACTS

OP = record(
    # The mean time to move its costliest input and output.
    "transfer_in transfer_out "
    # Ahead of it: the work left in its chain, the same fading with distance, the chain's cheapest place to
    # change device, and the longest path without and with transfers.
    "rest near_rest cut rank far_rank "
    # How long the last sweep took from its start to the end, and when its last input was made in this one.
    "tail released lead_time",
    # `join` is the op after its chain. `before` is its device in the last sweep, and `follower` the op after
    # it there. `home` made its last input. `lead` is the device whose input is expected last, at `lead_time`.
    "join best before follower home first_home lead inputs continues is_taken turn",
)
DEVICE = record(
    "chains branches planned",  # work that waits on what it made, and that the last sweep had left for it
    "upcoming heir "  # of its ops in the last sweep: the next one, and the device that the latest went to
    "first best_end best_end_left",  # in a fixed order: where its ops begin, and best end with so many left
)
PATHS = record("path anchored delayed balance chain rule cuts")
CURSOR = record(
    "excess horizon longest unit work_left estimate",  # of the seconds that the whole plan will take
    "op choices favourite previous is_opening",
)


class SweepCosts(Struct):
    """What never changes, in one direction."""

    keeps_order: bool  # ops go in a depth-first order, so that a device's ops can form one stage
    gathers_turns: bool  # devices take turns, stages cost time, and no limit depends on the order
    is_capped: bool
    mean_seconds: float
    mean_transfer: float
    even_load: float  # each device's load if the work were shared perfectly
    seconds: np.ndarray  # (ops, devices); inf where not allowed
    with_inputs: np.ndarray  # the same, with each op's share of copying the model's inputs from the host
    fastest: np.ndarray  # (ops,)
    group_seconds: np.ndarray  # (groups, devices)
    transfer: np.ndarray  # (tensors,) a typical cost of a cut
    slowness: np.ndarray  # (devices,)
    speed_rank: np.ndarray  # (devices,)
    position: np.ndarray  # (ops,) in the fixed order
    node_end: np.ndarray  # (ops,) the last op of the op's node
    borders: StageBorders


class Sweep(Struct):
    grown: Growing
    costs: SweepCosts
    priority: np.ndarray  # (2, PRIORITY_TERMS) weights, for an opening sweep and for later ones
    cursor: np.ndarray  # (1,)
    ops: np.ndarray
    devices: np.ndarray
    paths: np.ndarray  # (devices,)
    ahead: np.ndarray  # (ops, devices, 3) time to the end: see lookahead.py
    inputs_on: np.ndarray  # (ops, devices)


class Columns(Struct):
    """Each array twice: by name, and as a table."""

    option: np.ndarray  # (sweeps, devices)
    options: np.ndarray  # (sweeps, devices, columns)
    op: np.ndarray  # (sweeps,)
    ops: np.ndarray  # (sweeps, columns)
    mask: np.ndarray  # (sweeps, devices) int8


def new_columns(sweeps: int, devices: int) -> Columns:
    def both(names: tuple[str, ...], *shape: int) -> tuple[np.ndarray, np.ndarray]:
        table = np.zeros((*shape, len(names)), np.float32)
        return table.view([(name, "f4") for name in names]).reshape(shape), table

    mask = np.zeros((sweeps, devices), np.int8)
    return Columns(*both(OPTION_COLUMNS, sweeps, devices), *both(OP_COLUMNS, sweeps), mask)


class Sweeper:
    """Makes the sweeps of one problem. With `order`, ops are offered in it, and fill no gaps."""

    def __init__(
        self, problem: Problem, order: np.ndarray | None = None, node_end: np.ndarray | None = None
    ) -> None:
        t, count = problem.tables, len(problem.graph)
        self._problem, self._ways, regime = problem, directions(problem), regime_of(t)
        self._gaps = GAPS if regime == OVERLAP and not t.has_memory_limit and order is None else 0
        keeps_order = order is not None or is_capped(problem) or regime >= SEQUENTIAL
        stages_cost = t.via_host or t.has_cut_costs or bool(t.launch.any())
        has_limits = t.has_memory_limit or is_capped(problem)
        gathers_turns = regime == SEQUENTIAL and stages_cost and not has_limits and node_end is None
        if order is None:
            ties_stages = is_capped(problem) and len(t.member_ptr) <= count
            order = block_order(problem)[0] if ties_stages else np.arange(count)
        seconds, fastest = np.where(t.allowed, t.seconds, np.inf), fastest_seconds(problem)
        transfer = mean_transfer_seconds(problem) * (1 + t.via_host) + t.cut_seconds + t.launch.mean()
        own, best = t.seconds.sum(axis=0, where=t.allowed), fastest @ t.allowed
        slowness = np.divide(own, best, out=np.ones(len(own)), where=best > 0)
        position = np.argsort(order)
        borders = find_borders(problem, order, transfer, slowness) if keeps_order else (no_borders(),) * 2
        # Columns are ratios of times, so the scales must not be zero even when every op is free.
        forward = SweepCosts(
            keeps_order=keeps_order,
            gathers_turns=gathers_turns,
            is_capped=is_capped(problem),
            mean_seconds=max(float(fastest.mean()), 1e-12),
            mean_transfer=max(float(transfer.mean()) if len(transfer) else 0.0, 1e-12),
            even_load=float(fastest.sum() / (1 / slowness / (1 + np.diff(t.rival_ptr))).sum()),
            seconds=seconds,
            with_inputs=seconds + _input_copies(problem) if t.via_host else seconds,
            fastest=fastest,
            group_seconds=np.add.reduceat(seconds[t.members], t.member_ptr[:-1]),
            transfer=transfer,
            slowness=slowness,
            speed_rank=np.argsort(np.argsort(slowness, kind="stable")),
            position=position,
            node_end=np.arange(count) if node_end is None else node_end,
            borders=borders[0],
        )
        self._costs = forward, forward._replace(position=count - 1 - position, borders=borders[1])

    def new_pair(self) -> tuple[Sweep, Sweep]:
        """A forward and a backward sweep that share their state."""
        count, width = self._problem.seconds.shape
        grown = new_growing(self._problem, self._ways[0], gaps=self._gaps)
        forward = Sweep(
            grown=grown,
            costs=self._costs[0],
            priority=PRIORITY.copy(),
            cursor=np.zeros(1, CURSOR),
            ops=np.zeros(count, OP),
            devices=np.zeros(width, DEVICE),
            paths=np.zeros(width, PATHS),
            ahead=np.zeros((count, width, 3)),
            inputs_on=np.zeros((count, width), np.float32),
        )
        return forward, forward._replace(grown=grown._replace(way=self._ways[1]), costs=self._costs[1])


class Openings:
    """The ways to begin a run of sweeps: forwards, backwards, and where stages are few, both again in a
    depth-first order. That takes the last branch first, so a recurrent graph goes by layers, not by steps.
    """

    def __init__(self, problem: Problem, only: Sweeper | None = None) -> None:
        t = problem.tables
        self._problem, self._sweepers = problem, {0: only} if only else {}
        has_few_stages = t.prefers_few_cuts or t.has_memory_limit or t.launch.any()
        self.count = MOST_OPENINGS if has_few_stages and not only else 2

    def sweeper(self, opening: int) -> Sweeper:
        """An odd opening begins with the backward sweep of this one's pair."""
        if (key := opening % self.count // 2) not in self._sweepers:
            order = block_order(self._problem, last_first=True)[0] if key else None
            self._sweepers[key] = Sweeper(self._problem, order)
        return self._sweepers[key]


def copy_result(source: Sweep, target: Sweep) -> None:
    """All that a following sweep reads of a finished one."""
    target.ahead[...] = source.ahead
    for name in ("ops", "devices", "placement", "order"):
        getattr(target.grown, name).view(np.uint8)[...] = getattr(source.grown, name).view(np.uint8)


def _input_copies(problem: Problem) -> np.ndarray:
    g, t = problem.graph.arrays, problem.tables
    reads = np.flatnonzero(g.producer[g.inputs] < 0)
    tensor, seconds = g.inputs[reads], np.zeros(t.seconds.shape)
    for here in range(len(t.launch)):
        shares = copy_in_seconds(g, t, tensor, here) / np.diff(g.reader_ptr)[tensor]
        np.add.at(seconds[:, here], row_numbers(g.input_ptr)[reads], shares)
    return seconds
