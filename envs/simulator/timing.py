"""When each stage and transfer of a plan happens."""

from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import (
    copy_in_seconds,
    copy_out_seconds,
    send,
    stage_start,
    transfer_seconds,
)
from placement.envs.simulator.state import State
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import compiled, fill, inlined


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
        arrival = _transfer(g, t, s, s.waiting[i], here, latency)
        start, latency = max(start, arrival), max(latency, arrival)
    start = latency if t.sequential else stage_start(t, s.device_free, here, start)
    s.start[stage], s.end[stage] = start, start + length
    s.device_free[here] = max(s.device_free[here], start + length)
    s.busy[here] += length
    return max(latency, start + length)


@inlined
def _read_stage(g: GraphArrays, t: Tables, s: State, stage: int) -> tuple[float, float, int]:
    """A stage's length, when the inputs that need no new transfer are there, and how many others wait."""
    here = s.stage_device[stage]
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
            length += copy_in_seconds(g, t, tensor, here)
            if origin < 0:
                continue
            if t.via_host or s.stage_device[origin] == here:
                ready = max(ready, s.end[origin])
            elif s.arrival[tensor, here] >= 0:
                ready = max(ready, s.arrival[tensor, here])
            else:
                enqueue(s, waiting, tensor, s.end[origin])
                waiting += 1
        if t.via_host or t.has_cut_costs:
            length += _output_seconds(g, t, s, op)
    return length, ready, waiting


@inlined
def enqueue(s: State, slot: int, tensor: int, produced: float) -> None:
    """Add to the `slot` tensors that wait for a link. The earliest produced is sent first."""
    while slot and s.waiting_since[slot - 1] > produced:
        s.waiting[slot], s.waiting_since[slot] = s.waiting[slot - 1], s.waiting_since[slot - 1]
        slot -= 1
    s.waiting[slot], s.waiting_since[slot] = tensor, produced


@inlined
def _output_seconds(g: GraphArrays, t: Tables, s: State, op: int) -> float:
    """What an op's stage pays for those of its tensors that other stages read."""
    stage, seconds = s.stage_of[op], 0.0
    for i in range(g.output_ptr[op], g.output_ptr[op + 1]):
        tensor = g.outputs[i]
        for j in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
            if s.stage_of[g.readers[j]] != stage:
                seconds += t.cut_seconds[tensor]
                seconds += copy_out_seconds(g, t, tensor, s.stage_device[stage])
                break
    return seconds


@inlined
def _transfer(g: GraphArrays, t: Tables, s: State, tensor: int, target: int, latency: float) -> float:
    """Take the link, and return when the tensor arrives."""
    origin = s.stage_of[g.producer[tensor]]
    source = s.stage_device[origin]
    seconds = transfer_seconds(g, t, tensor, source, target)
    ready = latency if t.sequential else s.end[origin]
    arrival = s.arrival[tensor, target] = send(t, s.link_free, (source, target), ready, seconds)
    s.link_busy[source, target] += seconds
    return arrival
