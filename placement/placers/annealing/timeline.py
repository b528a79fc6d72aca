"""Latency over links, updated in time that follows the size of a move and not of the graph.

The schedule is a longest path. Checkpoints along the order keep its two halves: when each device and link
becomes free (heads), and how long the rest takes from then (tails). A move is simulated from the checkpoint
before it to the one after it, and joined to the tails there. Both halves are refreshed only when read.

This equals the simulator, except that a cut is charged only for tensors that leave their device, that a
checkpoint remembers a limited number of later transfers, and that an op's transfers keep their order until
a move touches it. So results are always scored again.
"""

from typing import Any

import numpy as np

from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import send, stage_start, transfer_seconds
from placement.envs.simulator.state import private_zeros
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import inlined
from placement.graphs.support.structs import Struct
from placement.placers.annealing.moves import END, FIRST, MOVED, Solution

MAX_DEVICES = 62  # open stages are bits of an integer
PENDING_KEPT = 64
# The slots of Timeline.counters: heads are valid up to one checkpoint, and tails from another.
# WORK counts the ops and edges visited, as a clock that gives the same reading on every run.
HEADS_TO, TAILS_FROM, WORK = range(3)


class Durations(Struct):
    """What each op takes, and the transfers that it asks for. These stand at its part of `g.inputs`."""

    length: np.ndarray  # (ops,) with launch and cuts
    busy: np.ndarray  # (ops,) its length and its transfers'
    transfers: np.ndarray  # (ops,) how many
    sender: np.ndarray  # an op
    link: np.ndarray  # a resource
    seconds: np.ndarray
    open_stages: np.ndarray  # (checkpoints,) a bit for each device


class Timeline(Struct):
    """A resource is a device or a link."""

    stride: int  # ops from one checkpoint to the next
    has_stage_costs: bool
    kept: Durations
    tried: Durations  # valid over the span of the move on trial
    start: np.ndarray  # (ops,) valid only after a trial of the whole order
    finish: np.ndarray  # (ops,)
    old_finish: np.ndarray  # what a trial replaced, by position
    heads: np.ndarray  # (checkpoints, resources)
    tails: np.ndarray
    after: np.ndarray  # (ops,) the longest path from the op's finish through a transfer, while tails grow
    pending_count: np.ndarray  # (checkpoints,) ops before it that send a tensor after it
    pending_op: np.ndarray  # (checkpoints, PENDING_KEPT)
    pending_tail: np.ndarray  # that op's `after`
    senders: np.ndarray  # the ops whose `after` is set
    free: np.ndarray  # (resources,)
    counters: np.ndarray


