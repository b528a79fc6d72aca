"""What lies ahead of each op, read from the graph and from the last sweep, which ran the other way."""

import numpy as np

from placement.envs.gym.construct.state import Sweep
from placement.envs.simulator.growing.state import NONE, SEQUENTIAL
from placement.envs.simulator.growing.timing import crossing_seconds
from placement.graphs.support.loops import inlined

# Sweep.ahead[op, device] holds the time from the op's end to the end of the graph if the rest of its chain
# may move (LOOSE) or stays where it was (ANCHORED), and the first of these from its start (THROUGH). A sweep
# leaves in THROUGH when the device was free for the op, which the next sweep takes as a floor.
LOOSE, ANCHORED, THROUGH = range(3)
FADING = 0.85


@inlined
def look_ahead(s: Sweep, opening: bool) -> None:
    """With no earlier sweep, this is the optimistic cost table of Arabnejad and Barbosa's PEFT."""
    count, way = len(s.ops), s.grown.way
    timed = s.grown.regime < SEQUENTIAL  # otherwise costs add up, and when things happen says nothing
    for step in range(count):
        number = step if way.backward else count - 1 - step
        op = s.ops[number]
        op.before = NONE if opening else s.grown.placement[number]
        op.tail = s.grown.ops[number].finish if timed else 0.0
        op.rank = op.far_rank = op.transfer_out = op.transfer_in = op.released = op.lead_time = 0.0
        op.join = op.lead = op.home = op.first_home = NONE
        op.inputs = op.continues = op.is_taken = 0
        for device in range(len(s.devices)):
            s.ahead[number, device, LOOSE] = s.ahead[number, device, ANCHORED] = 0.0
        in_chain = False
        for edge in range(way.edge_ptr[number], way.edge_ptr[number + 1]):
            target, tensor = way.edges[edge, 0], way.edges[edge, 1]
            after, transfer = s.ops[target], s.costs.transfer[tensor]
            in_chain = after.continues = way.degrees[number, 1] == 1 and way.degrees[target, 0] == 1
            after.transfer_in, op.transfer_out = (
                max(after.transfer_in, transfer),
                max(op.transfer_out, transfer),
            )
            op.far_rank = max(op.far_rank, after.far_rank + transfer)
            if after.rank >= op.rank:
                op.rank, op.join = after.rank, target
            if opening and s.grown.regime == SEQUENTIAL:
                _add_share(s, number, target, tensor)
            else:
                _add_paths(s, number, target, tensor, opening or in_chain, timed)
        _add_own_time(s, number, in_chain, opening, timed)


@inlined
def _add_share(s: Sweep, number: int, target: int, tensor: int) -> None:
    """Where costs add up, an op's time is shared among its inputs, and a transfer among its readers."""
    way, best = s.grown.way, s.ops[target].best
    edges = way.blockers[target]
    readers = s.grown.g.reader_ptr[tensor + 1] - s.grown.g.reader_ptr[tensor]
    for device in range(len(s.devices)):
        away = crossing_seconds(s.grown, tensor, device, best) / readers
        s.ahead[number, device, LOOSE] += min(
            s.ahead[target, device, THROUGH] / edges, s.ahead[target, best, THROUGH] / edges + away
        )
        s.ahead[number, device, ANCHORED] = s.ahead[number, device, LOOSE]


@inlined
def _add_paths(s: Sweep, number: int, target: int, tensor: int, may_move: bool, timed: bool) -> None:
    after = s.ops[target]
    for device in range(len(s.devices)):
        loose = anchored = 0.0
        if may_move:
            away = crossing_seconds(s.grown, tensor, device, after.best)
            loose = anchored = min(
                s.ahead[target, device, THROUGH], s.ahead[target, after.best, THROUGH] + away
            )
        if after.before != NONE:
            anchored = after.tail + crossing_seconds(s.grown, tensor, device, after.before)
            loose = loose if may_move else anchored
        if timed or may_move:
            s.ahead[number, device, LOOSE] = max(s.ahead[number, device, LOOSE], loose)
            s.ahead[number, device, ANCHORED] = max(s.ahead[number, device, ANCHORED], anchored)
        else:
            s.ahead[number, device, LOOSE] += loose
            s.ahead[number, device, ANCHORED] += anchored


@inlined
def _add_own_time(s: Sweep, number: int, in_chain: bool, opening: bool, timed: bool) -> None:
    op, fastest = s.ops[number], s.costs.fastest[number]
    op.rank += fastest
    op.far_rank += fastest
    op.rest = op.near_rest = fastest
    op.cut = op.transfer_out
    if in_chain:
        after = s.ops[op.join]
        op.rest += after.rest
        op.near_rest += FADING * after.near_rest
        op.cut, op.join = min(op.cut, after.cut), after.join
    if opening:
        op.tail = op.rank
    least = np.inf
    for device in range(len(s.devices)):
        floor = s.ahead[number, device, THROUGH] if timed and not opening else 0.0
        through = max(floor, s.ahead[number, device, LOOSE]) + s.costs.with_inputs[number, device]
        s.ahead[number, device, THROUGH] = through
        if through < least:
            least, op.best = through, device
