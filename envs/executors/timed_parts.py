"""Op times for a device whose counters cannot be trusted: parts of the model are compiled and timed."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from placement.envs.executors.cores import pinned
from placement.envs.executors.values import is_array, our_errors, random_array
from placement.envs.measure.timer import time_interleaved
from placement.envs.problem.cluster import Device
from placement.graphs.formats.pieces import Piece, cut
from placement.graphs.graph import Graph
from placement.graphs.support import progress
from placement.graphs.support.errors import PlacementError

StageCompiler = Callable[[Graph, Piece, Device, None], Any]

MAX_PARTS = 24
COMPILE_SECONDS = 600.0  # for all parts; a slow compiler gets fewer and larger ones
SECONDS_A_PART = 0.02
FLOPS_PER_BYTE = 2.0  # weighs an op's memory traffic against its arithmetic
LAUNCH_BYTES = 2**18  # a launch costs about as much as copying this
LEAST_SHARE = 0.1  # of a part's time, however much of it is put down to the cuts around it


def estimated_work(graph: Graph) -> np.ndarray:
    """(ops,) above 0. It divides one measured time among the ops behind it."""
    return np.array([op.flops or 0.0 for op in graph.ops]) + FLOPS_PER_BYTE * graph.arrays.op_output_bytes + 1


def feed(graph: Graph, piece: Piece, values: dict[str, Any]) -> None:
    """Make up the inputs that nothing has computed, because the device cannot run their makers."""
    rng = np.random.default_rng(0)
    values |= {name: random_array(graph.tensors[name], rng) for name in piece.inputs if name not in values}


def time_parts(
    graph: Graph,
    ops: Sequence[int],
    device: Device,
    compile_stage: StageCompiler,
    values: dict[str, Any],
    whole_seconds: float,
) -> np.ndarray:
    """(len(ops),) seconds above 0. `ops` are positions in order, which take `whole_seconds` together."""
    work = estimated_work(graph)[list(ops)]
    parts = list(_timed_parts(graph, ops, work, partial(_time, graph, device, compile_stage, values)))
    ends, seconds, copied = (np.array(column) for column in zip(*parts, strict=True))
    # Each part pays a launch and copies its tensors to the host, which inside the whole it does not.
    overheads = max(0.0, seconds.sum() - whole_seconds) * copied / copied.sum()
    seconds = np.maximum(seconds - overheads, LEAST_SHARE * seconds)
    shares = [part / part.sum() for part in np.split(work, ends[:-1])]
    return np.concatenate([share * taken for share, taken in zip(shares, seconds, strict=True)])


def _timed_parts(
    graph: Graph, ops: Sequence[int], work: np.ndarray, time_piece: Callable[[Piece], float]
) -> Iterator[tuple[int, float, int]]:
    """Each part's end, seconds and copied bytes. One that cannot run alone grows until it can."""
    # Parts are sized half by work and half by number of ops. By work alone, the many light ops, whose
    # estimates are the worst, would share one part.
    reached = np.cumsum(work / work.sum() + 1 / len(ops))
    ends = _possible_ends(graph, ops)
    start = end = attempts = 0
    started = time.monotonic()
    while end < len(ops):
        left, spent = MAX_PARTS - attempts, time.monotonic() - started
        if attempts:
            left = max(1, min(left, int((COMPILE_SECONDS - spent) * attempts / max(spent, 1e-9))))
        done = reached[end - 1] if end else 0.0
        wanted = (
            np.searchsorted(reached, done + (reached[-1] - done) / left, "right") if left > 1 else len(ops)
        )
        end = ends[np.searchsorted(ends, max(wanted, end + 1))]
        attempts += 1
        progress.report(f"timing the model in parts: {start} of {len(ops)} ops")
        try:
            piece = cut(graph, [graph.ops[position].name for position in ops[start:end]])
            seconds = time_piece(piece)
        except PlacementError:
            if end < len(ops):
                continue
            raise
        yield (
            end,
            seconds,
            LAUNCH_BYTES + sum(graph.tensors[x].nbytes for x in (*piece.inputs, *piece.outputs)),
        )
        start = end


def _possible_ends(graph: Graph, ops: Sequence[int]) -> list[int]:
    """No cut parts a group, or crosses a tensor that runtimes cannot pass."""
    last_use: dict[object, int] = {}
    ties = []
    for index, position in enumerate(ops):
        op = graph.ops[position]
        opaque = [name for name in (*op.inputs, *op.outputs) if not is_array(graph.tensors[name])]
        ties.append([*opaque, *([("group", op.group)] if op.group else [])])
        last_use |= dict.fromkeys(ties[-1], index)
    open_until = np.maximum.accumulate([max(map(last_use.__getitem__, tied), default=0) for tied in ties])
    return [index + 1 for index, until in enumerate(open_until) if until <= index]


def _time(
    graph: Graph, device: Device, compile_stage: StageCompiler, values: dict[str, Any], piece: Piece
) -> float:
    feed(graph, piece, values)
    call = compile_stage(graph, piece, device, None).new_call()
    with pinned(device), our_errors():
        return time_interleaved([partial(call, values)], SECONDS_A_PART, min_rounds=3)[0].seconds