def new_timeline(g: GraphArrays, t: Tables) -> Timeline:
    ops, devices = t.seconds.shape
    resources = devices + devices**2
    stride = max(6, resources // 6)
    checkpoints = -(-ops // stride) + 1

    def durations() -> Durations:
        return Durations(
            length=private_zeros(ops),
            busy=private_zeros(ops),
            transfers=private_zeros(ops, np.int32),
            sender=private_zeros(len(g.inputs), np.int32),
            link=private_zeros(len(g.inputs), np.int32),
            seconds=private_zeros(len(g.inputs)),
            open_stages=private_zeros(checkpoints, np.int64),
        )

    return Timeline(
        stride=stride,
        has_stage_costs=bool(t.launch.any() or t.has_cut_costs),
        kept=durations(),
        tried=durations(),
        start=private_zeros(ops),
        finish=private_zeros(ops),
        old_finish=private_zeros(ops),
        heads=private_zeros((checkpoints, resources)),
        tails=private_zeros((checkpoints, resources)),
        after=private_zeros(ops),
        pending_count=private_zeros(checkpoints, np.int32),
        pending_op=private_zeros((checkpoints, PENDING_KEPT), np.int32),
        pending_tail=private_zeros((checkpoints, PENDING_KEPT)),
        senders=private_zeros(PENDING_KEPT + len(g.inputs) + 1, np.int32),
        free=private_zeros(resources),
        counters=private_zeros(3, np.int64),
    )


@inlined
def _is_first_reader(g: GraphArrays, x: Solution, line: Timeline, tensor: int, op: int) -> bool:
    """Whether no earlier op on the op's device reads the tensor."""
    for i in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
        if (x.device[g.readers[i]] == x.device[op]) & (x.position[g.readers[i]] < x.position[op]):
            line.counters[WORK] += (i - g.reader_ptr[tensor]) // 4
            return False
    line.counters[WORK] += (g.reader_ptr[tensor + 1] - g.reader_ptr[tensor]) // 4
    return True


@inlined
def _list_transfers(g: GraphArrays, t: Tables, x: Solution, line: Timeline, d: Durations, op: int) -> float:
    """Those that the op asks for, earliest produced first. Returns their total seconds."""
    here, first, count, total = x.device[op], g.input_ptr[op], 0, 0.0
    for i in range(first, g.input_ptr[op + 1]):
        tensor = g.inputs[i]
        maker = g.producer[tensor]
        if maker < 0 or x.device[maker] == here or not _is_first_reader(g, x, line, tensor, op):
            continue
        slot = first + count
        while slot > first and x.position[d.sender[slot - 1]] > x.position[maker]:
            d.sender[slot], d.link[slot] = d.sender[slot - 1], d.link[slot - 1]
            d.seconds[slot] = d.seconds[slot - 1]
            slot -= 1
        d.sender[slot], d.link[slot] = maker, len(t.launch) * (1 + x.device[maker]) + here
        d.seconds[slot] = transfer_seconds(g, t, tensor, x.device[maker], here)
        count, total = count + 1, total + d.seconds[slot]
    d.transfers[op] = count
    return total


@inlined
def _charge_stage(g: GraphArrays, t: Tables, x: Solution, d: Durations, op: int, open_stages: int) -> int:
    """Add the launch and the cuts that an op pays to its length. Returns the stages then open."""
    here = x.device[op]
    if d.transfers[op] or not open_stages >> here & 1:
        d.length[op] += t.launch[here]
    open_stages |= 1 << here
    for i in range(t.rival_ptr[here], t.rival_ptr[here + 1]):
        open_stages &= ~(1 << t.rivals[i])
    for i in range(g.output_ptr[op], g.output_ptr[op + 1]):
        for j in range(g.reader_ptr[g.outputs[i]], g.reader_ptr[g.outputs[i] + 1]):
            if x.device[g.readers[j]] != here:
                d.length[op] += t.cut_seconds[g.outputs[i]]
                open_stages &= ~(1 << here)
                break
    return open_stages


@inlined
def _run_op(g: GraphArrays, t: Tables, line: Timeline, d: Durations, op: int, here: int) -> None:
    ready = 0.0
    for slot in range(g.input_ptr[op], g.input_ptr[op] + d.transfers[op]):
        ready = max(ready, send(t, line.free, d.link[slot], line.finish[d.sender[slot]], d.seconds[slot]))
    start = line.start[op] = stage_start(t, line.free, here, ready)
    line.free[here] = line.finish[op] = start + d.length[op]


@inlined
def _simulate(
    g: GraphArrays, t: Tables, x: Solution, line: Timeline, point: int, last: int
) -> tuple[int, float]:
    """Fill `line.tried` from one checkpoint to another, or on until the same stages are open as before.

    Returns the checkpoint reached, and the growth in the time that devices and links are busy.
    """
    d, open_stages, growth = line.tried, line.kept.open_stages[point], 0.0
    for i in range(len(line.free)):
        line.free[i] = line.heads[point, i]
    while point < last or (point + 1 < len(line.heads) and open_stages != line.kept.open_stages[point]):
        for at in range(point * line.stride, min((point + 1) * line.stride, len(x.order))):
            op = x.order[at]
            sending = _list_transfers(g, t, x, line, d, op)
            d.length[op] = t.seconds[op, x.device[op]]
            if line.has_stage_costs:
                open_stages = _charge_stage(g, t, x, d, op, open_stages)
            d.busy[op], line.old_finish[at] = d.length[op] + sending, line.finish[op]
            growth += d.busy[op] - line.kept.busy[op]
            _run_op(g, t, line, d, op, x.device[op])
            line.counters[WORK] += 1 + g.input_ptr[op + 1] - g.input_ptr[op]
        point += 1
        d.open_stages[point] = open_stages
    return point, growth


@inlined
def _extend_heads(g: GraphArrays, t: Tables, x: Solution, line: Timeline, to: int) -> None:
    for point in range(line.counters[HEADS_TO], to):
        for i in range(len(line.free)):
            line.free[i] = line.heads[point, i]
        for at in range(point * line.stride, min((point + 1) * line.stride, len(x.order))):
            _run_op(g, t, line, line.kept, x.order[at], x.device[x.order[at]])
        for i in range(len(line.free)):
            line.heads[point + 1, i] = line.free[i]
        line.counters[HEADS_TO] = point + 1
        line.counters[WORK] += line.stride


@inlined
def _extend_tails(g: GraphArrays, t: Tables, x: Solution, line: Timeline, to: int) -> None:
    for point in range(line.counters[TAILS_FROM] - 1, to - 1, -1):
        for i in range(len(line.free)):
            line.tails[point, i] = line.tails[point + 1, i]
        senders: Any = np.int64(line.pending_count[point + 1])
        for i in range(senders):
            line.senders[i] = line.pending_op[point + 1, i]
            line.after[line.senders[i]] = line.pending_tail[point + 1, i]
        for at in range(min((point + 1) * line.stride, len(x.order)) - 1, point * line.stride - 1, -1):
            senders = _run_op_backwards(g, t, line, point, x.order[at], x.device[x.order[at]], senders)
        _keep_pending(x, line, point, senders)
        line.counters[TAILS_FROM] = point
        line.counters[WORK] += line.stride + senders


@inlined
def _run_op_backwards(
    g: GraphArrays, t: Tables, line: Timeline, point: int, op: int, here: int, senders: int
) -> int:
    """Add an op to a checkpoint's tails, with time reversed. Returns the new length of `line.senders`."""
    d, tails = line.kept, line.tails
    rest = tails[point, here] = max(tails[point, here], line.after[op]) + d.length[op]
    if len(t.rivals):
        for i in range(t.rival_ptr[here], t.rival_ptr[here + 1]):
            tails[point, t.rivals[i]] = max(tails[point, t.rivals[i]], rest)
    for slot in range(g.input_ptr[op] + d.transfers[op] - 1, g.input_ptr[op] - 1, -1):
        sender, through = d.sender[slot], send(t, tails, (point, d.link[slot]), rest, d.seconds[slot])
        line.senders[senders] = sender
        senders += line.after[sender] == 0
        line.after[sender] = max(line.after[sender], through)
    return senders


@inlined
def _keep_pending(x: Solution, line: Timeline, point: int, senders: int) -> None:
    """Record the senders that stand before a checkpoint, the longest tails if there are too many."""
    count = 0
    for i in range(senders):
        op, slot = line.senders[i], count
        tail, line.after[op] = line.after[op], 0.0
        if x.position[op] >= point * line.stride:
            continue
        if count == PENDING_KEPT:
            slot = 0
            for other in range(PENDING_KEPT):
                slot = other if line.pending_tail[point, other] < line.pending_tail[point, slot] else slot
            line.counters[WORK] += PENDING_KEPT // 8
        if count < PENDING_KEPT or tail > line.pending_tail[point, slot]:
            line.pending_op[point, slot], line.pending_tail[point, slot] = op, tail
        count = min(count + 1, PENDING_KEPT)
    line.pending_count[point] = count


@inlined
def span_of_move(g: GraphArrays, x: Solution, line: Timeline) -> tuple[int, int]:
    """The positions whose stages or transfers the last move may change."""
    first, end = (x.counters[FIRST], x.counters[END]) if x.counters[END] else (len(x.order), 0)
    line.counters[WORK] += 10 + 2 * x.counters[MOVED] + max(0, end - first)
    for i in range(x.counters[MOVED]):
        op = x.moved[i]
        first, end = min(first, np.int64(x.position[op])), max(end, x.position[op] + 1)
        for j in range(g.child_ptr[op], g.child_ptr[op + 1]):
            end = max(end, x.position[g.children[j]] + 1)
        for j in range(g.input_ptr[op], g.input_ptr[op + 1]):
            tensor = g.inputs[j]
            maker = g.producer[tensor]
            if maker < 0:
                continue
            if line.has_stage_costs:
                first = min(first, np.int64(x.position[maker]))
            line.counters[WORK] += (g.reader_ptr[tensor + 1] - g.reader_ptr[tensor]) // 4
            for k in range(g.reader_ptr[tensor], g.reader_ptr[tensor + 1]):
                there = x.device[g.readers[k]]  # another reader may take over the transfer, or give it up
                if there != x.device[maker] and (there == x.device[op] or there == x.came_from[i]):
                    end = max(end, x.position[g.readers[k]] + 1)
    return first, end


@inlined
def try_span(
    g: GraphArrays, t: Tables, x: Solution, line: Timeline, first: int, last: int
) -> tuple[int, float, float]:
    """Simulate a move that lies between two checkpoints. Then call `keep_span` or `drop_span`.

    Returns the checkpoint reached, the latency, and the growth in busy time.
    """
    _extend_heads(g, t, x, line, first)
    last, growth = _simulate(g, t, x, line, first, last)
    _extend_tails(g, t, x, line, last)
    latency = 0.0
    for i in range(len(line.free)):
        latency = max(latency, line.free[i] + line.tails[last, i])
    for i in range(line.pending_count[last]):
        latency = max(latency, line.finish[line.pending_op[last, i]] + line.pending_tail[last, i])
    return last, latency, growth


@inlined
def keep_span(g: GraphArrays, x: Solution, line: Timeline, first: int, last: int) -> None:
    kept, tried = line.kept, line.tried
    line.counters[HEADS_TO], line.counters[TAILS_FROM] = first, last
    for point in range(first + 1, last + 1):
        kept.open_stages[point] = tried.open_stages[point]
    for at in range(first * line.stride, min(last * line.stride, len(x.order))):
        op = x.order[at]
        kept.length[op], kept.busy[op], kept.transfers[op] = (
            tried.length[op],
            tried.busy[op],
            tried.transfers[op],
        )
        for slot in range(g.input_ptr[op], g.input_ptr[op] + tried.transfers[op]):
            kept.sender[slot], kept.link[slot] = tried.sender[slot], tried.link[slot]
            kept.seconds[slot] = tried.seconds[slot]


@inlined
def drop_span(x: Solution, line: Timeline, first: int, last: int) -> None:
    """The move is undone after this, not before."""
    for at in range(first * line.stride, min(last * line.stride, len(x.order))):
        line.finish[x.order[at]] = line.old_finish[at]
