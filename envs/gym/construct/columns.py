"""What a policy sees of the op in hand. state.py says what each column means."""

import numpy as np

from placement.envs.gym.construct.borders import CAPPED, UNCAPPED, cost_of_ending
from placement.envs.gym.construct.lookahead import ANCHORED, LOOSE
from placement.envs.gym.construct.state import OP_TIMES, OPTION_TIMES, Columns, Sweep
from placement.envs.gym.construct.sweep import is_open_to, rest_on
from placement.envs.problem.tables import NO_CAP
from placement.envs.simulator.growing.state import NONE, SEQUENTIAL, STAGED, THROUGHPUT
from placement.graphs.support.loops import inlined

MAGNIFIED = 200
NOTICEABLE_SHARE = 0.03  # of the graph's work
OPTION_TIME_COUNT, OP_TIME_COUNT = len(OPTION_TIMES), len(OP_TIMES)


@inlined
def describe(s: Sweep, c: Columns, row: int) -> None:
    """Fill a row. The columns of a device that the mask forbids are zero."""
    cursor = s.cursor[0]
    for here in range(c.mask.shape[1]):
        is_open = cursor.op != NONE and here < len(s.devices) and is_open_to(s, here)
        if is_open:
            _extend_paths(s, here)
        elif c.mask[row, here]:
            for column in range(c.options.shape[2]):
                c.options[row, here, column] = 0.0
        c.mask[row, here] = is_open
    if cursor.op == NONE:
        c.mask[row, cursor.previous] = True  # some agents cannot read an empty mask
        return
    shortest = _describe_differences(s, c, row)
    _describe_cuts(s, c, row)
    horizon = cursor.horizon
    if s.grown.regime != SEQUENTIAL:
        horizon = max(horizon, max(shortest, s.costs.mean_seconds))
    for here in range(len(s.devices)):
        if c.mask[row, here]:
            _describe_times(s, c, row, here, horizon)
            _describe_facts(s, c, row, here, horizon)
            _squash(c.options[row, here], OPTION_TIME_COUNT, cursor.unit)
    _describe_neighbours(s, c, row)
    _describe_op(s, c, row, shortest)
    _squash(c.ops[row], OP_TIME_COUNT, cursor.unit)


@inlined(fastmath=True)
def _squash(columns: np.ndarray, count: int, unit: float) -> None:
    for i in range(count):
        columns[i] /= abs(columns[i]) + np.float32(unit)


@inlined
def _extend_paths(s: Sweep, here: int) -> None:
    number, option, paths, device = s.cursor[0].op, s.grown.options[here], s.paths[here], s.devices[here]
    op, end = s.ops[number], max(s.grown.devices[here].free, option.finish)
    paths.anchored = paths.path if s.grown.regime == THROUGHPUT else option.finish
    paths.anchored += s.ahead[number, here, ANCHORED]
    paths.delayed = end + (0.0 if device.upcoming == NONE else s.ops[device.upcoming].tail)
    paths.balance = end + device.planned
    paths.chain = option.finish + device.chains + rest_on(s, number, here)
    if op.join != NONE and s.ops[op.join].lead != here and s.ops[op.join].lead != NONE:
        paths.chain += op.cut


@inlined
def _describe_differences(s: Sweep, c: Columns, row: int) -> float:
    """The columns that are over the least among the devices. Returns the shortest path."""
    number, group = s.cursor[0].op, s.grown.t.group[s.cursor[0].op]
    path = start = finish = anchored = worst = ahead = balance = chain = others = np.inf
    for here in range(len(s.devices)):
        if c.mask[row, here]:
            option, paths = s.grown.options[here], s.paths[here]
            path, start, finish = min(path, paths.path), min(start, option.start), min(finish, option.finish)
            anchored, worst = min(anchored, paths.anchored), min(worst, max(paths.path, paths.delayed))
            ahead, balance = min(ahead, s.ahead[number, here, LOOSE]), min(balance, paths.balance)
            chain = min(chain, paths.chain)
            others = min(others, s.costs.group_seconds[group, here] - s.costs.seconds[number, here])
    for here in range(len(s.devices)):
        if c.mask[row, here]:
            x, option, paths = c.option[row, here], s.grown.options[here], s.paths[here]
            x.path, x.start, x.finish = paths.path - path, option.start - start, option.finish - finish
            x.anchored_path, x.worst_path = paths.anchored - anchored, max(paths.path, paths.delayed) - worst
            x.ahead, x.balance = s.ahead[number, here, LOOSE] - ahead, paths.balance - balance
            x.chain_finish, x.rule = paths.chain - chain, paths.rule - s.paths[s.cursor[0].favourite].rule
            x.slower_group = s.costs.group_seconds[group, here] - s.costs.seconds[number, here] - others
            tiny = s.cursor[0].unit / MAGNIFIED
            x.path_tie, x.worst_path_tie = x.path / (x.path + tiny), x.worst_path / (x.worst_path + tiny)
            x.anchored_path_tie = x.anchored_path / (x.anchored_path + tiny)
    return path


