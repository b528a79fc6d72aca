"""The annealing chain for latency over links, which simulates only around each move."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import Tables
from placement.envs.simulator.batch import score, steps_of
from placement.envs.simulator.orders import fastest_seconds, mean_transfer_seconds
from placement.envs.simulator.state import may_overflow, new_state
from placement.graphs.arrays import GraphArrays, sum_rows
from placement.graphs.support.loops import compiled, inlined, sized
from placement.graphs.support.structs import Struct
from placement.placers.annealing.chain import (
    BUSY_WEIGHT,
    PROPOSALS_PER_EVALUATION,
    Slice,
    allowance,
    weights_over,
)
from placement.placers.annealing.moves import (
    END,
    FIRST,
    MOVED,
    Solution,
    begin,
    below,
    changed,
    move_near,
    new_solution,
    undo,
)
from placement.placers.annealing.timeline import (
    HEADS_TO,
    MAX_DEVICES,
    TAILS_FROM,
    WORK,
    Timeline,
    drop_span,
    keep_span,
    new_timeline,
    span_of_move,
    try_span,
)
from placement.placers.budget import Candidate

# A move that re-simulates more ops than this is tried that much less often.
USUAL_SPAN = 128
# On graphs whose moves cost more than this on average, a slice ends early and so keeps to its time.
WORK_PER_EVALUATION = 300
# Where ops and transfers are large, so are both the gains and the barriers between plans. A chain starts
# hotter there and stays longer, by their size among this many neighbours on either side.
NEIGHBOURS, TRANSFER_WEIGHT = 24, 0.3
OPS_PER_THREAD = 300
BORDER_SHIFT = 0.15  # of a window's length, either way


class Window(Struct):
    """One thread's share of a slice: the positions of the order that it may change."""

    first: int
    end: int
    cursor: float  # where it begins, from `first`
    hop: float  # how far the cursor goes for each proposal
    evaluations: int
    temperature: np.ndarray  # (ops,)
    pace: np.ndarray  # (ops,) a factor on `hop`
    room: np.ndarray  # (devices,) for weights and state


def _local_scale(problem: Problem, order: np.ndarray) -> np.ndarray:
    """(ops,) the op and transfer times around each op, over the graph's mean op time."""
    g, fastest = problem.graph.arrays, fastest_seconds(problem)
    seconds = fastest + TRANSFER_WEIGHT * sum_rows(g.output_ptr, mean_transfer_seconds(problem)[g.outputs])
    passed, at = np.concatenate([[0], np.cumsum(seconds[order])]), np.argsort(order)
    first, end = np.maximum(at - NEIGHBOURS, 0), np.minimum(at + NEIGHBOURS, len(order))
    return ((passed[end] - passed[first]) / (end - first) / (fastest.mean() or 1)).clip(0.1, 30)


@inlined
def _stays_within(x: Solution, window: Window) -> bool:
    if x.counters[END] and (x.counters[FIRST] < window.first or x.counters[END] > window.end):
        return False
    for i in range(x.counters[MOVED]):  # noqa: SIM110  Numba has no `all`
        if not window.first <= x.position[x.moved[i]] < window.end:
            return False
    return True


@inlined
def _propose(
    g: GraphArrays, t: Tables, x: Solution, line: Timeline, window: Window, at: int
) -> tuple[int, int]:
    """Make a move, and return the checkpoints around it. They are equal if it was not worth a trial."""
    begin(x)
    move_near(g, t, x, at)
    if (
        changed(x)
        and _stays_within(x, window)
        and not (t.has_memory_limit and weights_over(x, window.room) > 0)
    ):
        first, end = span_of_move(g, x, line)
        if below(x, end - first) <= USUAL_SPAN:
            return first // line.stride, -(-end // line.stride)
    undo(x)
    return 0, 0


@compiled
def _anneal_window(
    g: GraphArrays, t: Tables, x: Solution, line: Timeline, window: Window
) -> tuple[int, float]:
    """Returns the evaluations spent, and the latency reached."""
    # The first trial is the whole solution, with no move, and is always kept.
    first, last, seconds, spent = 0, len(line.heads) - 1, np.inf, -1
    line.counters[HEADS_TO], line.counters[TAILS_FROM], line.counters[WORK] = first, last, 0
    most_work = 4 * (len(x.order) + len(g.inputs)) + window.evaluations * WORK_PER_EVALUATION
    cursor, op = window.cursor, 0
    for _ in range(1 + window.evaluations * PROPOSALS_PER_EVALUATION):
        if first < last:
            last, tried, growth = try_span(g, t, x, line, first, last)
            if spent < 0 or tried - seconds + BUSY_WEIGHT * growth <= allowance(x, window.temperature[op]):
                keep_span(g, x, line, first, last)
                seconds = tried
            else:
                drop_span(x, line, first, last)
                undo(x)
            spent += 1
        if spent == window.evaluations or (spent and line.counters[WORK] > most_work):
            return spent, seconds
        cursor += window.hop * window.pace[op]
        if cursor >= window.end - window.first:
            cursor = 0.0
        op = x.order[window.first + int(cursor)]
        first, last = _propose(g, t, x, line, window, window.first + int(cursor))
    if first < last:
        undo(x)
    return spent, seconds


