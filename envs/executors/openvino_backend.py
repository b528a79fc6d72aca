"""The `openvino` back end: CPU, GPU and NPU. Its `options` are OpenVINO properties."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, cast

import numpy as np

from placement.envs.executors.backends import is_accelerator
from placement.envs.executors.compile_cache import with_compile_cache
from placement.envs.executors.cores import core_sets, pinned
from placement.envs.executors.counters import Counters, KernelTimes, time_batches, time_pieces
from placement.envs.executors.runner.openvino_stage import OpenVinoCall, OpenVinoStage
from placement.envs.executors.runner.stage import CompiledStage
from placement.envs.executors.staged import StagedExecutor, probe_graph
from placement.envs.executors.values import is_array, our_errors
from placement.envs.problem.cluster import Device
from placement.graphs.formats.pieces import Piece, cut, node_owners, openvino_hazards, to_openvino
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError, PlacementError

__all__ = ["FORMATS", "LIBRARY", "compile_stage", "find_devices", "make_executor", "probe_graph", "time_ops"]

FORMATS = ("onnx", "openvino")
LIBRARY = "openvino"
CORE_TYPES = {
    "pcores": {"SCHEDULING_CORE_TYPE": "PCORE_ONLY"},
    "ecores": {"SCHEDULING_CORE_TYPE": "ECORE_ONLY"},
}
OTHER_VENDOR = re.compile("vendor=0x(?!8086)")
BATCH_SECONDS = 0.02

make_executor = StagedExecutor


def find_devices() -> list[Device]:
    from placement.envs.executors.openvino_stage import available_targets

    devices = [
        Device(name, backend="openvino", target="CPU", cores=cores, options=CORE_TYPES.get(name, {}))
        for name, cores in core_sets()
    ]
    for target in available_targets():
        kind = target.partition(".")[0]
        # The GPU plugin lists every OpenCL device, and supports only Intel's.
        if kind == "NPU" or (kind == "GPU" and not OTHER_VENDOR.search(_ask(target, "DEVICE_ARCHITECTURE"))):
            memory = float(_ask(target, f"{kind}_DEVICE_TOTAL_MEM_SIZE") or 0) or None
            devices.append(Device(target.lower(), backend="openvino", target=target, memory=memory))
    return devices


def describe(target: str) -> str | None:
    target = target.upper()
    name, driver = _ask(target, "FULL_DEVICE_NAME"), _ask(target, f"{target[:3]}_DRIVER_VERSION")
    return f"{name}, driver {driver or 'unknown'}" if name else None


def _ask(target: str, name: str) -> str:
    """A property, or "" if the device lacks it or is absent."""
    from placement.envs.executors.openvino_stage import core

    try:
        return str(core().get_property(target, name))
    except RuntimeError:
        return ""


def compile_stage(graph: Graph, piece: Piece, device: Device, alone_for: str | None) -> CompiledStage:
    from placement.envs.executors.openvino_stage import compile_piece

    if is_accelerator(device):
        device = with_compile_cache(device, "CACHE_DIR")
    return compile_piece(partial(to_openvino, piece), piece, device, alone_for)


def time_ops(graph: Graph, device: Device) -> np.ndarray:
    """An op that it would get wrong runs too, so that those after it are timed on real values."""
    seconds = _time_supported_ops(graph, device)
    wrong = [graph.position[op] for op, x in openvino_hazards(graph).items() if not x.can_be_checked]
    seconds[wrong] = np.inf
    return seconds


def _time_supported_ops(graph: Graph, device: Device) -> np.ndarray:
    try:
        return time_pieces(graph, device, _read_counters, compile_stage)
    except InputError:
        raise
    except PlacementError:
        supported = _supported_ops(graph, device)
        if supported.all() or not supported.any():
            raise
    return time_pieces(graph, device, _read_counters, compile_stage, supported)


def _read_counters(graph: Graph, piece: Piece, device: Device, values: dict[str, Any]) -> Counters:
    from placement.envs.executors.openvino_stage import compile_piece

    if not all(is_array(graph.tensors[name]) for name in (*piece.inputs, *piece.outputs)):
        raise PlacementError("OpenVINO takes and gives only arrays, not sequences, maps or optional values")
    model = to_openvino(piece)
    owners = node_owners(graph, model)
    # Not from the cache: a model that is imported from there may have lost its nodes' names.
    counting = replace(device, options={**device.options, "PERF_COUNT": True})
    stage = cast(OpenVinoStage, compile_piece(lambda: model, piece, counting, "latency"))
    with pinned(device), our_errors():
        seconds, run_seconds = _node_seconds(
            stage.new_call(), values, running_mean=not is_accelerator(device)
        )
    fused, order = _fused_nodes(stage.compiled)
    kernels: KernelTimes = [
        ({owners[name] for name in (node, *fused.get(node, ())) if name in owners}, seconds[node])
        for node in sorted(seconds, key=lambda node: order.get(node, 0))
        if seconds[node]
    ]
    return Counters(kernels, run_seconds)


def _fused_nodes(compiled: Any) -> tuple[dict[str, list[str]], dict[str, int]]:
    """Each kernel's source nodes, and its turn. An NPU tells neither, and names its counters after nodes."""
    fused, order = {}, {}
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = node.get_rt_info()
        if "originalLayersNames" in facts and "execOrder" in facts:
            fused[node.friendly_name] = facts["originalLayersNames"].astype(str).split(",")
            turn = facts["execOrder"].astype(str)
            order[node.friendly_name] = int(turn) if turn.isdecimal() else 0
    return fused, order


def _node_seconds(
    call: OpenVinoCall, values: dict[str, Any], running_mean: bool
) -> tuple[dict[str, float], float]:
    """Each node's seconds and a run's: medians over batches, so that an interruption drops out."""
    batches, readings, nodes = [], [], []
    for batch in time_batches(partial(call, values), BATCH_SECONDS):
        with suppress(RuntimeError):  # a driver may have no counters
            nodes = call.request.profiling_info
        batches.append(batch)
        readings.append([node.real_time.total_seconds() for node in nodes])
    means, counts = np.array(readings), np.array(list(map(len, batches)))
    typical = np.median(means, axis=0)
    if running_mean:
        by_batch = np.diff(means.T * counts.cumsum(), prepend=0) / counts
        # The counters hold whole microseconds, which the differences magnify.
        typical = np.minimum(means[-1], np.median(by_batch, axis=1) + len(batches) * 1e-6 / 2).clip(0)
    seconds: dict[str, float] = defaultdict(float)
    for node, taken in zip(nodes, typical.tolist(), strict=True):
        seconds[node.node_name] += taken
    return seconds, median(map(median, batches))


def _supported_ops(graph: Graph, device: Device) -> np.ndarray:
    """(ops,) bool, from trying one op of each type and types of tensor."""
    verdicts: dict[tuple, bool] = {}

    def supports(position: int) -> bool:
        op = graph.ops[position]
        tensors = [graph.tensors[name] for name in (*op.inputs, *op.outputs)]
        if not all(is_array(tensor) and tensor.shape is not None for tensor in tensors):
            return False
        kind = (op.type, *((tensor.dtype, len(tensor.shape or ())) for tensor in tensors))
        if kind not in verdicts:
            tied = [other.name for other in graph.ops if op.group and other.group == op.group]
            try:
                compile_stage(graph, cut(graph, tied or [op.name]), device, None)
                verdicts[kind] = True
            except PlacementError:
                verdicts[kind] = False
        return verdicts[kind]

    return np.array([supports(position) for position in range(len(graph))])
