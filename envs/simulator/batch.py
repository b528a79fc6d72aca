"""Scoring many placements at once, across cores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placement.envs.hardware.threads import core_count, run_together
from placement.envs.problem.plan import Plan, Stage
from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import period_of
from placement.envs.simulator.memory import measure_memory
from placement.envs.simulator.one_pass import latency_of, one_pass_serves
from placement.envs.simulator.staging import make_stages
from placement.envs.simulator.state import State, new_state
from placement.envs.simulator.timing import run_stages
from placement.graphs.arrays import GraphArrays, row_numbers
from placement.graphs.support.errors import InputError
from placement.graphs.support.garbage import without_collecting
from placement.graphs.support.loops import compiled, fill, inlined, sized

# Below this many simulated ops, waking a thread costs more than it saves.
OPS_PER_THREAD = 20_000


class Scores(NamedTuple):
    """Predictions for a batch of placements."""

    seconds: np.ndarray  # latency, or the period when the objective is throughput
    excess_bytes: np.ndarray  # memory over the limits, summed over devices
    violations: np.ndarray  # ops that break support, a pin or a group, and stages over a cap

    @property
    def feasible(self) -> np.ndarray:
        return (self.excess_bytes == 0) & (self.violations == 0)


@inlined
def count_misplaced(t: Tables, s: State, device: np.ndarray) -> int:
    """The ops that break support, a pin or a group."""
    misplaced = 0
    for op in range(len(device) if s.has_rules else 0):
        if not t.allowed[op, device[op]] or device[op] != device[t.members[t.member_ptr[t.group[op]]]]:
            misplaced += 1
    return misplaced


@inlined
def count_over_caps(t: Tables, s: State, count: int) -> int:
    """The stages beyond their devices' caps."""
    stages, over = s.by_device[0], 0
    fill(stages, 0)
    for stage in range(count):
        stages[s.stage_device[stage]] += 1
        over += stages[s.stage_device[stage]] > t.max_stages[s.stage_device[stage]]
    return over


@compiled
def count_violations(t: Tables, s: State, count: int, device: np.ndarray) -> int:
    return count_misplaced(t, s, device) + count_over_caps(t, s, count)


@compiled
def objective_seconds(g: GraphArrays, t: Tables, s: State, count: int) -> float:
    """The latency or the period of the plan in `s`."""
    latency = run_stages(g, t, s, count)
    return period_of(t, s.busy, s.link_busy, latency) if t.throughput else latency


@compiled
def score(
    g: GraphArrays, t: Tables, s: State, device: np.ndarray, order: np.ndarray
) -> tuple[float, float, int]:
    """One row of Scores. It leaves the plan and its schedule in `s`."""
    count = make_stages(g, t, s, device, order)
    seconds = objective_seconds(g, t, s, count)
    excess = measure_memory(g, t, s) if s.may_overflow else 0.0
    return seconds, excess, count_violations(t, s, count, device)


@compiled
def _score_rows(
    g: GraphArrays, t: Tables, s: State, devices: np.ndarray, orders: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(devices)):
        out[row, 0], out[row, 1], out[row, 2] = score(g, t, s, devices[row], orders[row % len(orders)])
        out[row, 3] = s.stage_of[s.ops[len(s.ops) - 1]] + 1


@compiled
def _score_rows_in_one_pass(
    g: GraphArrays, t: Tables, s: State, devices: np.ndarray, orders: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(devices)):
        out[row, 0], out[row, 3] = latency_of(g, t, s, devices[row], orders[row % len(orders)])
        out[row, 2] = count_misplaced(t, s, devices[row])


@compiled
def _are_topological(g: GraphArrays, orders: np.ndarray, seen: np.ndarray) -> bool:
    for row in range(len(orders)):
        for op in orders[row]:
            if not 0 <= op < len(seen) or seen[op] > row:
                return False
            for i in range(g.parent_ptr[op], g.parent_ptr[op + 1]):
                if seen[g.parents[i]] <= row:
                    return False
            seen[op] = row + 1
    return True


def steps_of(g: GraphArrays) -> int:
    """The size of one simulation, for `sized`."""
    return len(g.state_bytes) + len(g.inputs)


