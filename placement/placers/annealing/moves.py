"""Random changes to a placement and its order, made in place and easy to undo."""

import math

import numpy as np

from placement.envs.problem.tables import Tables
from placement.envs.simulator.state import private_zeros
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import inlined
from placement.graphs.support.structs import Struct

# The slots of Solution.counters.
MOVED, FIRST, END, STAMP = range(4)
LONGEST_CHAIN = 64
WHOLE_CHAINS = 0.8  # how often a move reaches a chain's end: a cut inside one adds a transfer
# Knuth's linear congruential generator, of which the high bits are used.
MULTIPLIER, INCREMENT, DROPPED_BITS = map(np.uint64, (6364136223846793005, 1442695040888963407, 11))


class Solution(Struct):
    """One annealing chain's current placement, and what the last move changed."""

    device: np.ndarray  # (ops,)
    order: np.ndarray  # (ops,)
    position: np.ndarray  # (ops,) the inverse of order
    load: np.ndarray  # (devices,) the sum of op_bytes
    op_bytes: np.ndarray  # (ops,) weights and state; a shared weight is split among its users
    moved: np.ndarray  # the ops whose device changed
    came_from: np.ndarray  # their old devices
    old_order: np.ndarray  # valid from FIRST to END
    scratch: np.ndarray
    mark: np.ndarray  # (ops,) equal to STAMP for the ops that a slide carries
    counters: np.ndarray
    random_state: np.ndarray  # (1,) uint64


def new_solution(g: GraphArrays, t: Tables, device: np.ndarray, order: np.ndarray) -> Solution:
    op_bytes = g.op_resident_share
    count, load = len(device), private_zeros(len(t.launch))
    np.add.at(load, device, op_bytes)
    return Solution(
        np.array(device, np.int32),
        np.array(order, np.int32),
        np.argsort(order).astype(np.int32),
        load,
        op_bytes,
        moved=private_zeros(2 * count, np.int32),
        came_from=private_zeros(2 * count, np.int32),
        old_order=private_zeros(count, np.int32),
        scratch=private_zeros(count, np.int32),
        mark=private_zeros(count, np.int64),
        counters=private_zeros(4, np.int64),
        random_state=private_zeros(1, np.uint64),
    )


@inlined
def uniform(x: Solution) -> float:
    """From 0 up to 1."""
    x.random_state[0] = x.random_state[0] * MULTIPLIER + INCREMENT
    return np.int64(x.random_state[0] >> DROPPED_BITS) * 2.0**-53


@inlined
def below(x: Solution, count: int) -> int:
    return int(uniform(x) * count)


@inlined
def draw_length(x: Solution, typical: float) -> int:
    """Mostly near `typical`, with a long tail."""
    return 1 + int(typical * (1 / math.sqrt(1e-9 + uniform(x)) - 1))


@inlined
def begin(x: Solution) -> None:
    x.counters[MOVED] = x.counters[FIRST] = x.counters[END] = 0


@inlined
def undo(x: Solution) -> None:
    for i in range(x.counters[MOVED] - 1, -1, -1):
        op = x.moved[i]
        x.load[x.device[op]] -= x.op_bytes[op]
        x.load[x.came_from[i]] += x.op_bytes[op]
        x.device[op] = x.came_from[i]
    for at in range(x.counters[FIRST], x.counters[END]):
        x.order[at] = x.old_order[at]
        x.position[x.order[at]] = at


@inlined
def changed(x: Solution) -> bool:
    return x.counters[MOVED] > 0 or x.counters[END] > 0


@inlined
def assign(t: Tables, x: Solution, op: int, target: int) -> None:
    """Move an op and its group, if it may go there."""
    if x.device[op] == target or not t.allowed[op, target]:
        return
    for i in range(t.member_ptr[t.group[op]], t.member_ptr[t.group[op] + 1]):
        member = t.members[i]
        x.moved[x.counters[MOVED]], x.came_from[x.counters[MOVED]] = member, x.device[member]
        x.counters[MOVED] += 1
        x.load[x.device[member]] -= x.op_bytes[member]
        x.load[target] += x.op_bytes[member]
        x.device[member] = target


@inlined
def other_device(t: Tables, x: Solution, here: int) -> int:
    return (here + 1 + below(x, len(t.launch) - 1)) % len(t.launch)


@inlined
def neighbour(g: GraphArrays, x: Solution, op: int, downstream: bool) -> int:
    """A random child or parent; the op itself if it has none."""
    ptr, others = (g.child_ptr, g.children) if downstream else (g.parent_ptr, g.parents)
    return others[ptr[op] + below(x, ptr[op + 1] - ptr[op])] if ptr[op + 1] > ptr[op] else op


@inlined
def chain_end(g: GraphArrays, x: Solution, op: int, downstream: bool, steps: int) -> int:
    """Follow a chain, on the op's device, to a fork or a join or for so many steps."""
    ptr, others, back = (
        (g.child_ptr, g.children, g.parent_ptr) if downstream else (g.parent_ptr, g.parents, g.child_ptr)
    )
    for _ in range(steps):
        if ptr[op + 1] - ptr[op] != 1:
            break
        following = others[ptr[op]]
        if back[following + 1] - back[following] != 1 or x.device[following] != x.device[op]:
            break
        op = following
    return op


