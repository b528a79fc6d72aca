"""The arrays of a growing schedule. An op `needs` tensors and `gives` them in the direction of growth."""

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import Tables
from placement.graphs.arrays import GraphArrays, group_by, row_numbers, sum_rows
from placement.graphs.support.structs import Struct

NONE = -1
NEVER = -2  # a stage that is neither open nor NONE
# Overlap is latency over links or delays. Staged is any other latency with overlap: host copies, stage caps.
OVERLAP, STAGED, SEQUENTIAL, THROUGHPUT = range(4)
REGIMES = ("overlap", "staged", "sequential", "throughput")


def record(floats: str, integers: str = "") -> np.dtype:
    """A row whose fields read as attributes, compiled or not."""
    fields = [(name, kind) for names, kind in ((floats, "f8"), (integers, "i8")) for name in names.split()]
    if hidden := [name for name, _ in fields if hasattr(np.record, name)]:
        raise ValueError(f"in plain Python, NumPy's own attributes would hide the fields {hidden}")
    return np.dtype((np.record, fields), align=True)


OP = record("start finish priority", "placed_on stage blockers tie_break")
TENSOR = record(
    "",
    "sources stages users_left needers_left "
    "inside",  # the one stage that has touched it, NEVER before the first, or NONE if it crosses a border
)
COPY = record(  # a tensor on one device
    "ready",  # when it is there, or -1
    "given_in copied_in held",  # the last stage that gave it, and the last that copied it in
)
GROUP = record("state_bytes", "members only")
DEVICE = record(
    "free load stage_start "
    "outgoing "  # what its open stage must still copy out when it ends
    "resident live peak stage_peak "
    "border",  # bytes of the tensors that crossed a border of its stages, and are no longer live
    "stage stages "  # the open one or NONE, and how many it has had
    "committed",  # ops that pins and groups still send to it
)
OPTION = record(  # the op in hand on one device
    "start finish "
    "ready unqueued "  # when its inputs are there, and when they would be on idle links
    "transfer shared "  # seconds of new transfers, and the part that other readers would share
    "launches outgoing busy "  # launch costs, the stage's copies out, and the busiest sender or link
    "excess "  # bytes over the memory limit, plus BROKEN_CAP for each cap; inf if the device is forbidden
    "weights stage_peak fullness "  # new resident bytes, live bytes, and the share of the memory in use
    "waste",  # the share of a sender's room that is lost, because this ends its last stage
    "gap opens",
)
ARRIVAL = record("ready", "tensor source")
TOTALS = record("clock period", "placed waiting released arrivals stages closed fits")


class Direction(Struct):
    backward: bool
    need_ptr: np.ndarray  # op -> the tensors that it waits for
    needs: np.ndarray
    give_ptr: np.ndarray  # op -> the tensors that wait for it
    gives: np.ndarray
    edge_ptr: np.ndarray  # op -> (next op, tensor) pairs
    edges: np.ndarray
    blockers: np.ndarray  # (ops,) the edges into it
    degrees: np.ndarray  # (ops, 2) distinct ops before and after
    needers: np.ndarray  # (tensors,)
    users: np.ndarray  # (tensors,) needers and givers
    groups: np.ndarray  # (groups,) GROUP
    weight_ptr: np.ndarray  # group -> its distinct weights
    weights: np.ndarray


class Growing(Struct):
    g: GraphArrays
    t: Tables
    way: Direction
    regime: int
    has_limits: bool
    has_copies: bool  # whether ending a stage costs time
    totals: np.ndarray  # (1,)
    ops: np.ndarray
    tensors: np.ndarray
    devices: np.ndarray
    options: np.ndarray
    arrivals: np.ndarray  # what the op in hand waits for, the earliest first
    copies: np.ndarray  # (tensors, devices)
    sources: np.ndarray  # (tensors, devices) the devices that give it
    group_device: np.ndarray  # (groups,)
    has_weight: np.ndarray  # (weights, devices)
    stage_end: np.ndarray  # (ops,) by stage
    stage_turn: np.ndarray  # (ops,) by stage: the order in which they closed
    link_free: np.ndarray  # (devices + 1, devices); the last row is a trial copy of one column
    gaps: np.ndarray  # (devices, gaps kept, 2) idle spans that later ops may fill
    queue: np.ndarray  # (ops,) a heap of ready ops
    released: np.ndarray  # (ops,) those that the last step made ready
    placement: np.ndarray  # (ops,) the result
    order: np.ndarray  # (ops,) in the graph's own direction


