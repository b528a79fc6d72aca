"""The steps of growing: `reset`, then for each op `push` and `pop`, `try_op` and `place`, and `finish`."""

import numpy as np

from placement.envs.simulator.growing.limits import (
    book_group,
    book_memory,
    check_caps,
    check_memory,
    is_allowed,
)
from placement.envs.simulator.growing.state import NEVER, NONE, Growing
from placement.envs.simulator.growing.timing import book_time, close_stage, gather_arrivals, time_option
from placement.graphs.support.loops import fill, inlined


@inlined
def reset(s: Growing) -> None:
    """Empty the schedule. The ops that wait for nothing are then in `released`."""
    totals, width = s.totals[0], len(s.devices)
    totals.clock, totals.period, totals.fits = 0.0, np.inf, True
    totals.placed = totals.waiting = totals.released = totals.stages = totals.closed = 0
    for here in range(width):
        device = s.devices[here]
        device.free = device.load = device.outgoing = device.resident = device.live = 0.0
        device.peak = device.stage_peak = device.border = device.stage_start = 0.0
        device.stage, device.stages, device.committed = NONE, 0, 0
    for number in range(len(s.tensors)):
        tensor = s.tensors[number]
        tensor.sources = tensor.stages = 0
        tensor.inside = NONE if s.g.producer[number] < 0 or s.g.is_output[number] else NEVER
        tensor.needers_left, tensor.users_left = s.way.needers[number], s.way.users[number]
        for here in range(width):
            copy = s.copies[number, here]
            copy.ready, copy.given_in, copy.copied_in, copy.held = -1.0, NEVER, NEVER, False
    fill(s.link_free, 0.0)
    fill(s.gaps, 0.0)
    fill(s.has_weight, False)
    for number in range(len(s.group_device)):
        s.group_device[number], group = NONE, s.way.groups[number]
        if group.only != NONE:
            s.devices[group.only].committed += group.members
    for op in range(len(s.ops)):
        s.ops[op].blockers, s.ops[op].placed_on = s.way.blockers[op], NONE
        if s.way.blockers[op] == 0:
            s.released[totals.released] = op
            totals.released += 1


@inlined
def try_op(s: Growing, op: int) -> float:
    """Fill `s.options` for a ready op, and return the least `excess` among them."""
    gather_arrivals(s, op)
    least = np.inf
    for here in range(len(s.devices)):
        option = s.options[here]
        option.excess = np.inf
        if is_allowed(s, op, here):
            option.excess = 0.0
            time_option(s, op, here)
            if s.has_limits:
                check_memory(s, op, here)
                check_caps(s, here)
            least = min(least, option.excess)
    return least


@inlined
def place(s: Growing, op: int, here: int) -> None:
    """Enter the op that was tried last. The ops that waited only for it are then in `released`."""
    totals = s.totals[0]
    totals.fits = totals.fits and s.options[here].excess == 0
    book_time(s, op, here)
    if s.has_limits:
        book_memory(s, op, here)
    book_group(s, op, here)
    s.placement[op], s.ops[op].tie_break = here, totals.placed
    s.order[len(s.ops) - 1 - totals.placed if s.way.backward else totals.placed] = op
    totals.placed += 1
    totals.released = 0
    for edge in range(s.way.edge_ptr[op], s.way.edge_ptr[op + 1]):
        after = s.way.edges[edge, 0]
        s.ops[after].blockers -= 1
        if s.ops[after].blockers == 0:
            s.released[totals.released] = after
            totals.released += 1


@inlined
def finish(s: Growing) -> None:
    """End the open stages, and put ops that filled gaps at their place in `order`."""
    count = len(s.ops)
    for here in range(len(s.devices)):
        close_stage(s, here)
    if s.gaps.shape[1]:
        for op in range(count):
            push(s, op, -s.ops[op].start, s.ops[op].tie_break)
        for turn in range(count):
            s.order[count - 1 - turn if s.way.backward else turn] = pop(s)


# Numba's heapq works on lists, which a loop that allocates nothing cannot have.
@inlined
def _goes_first(s: Growing, one: int, other: int) -> bool:
    first, second = s.ops[one], s.ops[other]
    return first.priority > second.priority or (
        first.priority == second.priority and first.tie_break < second.tie_break
    )


@inlined
def push(s: Growing, op: int, priority: float, tie_break: int) -> None:
    s.ops[op].priority, s.ops[op].tie_break = priority, tie_break
    slot = s.totals[0].waiting
    s.totals[0].waiting += 1
    while slot and _goes_first(s, op, s.queue[(slot - 1) >> 1]):
        s.queue[slot] = s.queue[(slot - 1) >> 1]
        slot = (slot - 1) >> 1
    s.queue[slot] = op


@inlined
def pop(s: Growing) -> int:
    """The waiting op of the highest priority."""
    s.totals[0].waiting -= 1
    size = s.totals[0].waiting
    top, last, slot = s.queue[0], s.queue[size], 0
    while 2 * slot + 1 < size:
        child = 2 * slot + 1
        if child + 1 < size and _goes_first(s, s.queue[child + 1], s.queue[child]):
            child += 1
        if not _goes_first(s, s.queue[child], last):
            break
        s.queue[slot], slot = s.queue[child], child
    s.queue[slot] = last
    return top