@inlined
def move_chain(g: GraphArrays, t: Tables, x: Solution, op: int) -> None:
    """A chain, or a part of it, goes to another device; or stays, and only takes another turn."""
    first = chain_end(g, x, op, False, LONGEST_CHAIN if uniform(x) < WHOLE_CHAINS else below(x, 3))
    last = chain_end(g, x, op, True, LONGEST_CHAIN if uniform(x) < WHOLE_CHAINS else below(x, 3))
    kind = uniform(x)
    if kind < 0.75:
        target = x.device[neighbour(g, x, last, True) if kind < 0.2 else neighbour(g, x, first, False)]
        if kind > 0.4 or target == x.device[op]:
            target = other_device(t, x, x.device[op])
        op = first
        while op != last:
            assign(t, x, op, target)
            op = g.children[g.child_ptr[op]]
        assign(t, x, last, target)
    if kind >= 0.75 or uniform(x) < 0.5:
        earlier, beyond = uniform(x) < 0.5, draw_length(x, 8.0) - 1
        slide(
            g,
            x,
            last if earlier else first,
            x.position[first] - beyond if earlier else x.position[last] + beyond,
        )


@inlined
def slide(g: GraphArrays, x: Solution, op: int, to: int) -> None:
    """Move an op in the order, carrying the ancestors or descendants that it would pass."""
    to = min(max(to, 0), len(x.order) - 1)
    start = x.position[op]
    if to == start:
        return
    step = 1 if to > start else -1
    ptr, others = (g.child_ptr, g.children) if to > start else (g.parent_ptr, g.parents)
    x.counters[STAMP] += 1
    x.mark[op] = x.counters[STAMP]
    carried, free = 0, start
    for at in range(start, to + step, step):
        other = x.old_order[at] = x.order[at]
        if x.mark[other] == x.counters[STAMP]:
            for i in range(ptr[other], ptr[other + 1]):
                x.mark[others[i]] = x.counters[STAMP]
            x.scratch[carried] = other
            carried += 1
        else:
            x.order[free], x.position[other] = other, free
            free += step
    if free != start:
        x.counters[FIRST], x.counters[END] = min(start, to), max(start, to) + 1
    for i in range(carried):
        x.order[free], x.position[x.scratch[i]] = x.scratch[i], free
        free += step


@inlined
def move_patch(
    g: GraphArrays, t: Tables, x: Solution, op: int, target: int, downstream: bool, size: int
) -> None:
    """An op goes to `target` with up to `size` of its descendants, or ancestors, on its device."""
    ptr, others = (g.child_ptr, g.children) if downstream else (g.parent_ptr, g.parents)
    home, turn = x.device[op], x.counters[MOVED]
    most = turn + size
    assign(t, x, op, target)
    while turn < x.counters[MOVED] < most:
        for i in range(ptr[x.moved[turn]], ptr[x.moved[turn] + 1]):
            if x.device[others[i]] == home:
                assign(t, x, others[i], target)
        turn += 1


@inlined
def trade_window(
    g: GraphArrays,
    t: Tables,
    x: Solution,
    first: int,
    end: int,
    one: int,
    other: int,
    both_ways: bool,
    reach: int,
) -> None:
    """Over a window of the order, one device's ops go to the other, and maybe the other's come back.

    Each takes its chain along, up to `reach` ops either way.
    """
    x.counters[STAMP] += 1
    for at in range(max(first, 0), min(end, len(x.order))):
        op, home = x.order[at], x.device[x.order[at]]
        if x.mark[t.group[op]] == x.counters[STAMP] or not (home == one or (both_ways and home == other)):
            continue
        op, last = chain_end(g, x, op, False, reach), chain_end(g, x, op, True, reach)
        while True:
            if x.mark[t.group[op]] != x.counters[STAMP]:
                x.mark[t.group[op]] = x.counters[STAMP]
                assign(t, x, op, one + other - home)
            if op == last:
                break
            op = g.children[g.child_ptr[op]]


@inlined
def move_near(g: GraphArrays, t: Tables, x: Solution, at: int) -> None:
    """One move of any kind, around a position in the order."""
    op, kind = x.order[at], uniform(x)
    if kind < 0.75:
        move_chain(g, t, x, op)
    elif kind < 0.83:
        downstream = uniform(x) < 0.5
        target = x.device[neighbour(g, x, op, uniform(x) < 0.5)]
        if target == x.device[op]:
            target = other_device(t, x, target)
        move_patch(g, t, x, op, target, downstream, 1 + draw_length(x, 4.0))
    else:
        first, end = at - draw_length(x, 4.0) + 1, at + draw_length(x, 4.0)
        if kind > 0.99 and below(x, len(x.order)) < 500:  # the rest of the graph, as often as its size allows
            end = len(x.order)
        both_ways, reach = uniform(x) < 0.75, LONGEST_CHAIN * (uniform(x) < WHOLE_CHAINS)
        trade_window(g, t, x, first, end, x.device[op], other_device(t, x, x.device[op]), both_ways, reach)
