"""How much memory a plan needs on each device."""

from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import bytes_over, claim_resident_bytes, queued_bytes
from placement.envs.simulator.state import State
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import compiled, fill, inlined


@compiled
def measure_memory(g: GraphArrays, t: Tables, s: State) -> float:
    """Fill `resident`, `queued`, `live` and `peak` of `s`, and return the bytes by which devices are over."""
    _add_weights(g, s)
    _mark_lifetimes(g, t, s)
    _add_live_tensors(s)
    excess = 0.0
    for here in range(len(s.peak)):
        excess += bytes_over(t, here, s.resident[here], s.peak[here])
        s.peak[here] += s.resident[here]
    return excess


@inlined
def _add_weights(g: GraphArrays, s: State) -> None:
    fill(s.holder, -1)
    fill(s.resident, 0.0)
    for op in range(len(s.ops)):
        here = s.stage_device[s.stage_of[op]]
        s.resident[here] += claim_resident_bytes(g, s.holder[here], op, here)


@inlined
def _mark_lifetimes(g: GraphArrays, t: Tables, s: State) -> None:
    """On each device a tensor lives over one span of positions: from `live` there, until `released`."""
    for position in range(len(s.ops)):
        s.position[s.ops[position]] = position
        s.live[position] = s.released[position] = 0.0
    lanes = _count_lanes(t, s) if t.pipelines else 1
    fill(s.first_held, -1)
    fill(s.queued, 0.0)
    for tensor in range(len(g.producer)):
        if g.tensor_bytes[tensor] == 0:
            continue
        _find_spans(g, s, tensor)
        size = g.tensor_bytes[tensor]
        queued = queued_bytes(t, lanes, size) if lanes > 1 and _crosses_a_border(g, s, tensor) else 0.0
        if g.producer[tensor] >= 0:
            _book_span(s, g.producer[tensor], size, queued)
        for i in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
            _book_span(s, g.readers[i], size, queued)


@inlined
def _count_lanes(t: Tables, s: State) -> int:
    """Those that the plan uses."""
    fill(s.held, 0.0)
    lanes = 0
    for stage in range(s.stage_of[s.ops[len(s.ops) - 1]] + 1):
        lane = t.lane[s.stage_device[stage]]
        lanes += s.held[lane] == 0
        s.held[lane] = 1.0
    return lanes


@inlined
def _crosses_a_border(g: GraphArrays, s: State, tensor: int) -> bool:
    maker = g.producer[tensor]
    crosses = maker < 0 or g.is_output[tensor]
    for i in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
        crosses = crosses or s.stage_of[g.readers[i]] != s.stage_of[maker]
    return crosses


@inlined
def _find_spans(g: GraphArrays, s: State, tensor: int) -> None:
    first, last, maker = s.first_held, s.last_held, g.producer[tensor]
    home, leaves = -1, g.is_output[tensor]
    if maker >= 0:
        home = s.stage_device[s.stage_of[maker]]
        first[home] = last[home] = s.position[maker]
    for i in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
        stage = s.stage_of[g.readers[i]]
        here = s.stage_device[stage]
        if here != home:
            leaves = True
            if first[here] < 0:
                first[here] = last[here] = s.stage_ptr[stage]
            first[here] = min(first[here], s.stage_ptr[stage])
        last[here] = max(last[here], s.position[g.readers[i]])
    if maker >= 0 and leaves:
        last[home] = max(last[home], s.stage_ptr[s.stage_of[maker] + 1] - 1)


@inlined
def _book_span(s: State, op: int, size: float, queued: float) -> None:
    """Book the span on an op's device, unless that is done."""
    here = s.stage_device[s.stage_of[op]]
    if s.first_held[here] >= 0:
        s.live[s.first_held[here]] += size
        s.released[s.last_held[here]] += size
        s.queued[here] += queued
        s.first_held[here] = -1


@inlined
def _add_live_tensors(s: State) -> None:
    for here in range(len(s.held)):
        s.held[here], s.peak[here] = s.queued[here], 0.0
    for position in range(len(s.ops)):
        here = s.stage_device[s.stage_of[s.ops[position]]]
        s.live[position] += s.held[here]
        s.held[here] = s.live[position] - s.released[position]
        s.peak[here] = max(s.peak[here], s.live[position])
