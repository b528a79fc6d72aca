"""When each stage and transfer of a plan happens."""

from placement.envs.simulator.state import State
from placement.envs.tables import Tables
from placement.graphs.arrays import GraphArrays
from placement.graphs.loops import compiled, fill, inlined


@inlined
def transfer_seconds(g: GraphArrays, t: Tables, tensor: int, source: int, target: int) -> float:
    if t.copy_seconds[tensor] >= 0:
        return t.copy_seconds[tensor]
    return t.latency[source, target] + g.tensor_bytes[tensor] * t.seconds_per_byte[source, target]


@compiled
def run_stages(g: GraphArrays, t: Tables, s: State, count: int) -> float:
    """Fill the schedule of `s`, and return the latency."""
    fill(s.arrival, -1.0)
    fill(s.seen_by, -1)
    fill(s.device_free, 0.0)
    fill(s.busy, 0.0)
    fill(s.link_free, 0.0)
    fill(s.link_busy, 0.0)
    latency = 0.0
    for stage in range(count):
        latency = _run_stage(g, t, s, stage, latency)
    return latency


@inlined
def _run_stage(g: GraphArrays, t: Tables, s: State, stage: int, latency: float) -> float:
    here = s.stage_device[stage]
    length, start, waiting = _read_stage(g, t, s, stage)
    for i in range(waiting):
        arrival = _send(g, t, s, s.waiting[i], here, latency)
        start, latency = max(start, arrival), max(latency, arrival)
    if not t.parallel[here]:
        start = max(start, s.device_free[here])
    for i in range(t.rival_ptr[here], t.rival_ptr[here + 1]):
        start = max(start, s.device_free[t.rivals[i]])
    if t.sequential:
        start = latency
    s.start[stage], s.end[stage] = start, start + length
    s.device_free[here] = max(s.device_free[here], start + length)
    s.busy[here] += length
    return max(latency, start + length)


@inlined
def _read_stage(g: GraphArrays, t: Tables, s: State, stage: int) -> tuple[float, float, int]:
    """A stage's length, when the inputs that need no new transfer are there, and how many others wait."""
    here = s.stage_device[stage]
    copies = t.via_host and here != t.host
    length, ready, waiting = t.launch[here], 0.0, 0
    for position in range(s.stage_ptr[stage], s.stage_ptr[stage + 1]):
        op = s.ops[position]
        length += t.seconds[op, here]
        for i in range(g.input_ptr[op], g.input_ptr[op + 1]):
            tensor = g.inputs[i]
            maker = g.producer[tensor]
            origin = s.stage_of[maker] if maker >= 0 else -1
            if origin == stage or s.seen_by[tensor] == stage:
                continue
            s.seen_by[tensor] = stage
            if copies:
                length += transfer_seconds(g, t, tensor, t.host, here)
            if origin < 0:
                continue
            if t.via_host or s.stage_device[origin] == here:
                ready = max(ready, s.end[origin])
            elif s.arrival[tensor, here] >= 0:
                ready = max(ready, s.arrival[tensor, here])
            else:
                enqueue(s, waiting, tensor, s.end[origin])
                waiting += 1
        if copies or t.has_cut_costs:
            length += _output_seconds(g, t, s, op, copies)
    return length, ready, waiting


@inlined
def enqueue(s: State, slot: int, tensor: int, produced: float) -> None:
    """Add to the `slot` tensors that wait for a link. The earliest produced is sent first."""
    while slot and s.waiting_since[slot - 1] > produced:
        s.waiting[slot], s.waiting_since[slot] = s.waiting[slot - 1], s.waiting_since[slot - 1]
        slot -= 1
    s.waiting[slot], s.waiting_since[slot] = tensor, produced


@inlined
def _output_seconds(g: GraphArrays, t: Tables, s: State, op: int, copies: bool) -> float:
    """What an op's stage pays for those of its tensors that other stages read."""
    stage, seconds = s.stage_of[op], 0.0
    for i in range(g.output_ptr[op], g.output_ptr[op + 1]):
        tensor = g.outputs[i]
        for j in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
            if s.stage_of[g.readers[j]] != stage:
                seconds += t.cut_seconds[tensor]
                if copies:
                    seconds += transfer_seconds(g, t, tensor, s.stage_device[stage], t.host)
                break
    return seconds


@inlined
def _send(g: GraphArrays, t: Tables, s: State, tensor: int, target: int, latency: float) -> float:
    """Take the link, and return when the tensor arrives."""
    origin = s.stage_of[g.producer[tensor]]
    source = s.stage_device[origin]
    seconds = transfer_seconds(g, t, tensor, source, target)
    arrival = (latency if t.sequential else max(s.end[origin], s.link_free[source, target])) + seconds
    s.arrival[tensor, target] = s.link_free[source, target] = arrival
    s.link_busy[source, target] += seconds
    return arrival


@compiled
def period_of(t: Tables, s: State, latency: float) -> float:
    """The time between results with many requests in flight: the load of the busiest device, core or link."""
    if t.sequential:
        return latency
    period = 0.0
    for load in s.link_busy.flat:
        period = max(period, load)
    for row in range(t.resources.shape[0]):
        load = 0.0
        for device in range(t.resources.shape[1]):
            if t.resources[row, device]:
                load += s.busy[device]
        period = max(period, load)
    return period
