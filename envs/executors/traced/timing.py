"""Timing the ops or stages of a traced program one at a time, on the values that its example gives them."""

import statistics
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from placement.envs.executors.traced.stages import Call, Site
from placement.envs.measure.timer import time_calls
from placement.graphs.formats.traced.program import TracedPiece, TracedProgram
from placement.graphs.graph import Graph
from placement.graphs.support import progress

SECONDS_AN_OP = 0.002
LEAST_RUNS = 3


def time_each_op(graph: Graph, site: Site, host: Site) -> np.ndarray:
    program: TracedProgram = graph.source.model
    return time_pieces(graph, [(site, program.cut([op.name])) for op in graph.ops], SECONDS_AN_OP, host)


def time_pieces(
    graph: Graph, pieces: Sequence[tuple[Site, TracedPiece]], seconds_each: float, host: Site | None = None
) -> np.ndarray:
    """Only one piece's weights are on a device at a time, and like pieces are timed once.

    Given a `host`, a piece that its device cannot run takes inf, and the host computes it for those after.
    """
    program: TracedProgram = graph.source.model
    program.check_runnable()
    values = {**program.examples, **(graph.source.inputs or {}), **program.state}
    readers = Counter(name for _, piece in pieces for name in piece.inputs)
    known: dict[Any, tuple[Site, Call, float]] = {}
    seconds = []
    for number, (site, piece) in enumerate(pieces, 1):
        progress.report(f"timing part {number} of {len(pieces)} on {site.name}")
        given = [program.weights[name] for name in piece.weights], [values[name] for name in piece.inputs]
        if (key := (site, _work(program, piece))) not in known:
            try:
                call = site.compile(piece)
                known[key] = site, call, site.call(partial(_median_seconds, site, call, given, seconds_each))
            except RuntimeError:  # the device has no kernel for it, or no room
                if host is None or site.device == host.device:
                    raise
                known[key] = host, host.compile(piece), np.inf
        where, call, taken = known[key]
        seconds.append(taken)
        values.update(zip(piece.outputs, call(*map(where.put, given)), strict=True))
        readers.subtract(piece.inputs)
        for name in piece.inputs:
            if not readers[name]:
                del values[name]
    return np.array(seconds)


def _work(program: TracedProgram, piece: TracedPiece) -> Any:
    """Equal for pieces that compute the same thing on the same shapes."""
    names = [*piece.weights, *piece.inputs, *(name for step in piece.steps for name in step.outputs)]
    number = {name: i for i, name in enumerate(names)}
    return (
        len(piece.weights),
        tuple((program.tensors[name].shape, program.tensors[name].dtype) for name in names),
        tuple((step.key, *map(number.get, step.inputs)) for step in piece.steps),
        tuple(map(number.get, piece.outputs)),
    )


def _median_seconds(site: Site, call: Call, given: Sequence[Sequence[Any]], seconds: float) -> float:
    weights, inputs = map(site.put, given)

    def run() -> None:
        site.wait(call(weights, inputs))

    run()  # the first call may compile
    return statistics.median(time_calls(run, seconds, LEAST_RUNS))
