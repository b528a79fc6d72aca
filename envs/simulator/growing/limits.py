"""The memory rule and the stage caps, for one more op.

A tensor counts on each device that touches it until all its ops are placed, which errs on the safe side.
"""

import numpy as np

from placement.envs.simulator.cost_model import bytes_over, queued_bytes, stage_peak_after
from placement.envs.simulator.growing.state import NEVER, NONE, OVERLAP, THROUGHPUT, Growing
from placement.graphs.support.loops import inlined

BROKEN_CAP = 1e18  # what a stage over a cap weighs against bytes of memory over the limit


@inlined
def is_allowed(s: Growing, op: int, here: int) -> bool:
    tied_to = s.group_device[s.t.group[op]]
    return s.t.allowed[op, here] and (tied_to < 0 or tied_to == here)


@inlined
def _new_bytes(s: Growing, tensors: np.ndarray, first: int, last: int, here: int) -> float:
    total = 0.0
    for i in range(first, last):
        if not s.copies[tensors[i], here].held:
            total += s.g.tensor_bytes[tensors[i]]
    return total


@inlined
def _used_up_bytes(s: Growing, op: int, here: int) -> float:
    """Of the tensors that end with this op, and never left the stage that it joins."""
    total = 0.0
    for i in range(s.way.need_ptr[op], s.way.need_ptr[op + 1]):
        tensor = s.tensors[s.way.needs[i]]
        if tensor.users_left == 1 and tensor.inside == s.devices[here].stage and not s.options[here].opens:
            total += s.g.tensor_bytes[s.way.needs[i]]
    return total


@inlined
def check_memory(s: Growing, op: int, here: int) -> None:
    """Fill the sizes of `s.options[here]`, whose times are filled."""
    option, device, way, group = s.options[here], s.devices[here], s.way, s.t.group[op]
    option.weights = 0.0
    # A group's weights come with its first op, so that the others find room.
    if s.group_device[group] == NONE:
        option.weights = way.groups[group].state_bytes
        for i in range(way.weight_ptr[group], way.weight_ptr[group + 1]):
            if not s.has_weight[way.weights[i], here]:
                option.weights += s.g.weight_bytes[way.weights[i]]
    received = _new_bytes(s, way.needs, way.need_ptr[op], way.need_ptr[op + 1], here)
    made = _new_bytes(s, way.gives, way.give_ptr[op], way.give_ptr[op + 1], here)
    # Under overlap, only a transfer is sure to start a stage.
    is_new = s.t.parallel[here] or (option.opens and (s.regime != OVERLAP or option.transfer > 0))
    option.stage_peak = stage_peak_after(0.0 if is_new else device.stage_peak, device.live, made, received)
    resident, peak = device.resident + option.weights, max(device.peak, option.stage_peak)
    if s.t.pipelines:  # any tensor that is live after this op may yet leave its stage
        border = device.border + device.live + made + received - _used_up_bytes(s, op, here)
        peak += queued_bytes(s.t, s.t.lanes, border)
    option.excess = bytes_over(s.t, here, resident, peak)
    option.fullness = min(1.0, (resident + peak) / (s.t.capacity[here] + 1))


@inlined
def check_caps(s: Growing, here: int) -> None:
    option = s.options[here]
    option.waste = 0.0
    if option.opens and s.devices[here].stages >= s.t.max_stages[here]:
        option.excess += BROKEN_CAP
    for i in range(s.totals[0].arrivals):
        source = s.arrivals[i].source
        sender = s.devices[source]
        if source != here and sender.stage != NONE and sender.stages >= s.t.max_stages[source]:
            used = (sender.resident + sender.peak) / (s.t.capacity[source] + 1)
            if s.regime == THROUGHPUT:
                used = max(used, sender.load / s.totals[0].period)
            option.waste = max(option.waste, 1 - used)
            if sender.committed:
                option.excess += BROKEN_CAP


@inlined
def book_group(s: Growing, op: int, here: int) -> None:
    group = s.t.group[op]
    if s.group_device[group] == NONE and s.way.groups[group].only == NONE:
        s.devices[here].committed += s.way.groups[group].members
    s.devices[here].committed -= 1
    s.group_device[group] = here


@inlined
def _touch(s: Growing, tensors: np.ndarray, first: int, last: int, here: int, stage: int) -> None:
    for i in range(first, last):
        tensor, size = tensors[i], s.g.tensor_bytes[tensors[i]]
        if not s.copies[tensor, here].held:
            s.copies[tensor, here].held = True
            s.devices[here].live += size
        inside = s.tensors[tensor].inside
        s.tensors[tensor].inside = inside = NONE if inside != NEVER and inside != stage else stage
        s.tensors[tensor].users_left -= 1
        if s.tensors[tensor].users_left == 0:
            # The result of growing lives to the end: a model's output, or backwards its input.
            stays = s.g.producer[tensor] < 0 if s.way.backward else s.g.is_output[tensor]
            for other in range(len(s.devices)):
                copy = s.copies[tensor, other]
                gave = copy.given_in >= 0
                if copy.held and not (stays and gave):
                    s.devices[other].live -= size
                    s.devices[other].border += size * (inside == NONE)


@inlined
def book_memory(s: Growing, op: int, here: int) -> None:
    option, device, way, group = s.options[here], s.devices[here], s.way, s.t.group[op]
    device.resident += option.weights
    if option.weights:
        for i in range(way.weight_ptr[group], way.weight_ptr[group + 1]):
            s.has_weight[way.weights[i], here] = True
    device.stage_peak, device.peak = option.stage_peak, max(device.peak, option.stage_peak)
    _touch(s, way.needs, way.need_ptr[op], way.need_ptr[op + 1], here, s.ops[op].stage)
    _touch(s, way.gives, way.give_ptr[op], way.give_ptr[op + 1], here, s.ops[op].stage)
