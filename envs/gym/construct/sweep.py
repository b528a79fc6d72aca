"""One sweep: `begin` offers the most urgent op, and `advance` places it and offers the next."""

import numpy as np

from placement.envs.gym.construct.lookahead import LOOSE, THROUGH, look_ahead
from placement.envs.gym.construct.state import Sweep
from placement.envs.simulator.growing import finish, place, pop, push, reset, try_op
from placement.envs.simulator.growing.state import NONE, SEQUENTIAL, THROUGHPUT
from placement.envs.simulator.growing.timing import crossing_seconds
from placement.graphs.support.loops import fill, inlined

# The classical rule: the path to the end, then transfers, and room that a capped device would lose.
PATH_WEIGHT, TRANSFER_WEIGHT, WASTE_WEIGHT = 2.0, 0.3, 0.5


@inlined
def begin(s: Sweep, opening: bool) -> None:
    """Unless `opening`, the state holds a finished sweep of the other direction."""
    grown, cursor, count = s.grown, s.cursor[0], len(s.ops)
    period = s.costs.even_load
    for here in range(len(s.devices)):
        device = s.devices[here]
        device.chains = device.branches = device.planned = 0.0
        device.upcoming = device.heir = device.first = device.best_end = NONE
        if not opening:  # halfway between the last period and the ideal one
            period = max(period, (s.costs.even_load + grown.devices[here].free) / 2)
    look_ahead(s, opening)
    for turn in range(0 if opening else count):  # link each device's ops as the last sweep had them
        number = grown.order[turn if grown.way.backward else count - 1 - turn]
        device = s.devices[s.ops[number].before]
        s.ops[number].follower, device.upcoming = device.upcoming, number
        device.planned += s.costs.seconds[number, s.ops[number].before]
    reset(grown)
    fill(s.inputs_on, 0.0)
    grown.totals[0].period = period + s.costs.mean_seconds
    cursor.is_opening, cursor.previous = opening, NONE
    cursor.longest, cursor.horizon, cursor.work_left = 0.0, period, s.costs.mean_seconds * count
    _offer(s)


@inlined
def advance(s: Sweep, here: int) -> None:
    """Place the op in hand on a device that `is_open_to` it. After the last one, the cursor's op is NONE."""
    grown, cursor = s.grown, s.cursor[0]
    number = cursor.op
    op, end = s.ops[number], grown.options[here].finish
    for other in range(len(s.devices)):
        option, idle_since = grown.options[other], grown.devices[other].free
        if option.excess < np.inf and option.gap != NONE:
            idle_since = grown.gaps[other, option.gap, 0]
        s.ahead[number, other, THROUGH] = 0.0 if grown.t.parallel[other] else idle_since
    place(grown, number, here)
    cursor.previous, cursor.longest = here, max(cursor.longest, end + s.ahead[number, here, LOOSE])
    cursor.work_left -= s.costs.fastest[number]
    if op.before != NONE:
        s.devices[op.before].heir = here
    if s.devices[here].first == NONE:
        s.devices[here].first = s.costs.position[number]
    if op.join != NONE:
        join, due = s.ops[op.join], end + rest_on(s, number, here) + op.cut
        if due >= join.lead_time or (op.continues and op.home == join.lead != here):
            join.lead, join.lead_time = here, due
    for edge in range(grown.way.edge_ptr[number], grown.way.edge_ptr[number + 1]):
        after = s.ops[grown.way.edges[edge, 0]]
        if end >= after.released:
            after.released, after.home = end, here
        if after.inputs == 0:
            after.first_home = here
        after.inputs += 1
        s.inputs_on[grown.way.edges[edge, 0], here] += 1
    if grown.totals[0].placed < len(s.ops):
        _offer(s)
    else:
        cursor.op = NONE
        finish(grown)
        if s.costs.gathers_turns:
            _gather_turns(s)