@inlined
def _describe_times(s: Sweep, c: Columns, row: int, here: int, horizon: float) -> None:
    number = s.cursor[0].op
    x, op, option, paths = c.option[row, here], s.ops[number], s.grown.options[here], s.paths[here]
    rest = rest_on(s, number, here)
    x.path_late, x.overrun = paths.path - horizon, max(0.0, paths.path - horizon)
    x.delayed_late = paths.delayed + (rest if here != op.before else 0.0) - horizon
    x.balance_late = paths.balance - horizon
    x.transfer, x.shared_transfer, x.launches = option.transfer, option.shared, option.launches
    x.link_wait, x.device_wait = option.ready - option.unqueued, option.start - option.ready
    x.idle, x.outgoing = max(0.0, option.start - s.grown.devices[here].free), option.outgoing
    x.slower = s.costs.seconds[number, here] - s.costs.fastest[number]
    x.slower_chain = s.costs.seconds[number, here] + rest - op.rest
    x.waiting_chains, x.waiting_branches = s.devices[here].chains, s.devices[here].branches
    x.join_cut = x.join_late = x.join_moved = 0.0
    if op.join != NONE:
        join = s.ops[op.join]
        if join.lead != NONE:
            x.join_cut = op.cut if join.lead != here else 0.0
            x.join_late = option.finish + rest + x.join_cut - join.lead_time
        if join.before != NONE and join.before != here:
            x.join_moved = op.cut


@inlined
def _describe_facts(s: Sweep, c: Columns, row: int, here: int, horizon: float) -> None:
    t, cursor, option, device = s.grown.t, s.cursor[0], s.grown.options[here], s.grown.devices[here]
    x, op = c.option[row, here], s.ops[cursor.op]
    x.was_here, x.has_latest_input, x.has_first_input = (
        here == op.before,
        here == op.home,
        here == op.first_home,
    )
    x.has_previous_op, x.is_unused = here == cursor.previous, device.stages == 0
    x.opens_stage, x.has_mate = option.opens, op.before != NONE and s.devices[op.before].heir == here
    x.speed, x.speed_rank = 1 / s.costs.slowness[here], 1 / (1 + s.costs.speed_rank[here])
    x.is_fastest = s.costs.speed_rank[here] == 0
    x.fullness, x.waste = option.fullness, option.waste
    x.weights = option.weights / (option.weights + t.capacity[here] / 8 + 1)
    x.load = min(1.0, device.load / (horizon + cursor.unit))
    x.rivals = (t.rival_ptr[here + 1] - t.rival_ptr[here]) / len(s.devices)
    x.inputs_here = s.inputs_on[cursor.op, here] / max(op.inputs, 1)
    x.cut_ahead = _cut_ahead(s, here) if len(s.costs.borders.places) and not option.opens else 0.0


@inlined
def _cut_ahead(s: Sweep, here: int) -> float:
    """The cheapest border that the device's stage can still reach, against the border before this op."""
    grown, borders, position = s.grown, s.costs.borders.places, s.costs.position[s.cursor[0].op]
    now, device = borders[position], grown.devices[here]
    room = grown.t.capacity[here] - device.resident - device.peak
    time = (grown.totals[0].period - device.load) / s.costs.slowness[here]
    best = borders[position + 1]
    while best.next_cheaper != NONE:
        later = borders[best.next_cheaper]
        if later.weights - now.weights > room or (
            grown.regime == THROUGHPUT and later.work - now.work > time
        ):
            break
        best = later
    return (best.seconds - now.seconds) / (best.seconds + now.seconds + s.costs.mean_seconds)


@inlined
def _describe_cuts(s: Sweep, c: Columns, row: int) -> None:
    left, least = 0, np.inf
    for here in range(len(s.devices)):
        left += s.grown.t.max_stages[here] < NO_CAP and s.grown.devices[here].stages == 0
    for here in range(len(s.devices)):
        if c.mask[row, here]:
            s.paths[here].cuts = _cuts_ahead(s, here, left) if len(s.costs.borders.ahead) else 0.0
            least = min(least, s.paths[here].cuts)
    for here in range(len(s.devices)):
        if c.mask[row, here]:
            x, extra = c.option[row, here], s.paths[here].cuts - least
            x.cuts_ahead = extra
            x.cuts_ahead_share = extra / (extra + NOTICEABLE_SHARE * s.costs.mean_seconds * len(s.ops))


