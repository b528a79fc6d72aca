"""The annealing chain for any setting, which scores each move with the simulator."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import Tables
from placement.envs.simulator.batch import count_violations, objective_seconds
from placement.envs.simulator.memory import measure_memory
from placement.envs.simulator.staging import make_stages
from placement.envs.simulator.state import State, new_state
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import compiled, inlined
from placement.graphs.support.structs import Struct
from placement.placers.annealing.chain import (
    BUSY_WEIGHT,
    PROPOSALS_PER_EVALUATION,
    Slice,
    allowance,
    weights_over,
)
from placement.placers.annealing.moves import (
    MOVED,
    Solution,
    begin,
    below,
    changed,
    move_near,
    move_patch,
    neighbour,
    new_solution,
    other_device,
    trade_window,
    undo,
    uniform,
)
from placement.placers.budget import Candidate

# Over a round, the price of a byte that does not fit rises this many times.
PRICE_RISE = 100.0


class Best(Struct):
    device: np.ndarray
    order: np.ndarray
    rank: np.ndarray  # violations, excess bytes, seconds


@inlined
def _move_border(g: GraphArrays, t: Tables, x: Solution, op: int) -> int:
    """Hand ops over a border so that those left still form one stage. Returns the taker, or -1."""
    downstream = uniform(x) < 0.5
    other = op
    for _ in range(1 + below(x, 3)):
        other = neighbour(g, x, other, downstream)
    target = x.device[other]
    if target == x.device[op]:
        if uniform(x) < 0.9:
            return -1
        target = other_device(t, x, target)
    move_patch(g, t, x, op, target, downstream, len(x.order))
    return target


@inlined
def _move_borders(g: GraphArrays, t: Tables, x: Solution) -> None:
    """The device that gains ops may pass others on, so that full devices can trade."""
    giver = -1
    for _ in range(200):
        op = below(x, len(x.order))
        if giver >= 0 and x.device[op] != giver:
            continue
        taker = _move_border(g, t, x, op)
        if taker < 0:
            continue
        is_full = x.load[taker] > t.capacity[taker]
        if x.counters[MOVED] > len(x.order) or uniform(x) > (0.8 if is_full else 0.3):
            break
        giver = taker


@inlined
def _propose(g: GraphArrays, t: Tables, x: Solution) -> None:
    count, kind = len(x.order), uniform(x)
    if kind < 0.02:
        here = x.device[below(x, count)]
        trade_window(g, t, x, 0, count, here, other_device(t, x, here), kind < 0.01, 0)
    elif kind < (0.1 if t.has_one_stage_devices else 0.6 if t.prefers_few_cuts else 0.9):
        move_near(g, t, x, below(x, count))
    else:
        _move_borders(g, t, x)


@inlined
def _slope(t: Tables, s: State) -> float:
    """A small cost that tells apart plans of one time. A period is flat for all but the busiest device."""
    squares = total = 0.0
    for busy in s.busy:
        squares, total = squares + busy * busy, total + busy
    return math.sqrt(squares) if t.throughput else BUSY_WEIGHT * total


@inlined
def _record(x: Solution, best: Best, violations: float, excess: float, seconds: float) -> None:
    if (violations, excess, seconds) < (best.rank[0], best.rank[1], best.rank[2]):
        best.rank[0], best.rank[1], best.rank[2] = violations, excess, seconds
        for op in range(len(x.order)):
            best.device[op], best.order[op] = x.device[op], x.order[op]


@compiled
def _anneal_whole(
    g: GraphArrays,
    t: Tables,
    x: Solution,
    s: State,
    best: Best,
    evaluations: int,
    temperature: float,
    byte_price: float,
) -> int:
    cost, broken, spent = np.inf, len(x.order) * 2, 0
    for proposal in range(evaluations * PROPOSALS_PER_EVALUATION):
        if spent == evaluations:
            break
        begin(x)
        if proposal:
            _propose(g, t, x)
        limit, least_penalty = cost + allowance(x, temperature), byte_price * weights_over(x, t.capacity)
        if proposal and (least_penalty > limit or not changed(x)):
            undo(x)
            continue
        spent += 1
        count = make_stages(g, t, s, x.device, x.order)
        violations = count_violations(t, s, count, x.device)
        if violations > broken:
            undo(x)
            continue
        seconds = objective_seconds(g, t, s, count)
        tried = seconds + _slope(t, s)
        # Most moves lose on time alone, and then their memory need not be counted.
        if (
            violations < broken
            or tried + least_penalty <= limit
            or (seconds < best.rank[2] and not least_penalty)
        ):
            excess = measure_memory(g, t, s) if s.may_overflow else 0.0
            _record(x, best, float(violations), excess, seconds)
            if violations < broken or tried + byte_price * excess <= limit:
                cost, broken = tried + byte_price * excess, violations
                continue
        undo(x)
    return spent


class WholeChain:
    """It may pass through plans that do not fit, at a rising price."""

    loop: ClassVar[Callable] = _anneal_whole

    def __init__(self, problem: Problem, start: Candidate, threads: int) -> None:
        self.g, self.t = g, t = problem.graph.arrays, problem.tables
        self.solution = x = new_solution(g, t, start.devices, start.order)
        self.state = new_state(g, t)
        self.best = start.devices, start.order
        self.record = Best(x.device.copy(), x.order.copy(), np.full(3, np.inf))
        self.byte_price = (start.seconds or 1.0) / (x.op_bytes.sum() + g.tensor_bytes.max(initial=1.0))

    @staticmethod
    def most_threads(problem: Problem) -> int:
        return 1

    @staticmethod
    def nominal_seconds(problem: Problem) -> float:
        return 2e-6 + 2.5e-8 * (len(problem.graph) + len(problem.graph.arrays.inputs))

    @staticmethod
    def usual_evaluations(problem: Problem) -> int:
        return 200 * len(problem.graph)

    @staticmethod
    def temperatures(effort: float) -> tuple[float, float]:
        return min(3.0, math.sqrt(effort)), 30.0

    @staticmethod
    def least_slice(problem: Problem) -> int:
        return 20

    def jobs(self, part: Slice, rng: np.random.Generator) -> list[Callable[[], int]]:
        self.solution.random_state[0] = rng.integers(2**63)
        arrays = self.g, self.t, self.solution, self.state, self.record
        price = self.byte_price * PRICE_RISE**part.progress
        return [partial(_anneal_whole, *arrays, part.evaluations, part.temperature, price)]

    def end_slice(self) -> None:
        # Copies, since Ctrl-C may read them while the next slice writes the record.
        self.best = self.record.device.copy(), self.record.order.copy()