@inlined
def _gather_turns(s: Sweep) -> None:
    """Order the ops again, so that each device in its turn runs all that it can. That gives fewer stages."""
    grown, count, width = s.grown, len(s.ops), len(s.devices)
    first = grown.placement[grown.order[count - 1 if grown.way.backward else 0]]
    for number in range(count):
        s.ops[number].turn = 0
    for step in range(count):
        number = grown.order[count - 1 - step if grown.way.backward else step]
        op = s.ops[number]
        op.turn += (grown.placement[number] - first - op.turn) % width
        for edge in range(grown.way.edge_ptr[number], grown.way.edge_ptr[number + 1]):
            after = s.ops[grown.way.edges[edge, 0]]
            after.turn = max(after.turn, op.turn)
        push(grown, number, -op.turn, step)
    for step in range(count):
        grown.order[count - 1 - step if grown.way.backward else step] = pop(grown)


@inlined
def is_open_to(s: Sweep, here: int) -> bool:
    """Whether the op in hand breaks the hard limits no more there than elsewhere."""
    return s.grown.options[here].excess == s.cursor[0].excess


@inlined
def rest_on(s: Sweep, number: int, here: int) -> float:
    """The time of the rest of the op's chain."""
    return (s.ops[number].rest - s.costs.fastest[number]) * s.costs.slowness[here]


@inlined
def squash(seconds: float, unit: float) -> float:
    return seconds / (abs(seconds) + unit)


@inlined
def _offer(s: Sweep) -> None:
    grown, cursor = s.grown, s.cursor[0]
    for i in range(grown.totals[0].released):
        number = grown.released[i]
        _claim(s, number, 1.0)
        push(grown, number, _priority(s, number), s.costs.position[number])
    cursor.estimate = _estimate(s)
    number = cursor.op = pop(grown)
    if grown.regime != THROUGHPUT:
        cursor.horizon = cursor.longest if cursor.is_opening else _horizon(s)
    op = s.ops[number]
    op.is_taken = True
    _claim(s, number, -1.0)
    if op.before != NONE:
        device = s.devices[op.before]
        device.planned -= s.costs.seconds[number, op.before]
        while device.upcoming != NONE and s.ops[device.upcoming].is_taken:
            device.upcoming = s.ops[device.upcoming].follower
    cursor.excess = try_op(grown, number)
    cursor.unit = op.near_rest + op.cut + s.costs.mean_seconds / 2
    _apply_rule(s)


@inlined
def _apply_rule(s: Sweep) -> None:
    grown, cursor = s.grown, s.cursor[0]
    shortest = np.inf
    for here in range(len(s.devices)):
        if is_open_to(s, here):
            option = grown.options[here]
            path = option.finish + s.ahead[cursor.op, here, LOOSE]
            if grown.regime == SEQUENTIAL and cursor.is_opening and not grown.way.backward:
                path -= option.shared  # as in the table of what lies ahead
            if grown.regime == SEQUENTIAL and grown.group_device[grown.t.group[cursor.op]] == NONE:
                path += _tied_seconds(s, cursor.op, here)
            if grown.regime == THROUGHPUT:  # a device that keeps the op must still copy a result out
                path = max(
                    option.finish + (s.ops[cursor.op].cut / 2 if grown.t.via_host else 0.0), option.busy
                )
            s.paths[here].path, shortest = path, min(shortest, path)
    floor = max(cursor.horizon, shortest) if grown.regime == THROUGHPUT else shortest
    cursor.choices = 0
    for here in range(len(s.devices)):
        if is_open_to(s, here):
            option = grown.options[here]
            s.paths[here].rule = (
                PATH_WEIGHT * squash(max(0.0, s.paths[here].path - floor), cursor.unit)
                + TRANSFER_WEIGHT * squash(option.transfer, cursor.unit)
                + WASTE_WEIGHT * option.waste
            )
            if cursor.choices == 0 or s.paths[here].rule < s.paths[cursor.favourite].rule:
                cursor.favourite = here
            cursor.choices += 1