@inlined
def _cuts_ahead(s: Sweep, here: int, left: int) -> float:
    """What cuts and slower devices add to the rest of the order, with `left` capped devices still unused."""
    b, cursor, device = s.costs.borders, s.cursor[0], s.devices[here]
    place, caps = s.costs.position[cursor.op], s.grown.t.max_stages
    leaves = cursor.previous != NONE and cursor.previous != here and caps[cursor.previous] < NO_CAP
    cut = b.places[place].seconds if leaves else 0.0
    if caps[here] == NO_CAP:
        return cut + b.ahead[left, place, UNCAPPED]
    if device.first == NONE:
        return cut + min(b.ahead[left, place, CAPPED], b.ahead[left, place, UNCAPPED])
    slowness = b.slowness[left + 1]
    if device.best_end <= place or device.best_end_left != left:
        device.best_end, device.best_end_left = place + 1, left
        for end in range(place + 2, b.places[device.first].reach + 1):
            if cost_of_ending(b, left, end, slowness) <= cost_of_ending(b, left, device.best_end, slowness):
                device.best_end = end
    return cut + cost_of_ending(b, left, device.best_end, slowness) - (slowness - 1) * b.places[place].work


@inlined
def _describe_neighbours(s: Sweep, c: Columns, row: int) -> None:
    way, last = s.grown.way, s.costs.node_end[s.cursor[0].op]
    busiest, partners = s.costs.mean_seconds, 1e-9
    for here in range(len(s.devices)):
        busiest = max(busiest, s.grown.devices[here].load + s.costs.mean_seconds)
    for edge in range(way.edge_ptr[last], way.edge_ptr[last + 1]):
        partners += s.ops[way.edges[edge, 0]].inputs
    for here in range(len(s.devices)):
        if c.mask[row, here]:
            found = 0.0
            for edge in range(way.edge_ptr[last], way.edge_ptr[last + 1]):
                found += s.inputs_on[way.edges[edge, 0], here]
            x = c.option[row, here]
            x.partners_here, x.load_share = found / partners, s.grown.devices[here].load / busiest


@inlined
def _describe_op(s: Sweep, c: Columns, row: int, shortest: float) -> None:
    grown, costs, cursor, x = s.grown, s.costs, s.cursor[0], c.op[row]
    number, op, waiting = cursor.op, s.ops[cursor.op], grown.totals[0].waiting
    x.seconds, x.chain, x.cut = costs.fastest[number], op.rest - costs.fastest[number], op.cut
    x.transfer_in, x.transfer_out, x.late = op.transfer_in, op.transfer_out, shortest - cursor.horizon
    x.mean_seconds, x.extra_transfer_in = costs.mean_seconds, op.transfer_in - costs.mean_transfer
    x.one, x.is_opening, x.is_backward = 1.0, cursor.is_opening, grown.way.backward
    x.continues_chain, x.is_tied = op.continues, grown.way.groups[grown.t.group[number]].members > 1
    x.fan_in = 1 - 1 / max(1, grown.way.degrees[number, 0])
    x.fan_out = 1 - 1 / max(1, grown.way.degrees[number, 1])
    x.waiting, x.progress = waiting / (waiting + len(s.devices)), grown.totals[0].placed / len(s.ops)
    x.is_staged, x.is_sequential = grown.regime == STAGED, grown.regime == SEQUENTIAL
    x.is_throughput, x.has_limits, x.is_capped = grown.regime == THROUGHPUT, grown.has_limits, costs.is_capped
    x.keeps_order, x.knows_cuts = costs.keeps_order, len(costs.borders.ahead) > 0
    launch = unused = 0.0
    for here in range(len(s.devices)):
        launch += grown.t.launch[here] / len(s.devices)
        unused += grown.devices[here].stages == 0
    x.launch, x.unused_devices = launch / (launch + cursor.unit), unused / (unused + 2)
    x.spare_memory = x.spare_work = 0.0
    if len(costs.borders.places):
        _describe_room(s, c, row)


@inlined
def _describe_room(s: Sweep, c: Columns, row: int) -> None:
    """Whether the other devices could take all that is left, if the one in use ended its stage here."""
    grown, cursor, x = s.grown, s.cursor[0], c.op[row]
    places = s.costs.borders.places
    weights = places[len(s.ops)].weights - places[s.costs.position[cursor.op]].weights
    room = time = 0.0
    largest, period = 1.0, grown.totals[0].period
    for here in range(len(s.devices)):
        device = grown.devices[here]
        if here != cursor.previous and device.stages < grown.t.max_stages[here]:
            time += max(0.0, period - device.load) / s.costs.slowness[here]
            if grown.t.capacity[here] < np.inf:
                room += grown.t.capacity[here] - device.resident - device.peak
                largest = max(largest, grown.t.capacity[here])
    if grown.t.has_memory_limit:
        x.spare_memory = (room - weights) / (abs(room - weights) + largest / 2)
    if grown.regime == THROUGHPUT:
        x.spare_work = (time - cursor.work_left) / (abs(time - cursor.work_left) + period / 4)
