"""The timing rule, for one more op.

Outside the overlap regime a stage grows until another device reads from it. Only then does it copy out the
tensors that are still needed, and only then do they appear.
"""

from placement.envs.simulator.cost_model import copy_in_seconds, copy_out_seconds, send, transfer_seconds
from placement.envs.simulator.growing.state import NONE, OVERLAP, SEQUENTIAL, STAGED, THROUGHPUT, Growing
from placement.graphs.support.loops import inlined


@inlined
def link_seconds(s: Growing, tensor: int, source: int, target: int) -> float:
    if s.t.via_host:
        return 0.0
    if s.way.backward:
        source, target = target, source
    return transfer_seconds(s.g, s.t, tensor, source, target)


@inlined
def border_seconds(s: Growing, tensor: int, here: int, gives: bool) -> float:
    """What a stage pays for a tensor that crosses its border. Its maker's stage pays for the cut."""
    made_here = gives != s.way.backward
    seconds = s.t.cut_seconds[tensor] if (gives if s.regime == OVERLAP else made_here) else 0.0
    if made_here:
        return seconds + copy_out_seconds(s.g, s.t, tensor, here)
    return seconds + copy_in_seconds(s.g, s.t, tensor, here)


@inlined
def crossing_seconds(s: Growing, tensor: int, source: int, target: int) -> float:
    """All that it costs to hand a tensor to another device, with nothing else in the way."""
    if source == target:
        return 0.0
    seconds = link_seconds(s, tensor, source, target) + s.t.launch[target]
    if s.t.via_host or s.t.has_cut_costs:
        seconds += border_seconds(s, tensor, source, True) + border_seconds(s, tensor, target, False)
    return seconds


@inlined
def gather_arrivals(s: Growing, op: int) -> None:
    count = 0
    for i in range(s.way.need_ptr[op], s.way.need_ptr[op + 1]):
        tensor = s.way.needs[i]
        for k in range(s.tensors[tensor].sources):
            source = s.sources[tensor, k]
            copy, sender = s.copies[tensor, source], s.devices[source]
            ready = copy.ready
            if s.regime != OVERLAP and not s.t.parallel[source]:
                is_open = copy.given_in == sender.stage
                ready = sender.free + sender.outgoing if is_open else s.stage_end[copy.given_in]
            slot = count
            while slot and s.arrivals[slot - 1].ready > ready:
                s.arrivals[slot] = s.arrivals[slot - 1]
                slot -= 1
            arrival = s.arrivals[slot]
            arrival.ready, arrival.tensor, arrival.source = ready, tensor, source
            count += 1
    s.totals[0].arrivals = count


@inlined
def close_stage(s: Growing, here: int) -> None:
    device, totals = s.devices[here], s.totals[0]
    if device.stage == NONE:
        return
    device.load += device.outgoing
    device.free += device.outgoing
    totals.clock = (
        totals.clock + device.outgoing if s.regime == SEQUENTIAL else max(totals.clock, device.free)
    )
    s.stage_end[device.stage], s.stage_turn[device.stage] = device.free, totals.closed
    totals.closed += 1
    device.stage, device.outgoing = NONE, 0.0


@inlined
def _receive(s: Growing, here: int, commit: bool) -> float:
    """Bring the op's inputs over. Returns the seconds that other devices and links spend on that."""
    option, count, trial = s.options[here], s.totals[0].arrivals, len(s.devices)
    option.ready = option.unqueued = option.transfer = option.shared = option.launches = option.busy = 0.0
    option.opens = False
    for i in range(count):
        s.link_free[trial, s.arrivals[i].source] = s.link_free[s.arrivals[i].source, here]
    elsewhere = 0.0
    for i in range(count):
        ready, tensor, source = s.arrivals[i].ready, s.arrivals[i].tensor, s.arrivals[i].source
        sender, copy = s.devices[source], s.copies[tensor, here]
        if source == here and s.regime != OVERLAP and not s.t.parallel[here]:
            continue
        if source == here or (not s.way.backward and copy.ready >= 0):
            option.ready, option.unqueued = max(option.ready, copy.ready), max(option.unqueued, copy.ready)
            continue
        border = border_seconds(s, tensor, source, True) if s.t.via_host or s.t.has_cut_costs else 0.0
        wire, ends_stage = link_seconds(s, tensor, source, here), False
        if s.copies[tensor, source].given_in == sender.stage:
            ends_stage = True
            if not _ends_earlier(s, i):
                elsewhere += sender.outgoing
        sent = 0.0 if s.regime == THROUGHPUT else ready + border if s.regime == OVERLAP else ready
        arrives = send(s.t, s.link_free, (trial, source), sent, wire)
        elsewhere += wire
        option.ready, option.unqueued = max(option.ready, arrives), max(option.unqueued, sent + wire)
        option.busy = max(option.busy, max(s.link_free[trial, source], sender.free + sender.outgoing))
        option.transfer += border + wire
        option.shared += (border + wire) * (1 - 1 / s.tensors[tensor].needers_left)
        option.launches, option.opens = max(option.launches, s.t.launch[source]), s.regime == OVERLAP
        if commit:
            s.link_free[source, here] = s.link_free[trial, source]
            if not s.way.backward:
                copy.ready = arrives
            if s.regime == OVERLAP:
                sender.free += border
            if ends_stage:
                close_stage(s, source)
    return elsewhere


@inlined
def _ends_earlier(s: Growing, arrival: int) -> bool:
    """Whether an earlier arrival already ends the open stage that this one comes from."""
    source = s.arrivals[arrival].source
    for i in range(arrival - 1, -1, -1):
        if s.arrivals[i].source == source:
            return s.copies[s.arrivals[i].tensor, source].given_in == s.devices[source].stage
    return False


