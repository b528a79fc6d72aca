"""Staging and timing in one pass, for the commonest setting: latency over links, with memory to spare.

It gives exactly what `make_stages` and `run_stages` give. Whether an input is remote is as hard for a
processor to predict as the placement itself, so that is decided by arithmetic and not by branches.
"""

from typing import Any

import numpy as np

from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import send, stage_start, transfer_seconds
from placement.envs.simulator.state import State, may_overflow
from placement.envs.simulator.timing import enqueue
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import fill, inlined


def one_pass_serves(g: GraphArrays, t: Tables) -> bool:
    return not (t.prefers_few_cuts or t.has_cut_costs or t.parallel.any() or may_overflow(g, t))


@inlined
def latency_of(
    g: GraphArrays, t: Tables, s: State, device: np.ndarray, order: np.ndarray
) -> tuple[float, int]:
    """A placement's latency, and its number of stages. `s.end` is left with the end of each op."""
    fill(s.was_sent, False)
    fill(s.link_free, 0.0)
    fill(s.device_free, 0.0)
    for here in range(len(t.launch)):
        s.is_open[here], s.open_length[here, 1] = False, t.launch[here]
    stages, latency = 0, 0.0
    for op in order:
        here = device[op]
        ready, received = _receive_inputs(g, t, s, device, op)
        for i in range(t.rival_ptr[here], t.rival_ptr[here + 1]):
            s.is_open[t.rivals[i]] = False
        # Column 0 holds the device's open stage, and column 1 the stage that this op would begin.
        opens: Any = np.int64((received > 0) | (not s.is_open[here]))
        s.open_start[here, 1] = stage_start(t, s.device_free, here, ready)
        start, length = s.open_start[here, opens], s.open_length[here, opens] + t.seconds[op, here]
        s.open_start[here, 0], s.open_length[here, 0] = start, length
        s.end[op] = s.device_free[here] = start + length
        stays = True
        for i in range(g.child_ptr[op], g.child_ptr[op + 1]):
            stays &= device[g.children[i]] == here
        s.is_open[here] = stays
        stages, latency = stages + opens, max(latency, start + length)
    return latency, stages


@inlined
def _receive_inputs(g: GraphArrays, t: Tables, s: State, device: np.ndarray, op: int) -> tuple[float, int]:
    """When the op's inputs are on its device, and how many of them had to be sent."""
    here, count = device[op], _queue_inputs(g, s, op)
    ready, received = 0.0, 0
    for i in range(count):
        tensor = s.waiting[i]
        maker = g.producer[tensor]
        is_new: Any = np.int64((device[maker] != here) & (not s.was_sent[tensor, here]))
        s.was_sent[tensor, here] = True
        # A tensor that is there already takes the device's link to itself, which delays nothing.
        source = here + is_new * (device[maker] - here)
        seconds = transfer_seconds(g, t, tensor, source, here) * is_new
        arrival = send(t, s.link_free, (source, here), s.end[maker], seconds)
        ready, received = max(ready, arrival), received + is_new
    return ready, received


@inlined
def _queue_inputs(g: GraphArrays, s: State, op: int) -> int:
    """Fill `s.waiting` with the inputs that other ops made, and return their number."""
    first, count = g.input_ptr[op], 0
    if g.input_ptr[op + 1] == first + 2:
        one, other = g.producer[g.inputs[first]], g.producer[g.inputs[first + 1]]
        if one >= 0 and other >= 0:
            swap = np.int64(s.end[one] > s.end[other])
            s.waiting[swap], s.waiting[1 - swap] = g.inputs[first], g.inputs[first + 1]
            return 2
    for i in range(first, g.input_ptr[op + 1]):
        maker = g.producer[g.inputs[i]]
        if maker >= 0:
            enqueue(s, count, g.inputs[i], s.end[maker])
            count += 1
    return count
