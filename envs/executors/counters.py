"""From a runtime's counters, which time its fused kernels, to the times of the graph's ops."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from placement.envs.executors.timed_parts import StageCompiler, estimated_work, feed, time_parts
from placement.envs.executors.values import random_inputs
from placement.envs.measure.timer import rounds, time_calls
from placement.envs.problem.cluster import Device
from placement.graphs.formats.pieces import Piece, by_model, cut, whole
from placement.graphs.graph import Graph
from placement.graphs.support.errors import PlacementError

# Each kernel's ops and seconds, in the order in which they ran.
KernelTimes = list[tuple[Collection[str], float]]

MIN_BATCHES, MAX_BATCHES, PROFILE_SECONDS = 3, 7, 0.3
FUSED_SHARE = 0.1  # an op with less than this share of its kernel's largest is free while it stays fused
COUNTED_SHARES = (0.15, 4.0)  # counters are trusted if their sum is between these shares of a run's time
HEAVY_SHARE = 0.2  # an op is heavy if it has this share of the largest op's FLOPs
HEAVY_OPS_A_KERNEL = 4  # with more, the device reports the model as one block
SHORT_RUN_SECONDS = 5e-4  # such a run is mostly its launch, and its parts would show nothing else


class Counters(NamedTuple):
    """What a runtime says about one piece."""

    kernels: KernelTimes
    run_seconds: float  # by the clock
    elsewhere: Collection[str] = ()  # ops that it ran on another device than the one asked for


def time_pieces(
    graph: Graph,
    device: Device,
    read_counters: Callable[[Graph, Piece, Device, dict[str, Any]], Counters],
    compile_stage: StageCompiler,
    supported: np.ndarray | None = None,
) -> np.ndarray:
    """(ops,) seconds. `read_counters` runs a piece on the given values, and adds its outputs to them."""
    values = dict(graph.source.inputs or random_inputs(graph))
    runs_here = np.ones(len(graph), bool) if supported is None else supported.copy()
    kernels: KernelTimes = []
    parts = ([graph.ops[op].name for op in ops] for ops in _parts_that_fit(graph, device, runs_here))
    for model, names in (each for part in parts for each in by_model(graph, part)):
        piece = whole(model) if len(names) == len(model) else cut(model, names)
        ops = [graph.position[name] for name in names]
        feed(graph, piece, values)
        counters = read_counters(graph, piece, device, values)
        runs_here[[graph.position[name] for name in counters.elsewhere]] = False
        if not (ops := [op for op in ops if runs_here[op]]):
            continue
        if _can_be_trusted(counters, np.array([graph.ops[op].flops or 0.0 for op in ops])):
            kernels += counters.kernels
            continue
        seconds = counters.run_seconds * (work := estimated_work(graph)[ops]) / work.sum()
        if counters.run_seconds >= SHORT_RUN_SECONDS:
            with suppress(PlacementError):  # the device runs these ops only together
                seconds = time_parts(graph, ops, device, compile_stage, values, counters.run_seconds)
        kernels += [([graph.ops[op].name], taken) for op, taken in zip(ops, seconds, strict=True)]
    # An op that cannot run here gets an empty kernel, or `share_out` would give it part of its reader's time.
    absent = [([graph.ops[op].name], 0.0) for op in np.flatnonzero(~runs_here)]
    return np.where(runs_here, share_out(graph, kernels + absent), np.inf)


def time_batches(run: Callable[[], object], seconds_each: float = 0.0) -> Iterator[list[float]]:
    """The seconds of each run, in batches between which counters can be read. A slow model gets fewer."""
    for _ in rounds(PROFILE_SECONDS, MIN_BATCHES, MAX_BATCHES):
        yield time_calls(run, seconds_each)


def _can_be_trusted(counters: Counters, flops: np.ndarray) -> bool:
    named = [seconds for ops, seconds in counters.kernels if ops and seconds > 0]
    if counters.run_seconds < SHORT_RUN_SECONDS:
        return bool(named)
    least, most = (share * counters.run_seconds for share in COUNTED_SHARES)
    heavy = np.count_nonzero(flops > HEAVY_SHARE * flops.max())
    return least <= sum(named) <= most and bool(heavy <= HEAVY_OPS_A_KERNEL * len(named))


def _parts_that_fit(graph: Graph, device: Device, supported: np.ndarray) -> Iterator[Sequence[int]]:
    """The supported ops: all at once, or as many as fill half of the device's memory at a time."""
    room = np.inf if device.memory is None else device.memory - device.reserve
    room = np.inf if graph.weight_bytes <= room else room / 2
    ends = {op.group: position for position, op in enumerate(graph.ops) if op.group}
    ops: list[int] = []
    held, open_until = 0.0, -1
    for position, (op, weight) in enumerate(zip(graph.ops, graph.arrays.op_weight_bytes, strict=True)):
        if ops and held + weight > room and position > open_until:
            yield ops
            ops, held = [], 0.0
        if supported[position]:
            ops.append(position)
            held, open_until = held + weight, max(open_until, ends.get(op.group or "", -1))
    if ops:
        yield ops


def share_out(graph: Graph, kernels: Iterable[tuple[Collection[str], float]]) -> np.ndarray:
    """(ops,) seconds.

    A kernel of no op, such as a change of layout, counts for the one before. An op of no kernel was fused
    under another name or optimised away, and joins its reader's.
    """
    arrays = graph.arrays
    members: list[set[int]] = []
    times: list[float] = []
    leading = 0.0
    for ops, seconds in kernels:
        if ops:
            members.append({graph.position[op] for op in ops})
            times.append(seconds)
        elif times:
            times[-1] += seconds
        else:
            leading += seconds
    if not members:
        members, times = [set(range(len(graph)))], [0.0]
    times[0] += leading

    kernel_of = {op: number for number, ops in enumerate(members) for op in ops}
    for op in reversed(range(len(graph))):
        children = arrays.children[arrays.child_ptr[op] : arrays.child_ptr[op + 1]].tolist()
        if op not in kernel_of and (later := [kernel_of[child] for child in children if child in kernel_of]):
            kernel_of[op] = min(later)
            members[kernel_of[op]].add(op)

    work = estimated_work(graph)
    shared = np.zeros(len(graph))
    for fused, seconds in zip(members, times, strict=True):
        weights = work[list(fused)]
        weights[weights < FUSED_SHARE * weights.max()] = 0
        shared[list(fused)] += seconds * weights / weights.sum()
    return shared