class LocalChain:
    """Sweeps along the order. It keeps the start's room for tensors, and counts weights.

    Moves far apart in the order barely affect each other, so threads take a window of it each, and their
    changes are put together after each slice.
    """

    loop: ClassVar[Callable] = _anneal_window

    def __init__(self, problem: Problem, start: Candidate, threads: int) -> None:
        self.g, self.t = g, t = problem.graph.arrays, problem.tables
        self.solutions = [new_solution(g, t, start.devices, start.order) for _ in range(threads)]
        self.timelines = [new_timeline(g, t) for _ in range(threads)]
        self.room = np.full(len(t.launch), np.inf)
        if may_overflow(g, t):
            x, state = self.solutions[0], new_state(g, t)
            sized(score, steps_of(g))(g, t, state, x.device, x.order)
            self.room = np.maximum(t.capacity - state.live.max(), x.load)
        self.scale = _local_scale(problem, start.order)
        self.pace = self.scale.mean() / self.scale
        self.borders = [0, len(start.order)]
        self.best = start.devices, start.order
        self.best_seconds = self.seconds = self._simulate()

    @staticmethod
    def serves(problem: Problem) -> bool:
        t = problem.tables
        return not (t.prefers_few_cuts or t.parallel.any()) and 1 < len(t.launch) <= MAX_DEVICES

    @staticmethod
    def most_threads(problem: Problem) -> int:
        has_groups = len(problem.tables.member_ptr) <= len(problem.graph)  # one may fit in no window
        return 1 if has_groups else max(1, len(problem.graph) // OPS_PER_THREAD)

    @staticmethod
    def nominal_seconds(problem: Problem) -> float:
        return 1.6e-6 + 1.5e-8 * len(problem.cluster) ** 2

    @staticmethod
    def usual_evaluations(problem: Problem) -> int:
        return 1000 * len(problem.graph)

    @staticmethod
    def temperatures(effort: float) -> tuple[float, float]:
        return min(3.0, math.sqrt(effort), 1.5 * effort), min(30.0, max(5.0, 30 * math.sqrt(effort)))

    @staticmethod
    def least_slice(problem: Problem) -> int:
        return 200 + len(problem.graph)

    def jobs(self, part: Slice, rng: np.random.Generator) -> list[Callable[[], int]]:
        threads, ops = len(self.solutions), len(self.solutions[0].order)
        passed = np.cumsum(self.scale[self.solutions[0].order])
        shares = (np.arange(1, threads) + rng.uniform(-BORDER_SHIFT, BORDER_SHIFT)) / threads
        self.borders = [0, *np.searchsorted(passed, shares * passed[-1]).tolist(), ops]
        temperature = part.temperature * self.scale ** (1 - part.progress)
        jobs: list[Callable[[], int]] = []
        for number, (x, line) in enumerate(zip(self.solutions, self.timelines, strict=True)):
            first, end = self.borders[number : number + 2]
            hop = max(0.25, (end - first) / part.round_evaluations)  # even a short round visits every op
            cursor = part.progress * part.round_evaluations * hop % (end - first)
            room = x.load + (self.room - x.load) / threads
            window = Window(
                first, end, float(cursor), float(hop), part.evaluations, temperature, self.pace, room
            )
            x.random_state[0] = rng.integers(2**63)
            jobs.append(partial(self._run, x, line, window))
        return jobs

    def _run(self, x: Solution, line: Timeline, window: Window) -> int:
        spent, self.tracked_seconds = _anneal_window(self.g, self.t, x, line, window)
        return spent

    def end_slice(self) -> None:
        x, line = self.solutions[0], self.timelines[0]
        for other, first, end in zip(self.solutions[1:], self.borders[1:], self.borders[2:], strict=False):
            ops = x.order[first:end] = other.order[first:end]
            x.device[ops] = other.device[ops]
        x.position[x.order] = np.arange(len(x.order))
        self.seconds = self._simulate()
        if self.seconds < self.best_seconds:
            self.best, self.best_seconds = (x.device.copy(), x.order.copy()), self.seconds
        # In order of starts, what runs at the same time stands together. The schedule stays the same.
        order = x.order[np.argsort(line.start[x.order], kind="stable")]
        for each in self.solutions:
            each.order[:], each.device[:] = order, x.device
            each.position[order] = np.arange(len(order))
            each.load[:] = np.bincount(x.device, x.op_bytes, len(x.load))

    def _simulate(self) -> float:
        nothing = Window(0, 1, 0.0, 0.0, 0, self.pace, self.pace, self.room)
        return _anneal_window(self.g, self.t, self.solutions[0], self.timelines[0], nothing)[1]