@inlined
def _tied_seconds(s: Sweep, number: int, here: int) -> float:
    """What the rest of the op's group would take there, with its transfers to groups that have a device."""
    g, t, seconds = s.grown.g, s.grown.t, 0.0
    for member in t.members[t.member_ptr[t.group[number]] : t.member_ptr[t.group[number] + 1]]:
        if member != number:
            seconds += s.costs.seconds[member, here]
            for tensor in g.inputs[g.input_ptr[member] : g.input_ptr[member + 1]]:
                seconds += _seconds_apart(s, tensor, g.producer[tensor], here)
            for tensor in g.outputs[g.output_ptr[member] : g.output_ptr[member + 1]]:
                for reader in g.readers[g.reader_ptr[tensor] : g.reader_ptr[tensor + 1]]:
                    seconds += _seconds_apart(s, tensor, reader, here)
    return seconds


@inlined
def _seconds_apart(s: Sweep, tensor: int, other: int, here: int) -> float:
    there = NONE if other < 0 else s.grown.group_device[s.grown.t.group[other]]
    return 0.0 if there == NONE else crossing_seconds(s.grown, tensor, there, here)


@inlined
def _priority(s: Sweep, number: int) -> float:
    """The time left after the op, with a weighted correction."""
    if s.costs.keeps_order:
        return 0.0
    op, opening = s.ops[number], s.cursor[0].is_opening
    row = 0 if opening else 1
    return (
        op.tail
        + s.priority[row, 0] * op.released
        + s.priority[row, 1] * (op.far_rank - op.rank if opening else op.rank - op.tail)
        + s.priority[row, 2] * (s.ahead[number, op.best, THROUGH] - op.tail)
        + s.priority[row, 3] * 4 * op.near_rest
        + s.priority[row, 4] * 4 * op.cut
        + s.priority[row, 5] * 4 * op.transfer_in
        + s.priority[row, 6] * 4 * (op.near_rest + s.costs.mean_seconds) * op.continues
        + s.priority[row, 7] * 4 * s.costs.fastest[number]
    )


@inlined
def _claim(s: Sweep, number: int, sign: float) -> None:
    op = s.ops[number]
    if op.home != NONE:
        device, work = s.devices[op.home], sign * op.rest * s.costs.slowness[op.home]
        if op.continues:
            device.chains += work
        else:
            device.branches += work


@inlined
def _horizon(s: Sweep) -> float:
    """When the sweep will end if the ops not yet placed go as they did in the last one."""
    grown, horizon = s.grown, 0.0
    if grown.totals[0].waiting:
        horizon = s.ops[grown.queue[0]].released + s.ops[grown.queue[0]].tail
    for here in range(len(s.devices)):
        upcoming, free = s.devices[here].upcoming, grown.devices[here].free
        if upcoming == NONE or grown.regime == SEQUENTIAL:
            horizon = max(horizon, free)
        else:
            op = s.ops[upcoming]
            horizon = max(horizon, max(op.released, 0.0 if grown.t.parallel[here] else free) + op.tail)
    return horizon


@inlined
def _estimate(s: Sweep) -> float:
    """A guess at the plan's seconds, whose changes are the dense reward."""
    grown, cursor = s.grown, s.cursor[0]
    if grown.regime == SEQUENTIAL:
        return grown.totals[0].clock + cursor.work_left
    busiest = spent = 0.0
    for here in range(len(s.devices)):
        busiest = max(busiest, grown.devices[here].free)
        spent += grown.devices[here].load / s.costs.slowness[here]
    shared = (spent + cursor.work_left) * s.costs.even_load / (s.costs.mean_seconds * len(s.ops))
    if grown.regime == THROUGHPUT:
        return max(busiest, shared)
    return max(cursor.longest, shared) if cursor.is_opening else _horizon(s)
