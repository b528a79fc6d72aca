"""How much memory a plan needs on each device."""

from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import bytes_over, claim_resident_bytes
from placement.envs.simulator.state import State
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import compiled, fill, inlined


@compiled
def measure_memory(g: GraphArrays, t: Tables, s: State) -> float:
    """Fill `resident`, `live` and `peak` of `s`, and return the bytes by which devices are over."""
    _add_weights(g, s)
    _mark_lifetimes(g, s)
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
def _mark_lifetimes(g: GraphArrays, s: State) -> None:
    """On each device a tensor lives over one span of positions: from `live` there, until `released`."""
    for position in range(len(s.ops)):
        s.position[s.ops[position]] = position
        s.live[position] = s.released[position] = 0.0
    fill(s.first_held, -1)
    for tensor in range(len(g.producer)):
        if g.tensor_bytes[tensor] == 0:
            continue
        _find_spans(g, s, tensor)
        if g.producer[tensor] >= 0:
            _book_span(s, g.producer[tensor], g.tensor_bytes[tensor])
        for i in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
            _book_span(s, g.readers[i], g.tensor_bytes[tensor])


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
def _book_span(s: State, op: int, size: float) -> None:
    """Book the span on an op's device, unless that is done."""
    here = s.stage_device[s.stage_of[op]]
    if s.first_held[here] >= 0:
        s.live[s.first_held[here]] += size
        s.released[s.last_held[here]] += size
        s.first_held[here] = -1


@inlined
def _add_live_tensors(s: State) -> None:
    fill(s.held, 0.0)
    fill(s.peak, 0.0)
    for position in range(len(s.ops)):
        here = s.stage_device[s.stage_of[s.ops[position]]]
        s.live[position] += s.held[here]
        s.held[here] = s.live[position] - s.released[position]
        s.peak[here] = max(s.peak[here], s.live[position])
