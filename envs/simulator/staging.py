"""From a device for each op, and an order of the ops, to stages."""

import numpy as np

from placement.envs.problem.tables import Tables
from placement.envs.simulator.state import State
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import compiled, fill, inlined

CLOSED = -1


@compiled
def make_stages(g: GraphArrays, t: Tables, s: State, device: np.ndarray, order: np.ndarray) -> int:
    """Fill the plan of `s`, and return the number of stages."""
    count = -1
    if t.has_one_stage_devices:
        count = _one_stage_each(g, t, s, device, order)
    if count < 0:
        if t.prefers_few_cuts:
            count = _fewest_cuts(g, t, s, device, order)
        else:
            count = _keep_overlap(g, t, s, device, order)
    sort_by_stage(s, device, order, count)
    return count


@inlined
def sort_by_stage(s: State, device: np.ndarray, order: np.ndarray, count: int) -> None:
    """Fill the rest of the plan from `s.stage_of`."""
    for stage in range(count + 1):
        s.stage_ptr[stage] = 0
    for op in order:
        s.stage_ptr[s.stage_of[op] + 1] += 1
        s.stage_device[s.stage_of[op]] = device[op]
    cursor = s.by_op[0]
    for stage in range(count):
        cursor[stage] = s.stage_ptr[stage]
        s.stage_ptr[stage + 1] += s.stage_ptr[stage]
    for op in order:
        s.ops[cursor[s.stage_of[op]]] = op
        cursor[s.stage_of[op]] += 1


@inlined
def _keep_overlap(g: GraphArrays, t: Tables, s: State, device: np.ndarray, order: np.ndarray) -> int:
    """Cut before an op that needs a new remote input, and after one that has a remote reader."""
    current = s.by_device[0]
    fill(current, CLOSED)
    fill(s.was_sent, False)
    count = 0
    for op in order:
        here = device[op]
        for i in range(g.input_ptr[op], g.input_ptr[op + 1]):
            tensor = g.inputs[i]
            maker = g.producer[tensor]
            if maker >= 0 and device[maker] != here and not s.was_sent[tensor, here]:
                s.was_sent[tensor, here] = True
                current[here] = CLOSED
        if current[here] == CLOSED or t.parallel[here]:
            current[here] = count
            count += 1
            for i in range(t.rival_ptr[here], t.rival_ptr[here + 1]):
                current[t.rivals[i]] = CLOSED
        s.stage_of[op] = current[here]
        for i in range(g.child_ptr[op], g.child_ptr[op + 1]):
            if device[g.children[i]] != here:
                current[here] = CLOSED
    return count


@inlined
def _fewest_cuts(g: GraphArrays, t: Tables, s: State, device: np.ndarray, order: np.ndarray) -> int:
    """A stage grows until another device reads from it. Stages run in the order in which they close."""
    current, turn = s.by_device[0], s.by_op[0]
    fill(current, CLOSED)
    opened = closed = 0
    for op in order:
        here = device[op]
        for i in range(g.parent_ptr[op], g.parent_ptr[op + 1]):
            there = device[g.parents[i]]
            if there != here and current[there] == s.stage_of[g.parents[i]]:
                turn[current[there]] = closed
                current[there] = CLOSED
                closed += 1
        if current[here] == CLOSED:
            current[here] = opened
            opened += 1
        s.stage_of[op] = current[here]
        if t.parallel[here]:
            turn[current[here]] = closed
            current[here] = CLOSED
            closed += 1
    for stage in current:
        if stage != CLOSED:
            turn[stage] = closed
            closed += 1
    for op in order:
        s.stage_of[op] = turn[s.stage_of[op]]
    return closed


@inlined
def _one_stage_each(g: GraphArrays, t: Tables, s: State, device: np.ndarray, order: np.ndarray) -> int:
    """A device capped at one stage runs all its ops as one.

    Returns -1 if such stages form a cycle, or if another device would have more stages than its own cap.
    """
    units = _form_units(g, t, s, device, order)
    for here in range(len(t.max_stages)):
        if s.by_device[2, here] > t.max_stages[here]:
            return -1
    return units if _number_units(g, s, order) == units else -1


@inlined
def _form_units(g: GraphArrays, t: Tables, s: State, device: np.ndarray, order: np.ndarray) -> int:
    """Link the ops of each future stage, and count the edges into it at its first op.

    On a device with no cap of one, it is a run of consecutive ops that no other device feeds or reads midway.
    """
    unit, blockers, next_member = s.by_op[0], s.by_op[1], s.by_op[3]
    leader, latest, stages = s.by_device[0], s.by_device[1], s.by_device[2]
    fill(leader, CLOSED)
    fill(stages, 0)
    units = 0
    previous = -1
    for op in order:
        here = device[op]
        joins = t.max_stages[here] == 1 or (here == previous and not t.parallel[here])
        for i in range(g.parent_ptr[op], g.parent_ptr[op + 1]):
            if t.max_stages[here] != 1 and device[g.parents[i]] != here:
                joins = False
        if joins and leader[here] != CLOSED:
            next_member[latest[here]] = op
        else:
            leader[here] = op
            blockers[op] = 0
            units += 1
            stages[here] += 1
        unit[op], latest[here], next_member[op], previous = leader[here], op, -1, here
        for i in range(g.parent_ptr[op], g.parent_ptr[op + 1]):
            if unit[g.parents[i]] != unit[op]:
                blockers[unit[op]] += 1
        for i in range(g.child_ptr[op], g.child_ptr[op + 1]):
            if device[g.children[i]] != here:
                previous = -1
    return units


@inlined
def _number_units(g: GraphArrays, s: State, order: np.ndarray) -> int:
    """Number them in topological order, and return how many that reached."""
    unit, blockers, queue, next_member = s.by_op[0], s.by_op[1], s.by_op[2], s.by_op[3]
    queued = 0
    for op in order:
        if unit[op] == op and blockers[op] == 0:
            queue[queued] = op
            queued += 1
    stage = 0
    while stage < queued:
        op = queue[stage]
        while op >= 0:
            s.stage_of[op] = stage
            for i in range(g.child_ptr[op], g.child_ptr[op + 1]):
                other = unit[g.children[i]]
                if other != unit[op]:
                    blockers[other] -= 1
                    if blockers[other] == 0:
                        queue[queued] = other
                        queued += 1
            op = next_member[op]
        stage += 1
    return stage
