"""Where a fixed order of the ops may be cut into stages, and what the cuts that memory forces will cost."""

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import NO_CAP
from placement.envs.simulator.growing.state import NONE, record
from placement.envs.simulator.orders import fastest_seconds
from placement.graphs.arrays import GraphArrays, row_numbers
from placement.graphs.support.loops import compiled, inlined, sized
from placement.graphs.support.structs import Struct

# One place in the order: what comes before it, what crosses it, the next place where less does, and the
# last at which a stage that starts here still fits a capped device.
BORDER = record("work weights seconds", "next_cheaper reach")
# Columns of StageBorders.ahead: the next op starts a stage on a capped device, or runs on one with no cap.
CAPPED, UNCAPPED = range(2)
NO_DEVICE_SLOWNESS = 1e3  # stands in for a device with no cap, where there is none


class StageBorders(Struct):
    """In one direction. `ahead` is empty unless capped devices have memory limits.

    It is an optimistic table, like that of lookahead.py: the seconds that cuts and slower devices add to the
    rest of the order, if it runs as a chain of stages on the fastest capped devices that are left.
    """

    places: np.ndarray  # (ops + 1,) BORDER; empty if the order is not fixed
    ahead: np.ndarray  # (capped devices left + 1, ops + 1, 2)
    slowness: np.ndarray  # by the number of capped devices left, of the one to use next


def no_borders() -> StageBorders:
    return StageBorders(np.zeros(0, BORDER), np.zeros((0, 0, 2)), np.zeros(0))


def find_borders(
    problem: Problem, order: np.ndarray, transfer: np.ndarray, slowness: np.ndarray
) -> tuple[StageBorders, StageBorders]:
    """Forward, then backward. `transfer` is each tensor's typical cost of a cut."""
    g, t, count = problem.graph.arrays, problem.tables, len(order)
    held = g.op_resident_share
    seconds, fastest = _crossing(g, order, transfer), fastest_seconds(problem)
    is_capped = t.max_stages < NO_CAP
    capacity = float(np.median(t.capacity[is_capped])) if is_capped.any() else np.inf
    by_left = np.array(
        [slowness[~is_capped].min(initial=NO_DEVICE_SLOWNESS), *-np.sort(-slowness[is_capped])]
    )
    live = _crossing(g, order, g.tensor_bytes)[:-1] + g.op_output_bytes[order]

    def one_way(step: int) -> StageBorders:
        places, ops = np.zeros(count + 1, BORDER), np.ascontiguousarray(order[::step], np.int64)
        places["work"][1:], places["weights"][1:] = np.cumsum(fastest[ops]), np.cumsum(held[ops])
        places["seconds"] = seconds[::step]
        places["next_cheaper"] = _next_smaller(places["seconds"].tolist())
        if capacity == np.inf:
            return no_borders()._replace(places=places)
        sized(_fill_reach, count)(g, ops, live[::step].copy(), capacity, places)
        found = StageBorders(places, np.zeros((len(by_left), count + 1, 2)), by_left)
        sized(_fill_ahead, count * len(by_left))(found)
        return found

    return one_way(1), one_way(-1)


def _crossing(g: GraphArrays, order: np.ndarray, by_tensor: np.ndarray) -> np.ndarray:
    """(ops + 1,) sums over the tensors that are made before each place and read after it."""
    position, last_read = np.argsort(order), np.zeros(len(by_tensor), np.int64)
    np.maximum.at(last_read, row_numbers(g.reader_ptr), position[g.readers])
    crosses = (g.producer >= 0) & (np.diff(g.reader_ptr) > 0)
    begin, end = (
        np.bincount(places + 1, by_tensor[crosses], len(order) + 1)
        for places in (position[g.producer[crosses]], last_read[crosses])
    )
    return np.cumsum(begin - end).clip(0)


def _next_smaller(values: list[float]) -> list[int]:
    found, waiting = [NONE] * len(values), [0]
    for index in range(1, len(values)):
        while waiting and values[index] < values[waiting[-1]]:
            found[waiting.pop()] = index
        waiting.append(index)
    return found


@compiled(allocates=True)
def _fill_reach(
    g: GraphArrays, ops: np.ndarray, live: np.ndarray, capacity: float, places: np.ndarray
) -> None:
    """A window slides over the order. `peaks` holds its ops that no later one exceeds in live bytes."""
    users, peaks = np.zeros(len(g.weight_bytes), np.int64), np.zeros(len(ops), np.int64)
    first = oldest = newest = 0
    resident = 0.0
    for end in range(len(ops)):
        resident += g.state_bytes[ops[end]]
        for i in range(g.weight_ptr[ops[end]], g.weight_ptr[ops[end] + 1]):
            users[g.weights[i]] += 1
            resident += g.weight_bytes[g.weights[i]] if users[g.weights[i]] == 1 else 0.0
        while newest > oldest and live[peaks[newest - 1]] <= live[end]:
            newest -= 1
        peaks[newest] = end
        newest += 1
        while first <= end and resident + live[peaks[oldest]] > capacity:
            places[first].reach = end
            resident -= g.state_bytes[ops[first]]
            for i in range(g.weight_ptr[ops[first]], g.weight_ptr[ops[first] + 1]):
                users[g.weights[i]] -= 1
                resident -= g.weight_bytes[g.weights[i]] if users[g.weights[i]] == 0 else 0.0
            oldest += 1 if peaks[oldest] == first else 0
            first += 1
    for place in range(first, len(places)):
        places[place].reach = len(ops)


@compiled(allocates=True)
def _fill_ahead(b: StageBorders) -> None:
    """From the end, for each number of capped devices left. `ends` holds the window's best places to cut."""
    count = len(b.places) - 1
    ends, costs = np.zeros(count + 1, np.int64), np.zeros(count + 1)
    for left in range(len(b.ahead)):
        ahead, oldest, newest = b.ahead[left], 0, 0
        for place in range(count - 1, -1, -1):
            here, after = b.places[place], b.places[place + 1]
            ahead[place, CAPPED] = np.inf
            if left:
                cost = cost_of_ending(b, left - 1, place + 1, b.slowness[left])
                while newest > oldest and costs[newest - 1] > cost:
                    newest -= 1
                ends[newest], costs[newest] = place + 1, cost
                newest += 1
                while newest > oldest and ends[oldest] > here.reach:
                    oldest += 1
                if newest > oldest:
                    ahead[place, CAPPED] = costs[oldest] - (b.slowness[left] - 1) * here.work
            ahead[place, UNCAPPED] = (b.slowness[0] - 1) * (after.work - here.work) + min(
                ahead[place + 1, CAPPED], ahead[place + 1, UNCAPPED]
            )


@inlined
def cost_of_ending(b: StageBorders, left: int, place: int, slowness: float) -> float:
    """Of a stage, at this place and with all that follows, as if it had run from the start of the order."""
    rest = min(b.ahead[left, place, CAPPED], b.ahead[left, place, UNCAPPED])
    return (slowness - 1) * b.places[place].work + b.places[place].seconds + rest