def regime_of(t: Tables) -> int:
    if t.sequential:
        return SEQUENTIAL
    return THROUGHPUT if t.throughput else STAGED if t.prefers_few_cuts else OVERLAP


def is_capped(problem: Problem) -> bool:
    return any(device.max_stages for device in problem.cluster.devices)


def directions(problem: Problem) -> tuple[Direction, Direction]:
    """Forward, then backward. Schedules of one problem can share them."""
    g, t = problem.graph.arrays, problem.tables
    count = len(problem.graph)
    inside = g.producer[g.inputs] >= 0
    tensor, reader = g.inputs[inside], row_numbers(g.input_ptr)[inside]
    readers, makers = np.diff(g.reader_ptr).astype(np.int64), (g.producer >= 0).astype(np.int64)
    degrees = np.stack([np.diff(g.parent_ptr), np.diff(g.child_ptr)], axis=1)

    groups = np.zeros(len(t.member_ptr) - 1, GROUP)
    groups["state_bytes"] = sum_rows(t.member_ptr, g.state_bytes[t.members])
    groups["members"] = np.diff(t.member_ptr)
    choices = t.allowed[t.members[t.member_ptr[:-1]]]
    groups["only"] = np.where(choices.sum(axis=1) == 1, choices.argmax(axis=1), NONE)
    stride = np.int64(len(g.weight_bytes) + 1)
    used = np.unique(t.group[row_numbers(g.weight_ptr)] * stride + g.weights)
    shared = readers + makers, groups, *group_by(used // stride, used % stride, len(groups))

    def edges(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        pairs = np.stack([target, tensor], axis=1)
        return *group_by(source, pairs, count), np.bincount(target, minlength=count)

    reads, makes, maker = (g.input_ptr, g.inputs), (g.output_ptr, g.outputs), g.producer[tensor]
    return (
        Direction(False, *reads, *makes, *edges(maker, reader), degrees, readers, *shared),
        Direction(True, *makes, *reads, *edges(reader, maker), degrees[:, ::-1].copy(), makers, *shared),
    )


def new_growing(problem: Problem, way: Direction, *, gaps: int = 0, queues_links: bool = True) -> Growing:
    """With `gaps`, ops may fill that many idle spans of each device, which the memory count does not see.

    Without `queues_links`, a link carries any number of tensors at once, as HEFT assumes.
    """
    g, t = problem.graph.arrays, problem.tables
    (count, width), tensors, regime = t.seconds.shape, len(g.producer), regime_of(t)
    most_arrivals = np.maximum(np.diff(g.input_ptr), np.diff(g.output_ptr) * width).max()
    return Growing(
        g=g,
        t=t if queues_links else t._replace(queues_links=False),
        way=way,
        regime=regime,
        has_limits=t.has_memory_limit or is_capped(problem),
        has_copies=regime != OVERLAP and (t.via_host or t.has_cut_costs),
        totals=np.zeros(1, TOTALS),
        ops=np.zeros(count, OP),
        tensors=np.zeros(tensors, TENSOR),
        devices=np.zeros(width, DEVICE),
        options=np.zeros(width, OPTION),
        arrivals=np.zeros(most_arrivals, ARRIVAL),
        copies=np.zeros((tensors, width), COPY),
        sources=np.zeros((tensors, width), np.int32),
        group_device=np.zeros(len(way.groups), np.int32),
        has_weight=np.zeros((len(g.weight_bytes), width), np.bool_),
        stage_end=np.zeros(count),
        stage_turn=np.zeros(count, np.int32),
        link_free=np.zeros((width + 1, width)),
        gaps=np.zeros((width, gaps if regime == OVERLAP and not len(t.rivals) else 0, 2)),
        queue=np.zeros(count, np.int32),
        released=np.zeros(count, np.int32),
        placement=np.zeros(count, np.int32),
        order=np.zeros(count, np.int32),
    )