@inlined
def _copy_in(s: Growing, op: int, here: int, stage: int) -> float:
    """The seconds that the op adds to its stage, to copy tensors in. It also sets the option's `outgoing`."""
    option, seconds = s.options[here], 0.0
    option.outgoing = s.devices[here].outgoing
    for i in range(s.way.need_ptr[op], s.way.need_ptr[op + 1]):
        number = s.way.needs[i]
        tensor, copy = s.tensors[number], s.copies[number, here]
        inside = 1 if copy.given_in == stage else 0
        if inside and tensor.needers_left == 1:
            option.outgoing -= border_seconds(s, number, here, True)
        is_model_input = tensor.stages == 0 and not s.way.backward
        if (tensor.stages > inside or is_model_input) and copy.copied_in != stage:
            cost = border_seconds(s, number, here, False)
            seconds += cost
            option.shared += cost * (1 - 1 / tensor.needers_left)
    for i in range(s.way.give_ptr[op], s.way.give_ptr[op + 1]):
        number = s.way.gives[i]
        if s.copies[number, here].given_in != stage and (s.way.backward or s.way.needers[number]):
            option.outgoing += border_seconds(s, number, here, True)
    option.outgoing = max(option.outgoing, 0.0)
    option.transfer += seconds
    return seconds


@inlined
def _free_at(s: Growing, here: int) -> float:
    device, rivals = s.devices[here], 0.0
    for i in range(s.t.rival_ptr[here], s.t.rival_ptr[here + 1]):
        rival = s.devices[s.t.rivals[i]]
        rivals = max(rivals, rival.free + rival.outgoing)
    if s.regime == THROUGHPUT:
        return device.load + rivals
    return rivals if s.t.parallel[here] else max(device.free, rivals)


@inlined
def time_option(s: Growing, op: int, here: int) -> None:
    """Fill the times of `s.options[here]`."""
    option, device = s.options[here], s.devices[here]
    elsewhere = _receive(s, here, False)
    option.opens = option.opens or device.stage == NONE
    length = s.t.seconds[op, here]
    if option.opens:
        length += s.t.launch[here]
        option.launches += s.t.launch[here]
    if s.has_copies:
        length += _copy_in(s, op, here, s.totals[0].stages if option.opens else device.stage)
        if s.t.parallel[here]:  # each of its ops is a stage
            length += option.outgoing
            option.outgoing = 0.0
    if s.regime == STAGED and not option.opens and option.ready > 0:
        option.ready += device.free - device.stage_start  # the whole stage waits for its last input
    free = _free_at(s, here)
    start, option.gap = max(free, option.ready), NONE
    if s.regime >= SEQUENTIAL:
        start = option.ready = option.unqueued = (
            free if s.regime == THROUGHPUT else s.totals[0].clock + elsewhere
        )
    elif option.ready < free:
        for gap in range(s.gaps.shape[1]):
            inside = max(option.ready, s.gaps[here, gap, 0])
            if inside < start and inside + length <= s.gaps[here, gap, 1]:
                start, option.gap = inside, gap
    option.start, option.finish = start, start + length


@inlined
def _take_idle_time(s: Growing, here: int) -> None:
    """What is left idle before the op replaces the oldest gap."""
    option, idle_from, oldest = s.options[here], s.devices[here].free, 0
    if option.gap != NONE:
        idle_from = s.gaps[here, option.gap, 0]
        s.gaps[here, option.gap, 0] = option.finish
        if option.finish >= s.gaps[here, option.gap, 1]:
            s.gaps[here, option.gap, 0] = s.gaps[here, option.gap, 1] = 0.0
    if option.start > idle_from:
        for gap in range(s.gaps.shape[1]):
            if s.gaps[here, gap, 1] < s.gaps[here, oldest, 1]:
                oldest = gap
        s.gaps[here, oldest, 0], s.gaps[here, oldest, 1] = idle_from, option.start


@inlined
def book_time(s: Growing, number: int, here: int) -> None:
    """Enter the op and its transfers, as `time_option` foresaw them."""
    op, option, device, totals = s.ops[number], s.options[here], s.devices[here], s.totals[0]
    opens, length = option.opens, option.finish - option.start
    _receive(s, here, True)
    if s.regime < SEQUENTIAL:
        for i in range(s.t.rival_ptr[here], s.t.rival_ptr[here + 1]):
            close_stage(s, s.t.rivals[i])
    if s.gaps.shape[1]:
        _take_idle_time(s, here)
    if opens:
        close_stage(s, here)
        device.stage, device.stage_start = totals.stages, option.start
        device.stages += 1
        totals.stages += 1
    else:
        device.stage_start += option.start - device.free
    device.load += length
    device.free = device.load if s.regime == THROUGHPUT else max(device.free, option.finish)
    device.outgoing = option.outgoing
    totals.clock = max(totals.clock, option.finish)
    op.placed_on, op.stage, op.start, op.finish = here, device.stage, option.start, option.finish
    for i in range(s.way.need_ptr[number], s.way.need_ptr[number + 1]):
        s.tensors[s.way.needs[i]].needers_left -= 1
        s.copies[s.way.needs[i], here].copied_in = device.stage
    for i in range(s.way.give_ptr[number], s.way.give_ptr[number + 1]):
        given = s.way.gives[i]
        tensor, copy = s.tensors[given], s.copies[given, here]
        if copy.given_in < 0:
            s.sources[given, tensor.sources] = here
            tensor.sources += 1
        tensor.stages += copy.given_in != device.stage
        copy.ready, copy.given_in = max(copy.ready, option.finish), device.stage
    if s.t.parallel[here]:
        close_stage(s, here)
