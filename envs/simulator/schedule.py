"""The full prediction for one plan, with the limits that it breaks in words."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from placement.envs.costs.sharded import problem_for
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import Tables
from placement.envs.simulator.batch import steps_of, write_plan
from placement.envs.simulator.cost_model import period_of, requests_in_flight, transfer_seconds
from placement.envs.simulator.memory import measure_memory
from placement.envs.simulator.state import State
from placement.envs.simulator.timing import run_stages
from placement.graphs.arrays import GraphArrays, row_numbers
from placement.graphs.support.errors import some
from placement.graphs.support.garbage import without_collecting
from placement.graphs.support.loops import compiled, sized
from placement.graphs.support.text import format_bytes


@dataclass(frozen=True)
class Transfer:
    tensor: str
    nbytes: int
    source: str
    target: str
    start: float
    end: float


@dataclass(frozen=True, eq=False)
class Schedule:
    """Predicted, in seconds and bytes."""

    plan: Plan
    latency: float
    period: float  # between results, with many requests in flight
    seconds: float  # whichever of the two is the problem's objective
    starts: np.ndarray  # (stages,)
    ends: np.ndarray  # (stages,)
    peak_memory: Mapping[str, int]  # by device, without its reserve
    resident_memory: Mapping[str, int]  # the part of it that is weights and state
    requests_in_flight: int  # that memory is counted for; above 1 only under the throughput objective
    queued_memory: Mapping[str, int]  # the part that the requests beyond the first hold
    op_memory: np.ndarray  # (ops,) in plan order: what the op's device holds while it runs
    excess_bytes: int
    violations: tuple[str, ...]  # the hard limits that the plan breaks
    _list_transfers: Callable[[], tuple[Transfer, ...]] = field(repr=False)

    @cached_property
    def transfers(self) -> tuple[Transfer, ...]:
        """Those over links. Made on first use, since listing them takes longer than simulating."""
        return self._list_transfers()

    @property
    def feasible(self) -> bool:
        return not self.violations


@compiled
def _predict(g: GraphArrays, t: Tables, s: State, count: int) -> tuple[float, float, float]:
    latency = run_stages(g, t, s, count)
    return latency, period_of(t, s.busy, s.link_busy, latency), measure_memory(g, t, s)


@without_collecting()
def simulate(problem: Problem, plan: Plan) -> Schedule:
    """Predict a plan's timeline and memory."""
    problem = problem_for(problem, plan)
    plan = plan.checked(problem.graph, problem.cluster)
    g, t, count = problem.graph.arrays, problem.tables, len(plan.stages)
    state = write_plan(problem, plan)
    latency, period, excess = map(float, sized(_predict, steps_of(g))(g, t, state, count))
    device = state.stage_device[state.stage_of]
    in_flight = requests_in_flight(t, len(set(t.lane[state.stage_device[:count]].tolist())))
    return Schedule(
        plan=plan,
        latency=latency,
        period=period,
        seconds=period if t.throughput else latency,
        starts=state.start[:count],
        ends=state.end[:count],
        peak_memory=dict(zip(problem.cluster.names, map(int, state.peak), strict=True)),
        resident_memory=dict(zip(problem.cluster.names, map(int, state.resident), strict=True)),
        requests_in_flight=in_flight,
        queued_memory=dict(zip(problem.cluster.names, map(int, state.queued), strict=True)),
        op_memory=state.live + state.resident[device[state.ops]],
        excess_bytes=int(np.ceil(excess)),
        violations=tuple(_violations(problem, plan, state, device, in_flight)),
        _list_transfers=partial(_transfers, problem, state, device),
    )


def op_starts(problem: Problem, schedule: Schedule) -> np.ndarray:
    """By position in the graph. A stage's launch and copies are taken to come before its ops."""
    starts, column = np.zeros(len(problem.graph)), {name: i for i, name in enumerate(problem.cluster.names)}
    for stage, start, left in zip(schedule.plan.stages, schedule.starts, schedule.ends, strict=True):
        for op in (problem.graph.position[name] for name in reversed(stage.ops)):
            left -= problem.seconds[op, column[stage.device]]
            starts[op] = max(left, start)
    return starts


def _transfers(problem: Problem, state: State, device: np.ndarray) -> tuple[Transfer, ...]:
    g, t = problem.graph.arrays, problem.tables
    tensor, target = np.nonzero(state.arrival >= 0)
    source, size, end = device[g.producer[tensor]], g.tensor_bytes[tensor], state.arrival[tensor, target]
    with np.errstate(invalid="ignore"):  # an op on a device that cannot run it ends at inf
        start = end - transfer_seconds(g, t, tensor, source, target)
    tensors, names = list(problem.graph.tensors), problem.cluster.names
    return tuple(
        Transfer(
            tensors[tensor[i]],
            int(size[i]),
            names[source[i]],
            names[target[i]],
            float(start[i]),
            float(end[i]),
        )
        for i in np.argsort(start, kind="stable")
    )


def _violations(
    problem: Problem, plan: Plan, state: State, device: np.ndarray, in_flight: int
) -> Iterator[str]:
    t = problem.tables

    def names(ops: np.ndarray) -> str:
        return some(problem.graph.ops[op].name for op in np.flatnonzero(ops))

    refused = ~t.allowed[np.arange(len(device)), device]
    stages = Counter(stage.device for stage in plan.stages)
    for here, spec in enumerate(problem.cluster.devices):
        if (over := state.peak[here] - t.capacity[here]) > 0:
            load = f" with {in_flight} requests in flight" if state.queued[here] else ""
            yield (
                f"{spec.name} needs {format_bytes(state.peak[here])}{load} and has "
                f"{format_bytes(t.capacity[here])}: over by {format_bytes(over)}"
            )
        if misplaced := names(refused & (device == here)):
            yield f"op support or a pin keeps {misplaced} off {spec.name}"
        if stages[spec.name] > t.max_stages[here]:
            yield f"{spec.name} runs {stages[spec.name]} stages, and may run {spec.max_stages}"
    strays = device[t.members] != device[t.members[t.member_ptr[row_numbers(t.member_ptr)]]]
    if parted := names(np.isin(t.group, t.group[t.members[strays]])):
        yield f"{parted} must stay together, and are on different devices"
