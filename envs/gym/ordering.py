"""The order in which a placement's ops run, which an environment chooses since its agent does not."""

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import stage_start, transfer_seconds
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import compiled, fill, inlined

URGENCY = 0.1  # an op may keep its device waiting for this share of the lead that its path has
MOST_COMPARED = 32  # of the ready ops, so that a wide graph takes no longer


@inlined
def _rank_ops(g: GraphArrays, t: Tables, device: np.ndarray, rank: np.ndarray) -> None:
    """Minus the longest path from each op's start to the end, so that sorting gives a topological order."""
    for op in range(len(device) - 1, -1, -1):
        here, rest = device[op], 0.0
        for i in range(g.output_ptr[op], g.output_ptr[op + 1]):
            tensor = g.outputs[i]
            for j in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
                reader = g.readers[j]
                rest = max(rest, _delay(g, t, tensor, here, device[reader]) - rank[reader])
        rank[op] = -rest - t.seconds[op, here]


@compiled
def _rank_rows(g: GraphArrays, t: Tables, devices: np.ndarray, ranks: np.ndarray) -> None:
    for row in range(len(devices)):
        _rank_ops(g, t, devices[row], ranks[row])


def longest_path_first(problem: Problem, devices: np.ndarray) -> np.ndarray:
    """(placements, ops) orders, with each placement's own transfers counted. Device numbers must be valid."""
    ranks = np.empty(devices.shape)
    _rank_rows(problem.graph.arrays, problem.tables, np.require(devices, np.int32, ["C", "W"]), ranks)
    return np.argsort(ranks, axis=1, kind="stable")


@compiled
def _order_rows(
    g: GraphArrays, t: Tables, devices: np.ndarray, orders: np.ndarray, counts: np.ndarray, times: np.ndarray
) -> None:
    waiting, ready, rank, arrival, free = counts[0], counts[1], times[0], times[1], times[2]
    for row in range(len(devices)):
        device, count = devices[row], 0
        _rank_ops(g, t, device, rank)
        fill(arrival, 0.0)
        fill(free, 0.0)
        for op in range(len(device)):
            waiting[op] = g.parent_ptr[op + 1] - g.parent_ptr[op]
            if waiting[op] == 0:
                count = _insert(ready, count, op, rank)
        for turn in range(len(device)):
            best, least, start = 0, np.inf, 0.0
            for i in range(count - 1, max(0, count - MOST_COMPARED) - 1, -1):
                begins = stage_start(t, free, device[ready[i]], arrival[ready[i]])
                if begins + URGENCY * rank[ready[i]] < least:
                    best, least, start = i, begins + URGENCY * rank[ready[i]], begins
            op = orders[row, turn] = ready[best]
            count -= 1
            for i in range(best, count):
                ready[i] = ready[i + 1]
            free[device[op]] = start + t.seconds[op, device[op]]
            _deliver(g, t, device, op, free[device[op]], arrival)
            for i in range(g.child_ptr[op], g.child_ptr[op + 1]):
                waiting[g.children[i]] -= 1
                if waiting[g.children[i]] == 0:
                    count = _insert(ready, count, g.children[i], rank)


@inlined
def _insert(ready: np.ndarray, count: int, op: int, rank: np.ndarray) -> int:
    """The op with the longest path stays last. Returns the new count."""
    place = count
    while place > 0 and rank[ready[place - 1]] < rank[op]:
        ready[place] = ready[place - 1]
        place -= 1
    ready[place] = op
    return count + 1


@inlined
def _deliver(g: GraphArrays, t: Tables, device: np.ndarray, op: int, end: float, arrival: np.ndarray) -> None:
    for i in range(g.output_ptr[op], g.output_ptr[op + 1]):
        for j in range(g.reader_ptr[g.outputs[i]], g.reader_ptr[g.outputs[i] + 1]):
            reader = g.readers[j]
            delay = _delay(g, t, g.outputs[i], device[op], device[reader])
            arrival[reader] = max(arrival[reader], end + delay)


@inlined
def _delay(g: GraphArrays, t: Tables, tensor: int, source: int, target: int) -> float:
    return 0.0 if source == target else transfer_seconds(g, t, tensor, source, target) + t.launch[target]


def ready_first(problem: Problem, devices: np.ndarray) -> np.ndarray:
    """As `longest_path_first`, but as in a runtime, a device does not wait long while it has an op to run."""
    if problem.tables.sequential:  # waiting costs nothing there, and an early turn only adds a stage
        return longest_path_first(problem, devices)
    devices, ops = np.require(devices, np.int32, ["C", "W"]), devices.shape[1]
    orders, counts = np.empty(devices.shape, np.int64), np.empty((2, ops), np.int64)
    times = np.empty((3, max(ops, len(problem.cluster))))
    _order_rows(problem.graph.arrays, problem.tables, devices, orders, counts, times)
    return orders


ORDERINGS = {"path": longest_path_first, "ready": ready_first}  # those that depend on the placement