def _rows(problem: Problem, devices: np.ndarray, orders: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Compiled loops check no index, so everything is checked here."""
    count = len(problem.graph)
    devices = np.atleast_2d(devices)
    if devices.shape[1:] != (count,) or devices.dtype.kind not in "iub":
        raise InputError(f"a placement needs a device number for each of the {count} ops")
    if devices.size and not (devices.min() >= 0 and devices.max() < len(problem.cluster)):
        raise InputError(f"device numbers must be from 0 to {len(problem.cluster) - 1}")
    devices = np.require(devices, np.int32, ["C", "W"])
    if orders is None:
        return devices, np.arange(count, dtype=np.int32)[None]
    orders = np.require(np.atleast_2d(orders), np.int32, ["C", "W"])
    if orders.shape not in ((1, count), devices.shape):
        raise InputError("give one order of all ops, or one for each placement")
    if not sized(_are_topological, orders.size / 3)(problem.graph.arrays, orders, np.zeros(count, np.int32)):
        raise InputError("an order must list each op once, after the ops that it reads from")
    return devices, orders


def evaluate(
    problem: Problem, devices: np.ndarray, orders: np.ndarray | None = None, *, threads: int | None = None
) -> Scores:
    """Score placements: `devices` is (placements, ops), and `orders` one order of the ops or one for each.

    The default order is the graph's own.
    """
    return evaluate_with_stages(problem, devices, orders, threads)[0]


def evaluate_with_stages(
    problem: Problem, devices: np.ndarray, orders: np.ndarray | None = None, threads: int | None = None
) -> tuple[Scores, np.ndarray]:
    """Also each placement's number of stages."""
    devices, orders = _rows(problem, devices, orders)
    g, t = problem.graph.arrays, problem.tables
    out = np.zeros((len(devices), 4))
    loop = _score_rows_in_one_pass if one_pass_serves(g, t) else _score_rows
    score_rows = sized(loop, len(devices) * steps_of(g))
    cores = (threads or core_count()) if score_rows is loop else 1
    parts = max(1, min(cores, len(devices), devices.size // OPS_PER_THREAD))

    def score_part(part: int) -> None:
        rows = slice(len(devices) * part // parts, len(devices) * (part + 1) // parts)
        score_rows(
            g, t, new_state(g, t), devices[rows], orders if len(orders) == 1 else orders[rows], out[rows]
        )

    run_together(score_part, range(parts))
    return Scores(out[:, 0], out[:, 1], out[:, 2].astype(np.int64)), out[:, 3].astype(np.int64)


def plan_from(problem: Problem, devices: Sequence[int] | np.ndarray, order: np.ndarray | None = None) -> Plan:
    """The plan that `evaluate` scores for one placement."""
    rows, orders = _rows(problem, np.asarray(devices), order)
    g, t = problem.graph.arrays, problem.tables
    state = new_state(g, t)
    count = sized(make_stages, steps_of(g) / 3)(g, t, state, rows[0], orders[0])
    return read_plan(problem, state, count)


@without_collecting()
def read_plan(problem: Problem, state: State, count: int) -> Plan:
    ops = [problem.graph.ops[op].name for op in state.ops.tolist()]
    names, ptr = problem.cluster.names, state.stage_ptr[: count + 1].tolist()
    devices = state.stage_device[:count].tolist()
    return Plan([Stage(names[here], tuple(ops[ptr[i] : ptr[i + 1]])) for i, here in enumerate(devices)])


def write_plan(problem: Problem, plan: Plan) -> State:
    """A new state that holds a checked plan."""
    state = new_state(problem.graph.arrays, problem.tables)
    count = len(plan.stages)
    number = {name: index for index, name in enumerate(problem.cluster.names)}
    state.ops[:] = [problem.graph.position[op] for stage in plan.stages for op in stage.ops]
    state.stage_ptr[1 : count + 1] = np.cumsum([len(stage.ops) for stage in plan.stages])
    state.stage_device[:count] = [number[stage.device] for stage in plan.stages]
    state.stage_of[state.ops] = row_numbers(state.stage_ptr[: count + 1])
    return state


def plan_to_arrays(problem: Problem, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Each op's device, and the ops in plan order."""
    state = write_plan(problem, plan.checked(problem.graph, problem.cluster))
    return state.stage_device[state.stage_of], state.ops
