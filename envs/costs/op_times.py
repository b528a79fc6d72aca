"""Each op's time on one device, as the runtime's own counters give it, or else from timing its parts."""

from typing import Any, NamedTuple

import numpy as np

from placement.envs.costs.cache import cached
from placement.envs.executors import find_backend
from placement.envs.executors.cores import check_cores
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.problem.cluster import Cluster, Device
from placement.graphs.graph import Graph
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError


class OpTimes(NamedTuple):
    seconds: np.ndarray  # (ops,); inf where the device cannot run an op
    error: str | None = None  # why it can run none


def model_key(graph: Graph) -> list[object]:
    """Times also depend on what the fingerprint leaves out: types, order, and what is inside an op."""
    types = [tensor.dtype for tensor in graph.tensors.values()]
    work = [(op.name, op.flops) for op in graph.ops]
    return [graph.source.format, graph.fingerprint, types, work, getattr(graph.source.model, "digest", None)]


def has_room(graph: Graph, device: Device) -> bool:
    return device.memory is None or graph.weight_bytes <= device.memory - device.reserve


def op_times(graph: Graph, device: Device, refresh: bool = False) -> OpTimes:
    find_backend(device.backend, graph)
    check_cores(device)

    def measure() -> dict[str, Any]:
        progress.report(f"profiling the ops on {device.name}")
        with Stopwatch(graph, Cluster([device])) as stopwatch:
            outcome = stopwatch.time_ops(device)
        if isinstance(outcome.refusal, InputError):
            raise outcome.refusal
        return {"seconds": np.asarray(outcome.value).tolist()} if outcome.ok else {"error": outcome.error}

    found = cached(["ops", model_key(graph), has_room(graph, device)], [device], measure, refresh)
    return OpTimes(np.array(found.get("seconds", [np.inf] * len(graph)), float), found.get("error"))
