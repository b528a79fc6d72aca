"""Op times for devices that are only described, and how sure they are."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from placement.envs.costs.kernel_times import (
    KERNEL_GAP,
    KernelTable,
    dispatch_seconds,
    gpu_seconds,
    load_fitted,
)
from placement.envs.costs.llama_cpp_times import llama_cpp_error, llama_cpp_seconds, timed_precision
from placement.envs.hardware.catalogue import find_model
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.costs import Costs
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.model import LLAMA_CPP
from placement.graphs.formats.language.precision import packing_of
from placement.graphs.graph import Graph
from placement.graphs.op_kernels import find_kernels, framework_of
from placement.graphs.support.errors import InputError, some

# A described device that gives no rates of its own is this one, times its speed.
NOMINAL_FLOP_RATE = 10e12
NOMINAL_MEMORY_BANDWIDTH = 500e9
UNTIMED_SHARE = 0.7  # of its peak rates, that a CPU or TPU is assumed to reach
LOW_POWER_LIMIT = 100.0  # watts; the timed GPUs have at most 75 or at least 250


def estimate_costs(graph: Graph, cluster: Cluster, fitted: Mapping[str, Any] | None = None) -> Costs:
    """`fitted` stands in for kernel_times.json, to validate another fit."""
    fitted = fitted or load_fitted()
    kernels = find_kernels(graph)
    table = KernelTable([kernel for own in kernels for kernel in own])
    owner = np.repeat(np.arange(len(graph)), [len(own) for own in kernels])
    recorded = np.array([np.nan if op.seconds is None else op.seconds for op in graph.ops])
    guessed = {op.name: op for op in graph.ops if op.flops is op.seconds is op.kernels is None}
    if blind := [name for name in guessed if not all(k.nbytes for k in kernels[graph.position[name]])]:
        raise InputError(f"ops {some(blind)} have no recorded time, FLOP count or size to estimate from")

    kinds = _kinds(graph, cluster)
    columns = []
    for device, kind in zip(cluster.devices, kinds, strict=True):
        if _in_llama_cpp(graph) and kind in ("gpu", "nominal"):
            seconds = llama_cpp_seconds(table, _with_rates(device, kind))
        else:
            seconds = _kernel_seconds(table, _with_rates(device, kind), kind, fitted["coefficients"])
        if kind == "gpu" and framework_of(graph) == "torch":  # short kernels wait for the host
            seconds = np.maximum(seconds, dispatch_seconds(table, fitted["coefficients"]))
        estimate = np.bincount(owner, seconds, len(graph)) / (device.speed if device.model else 1)
        columns.append(np.where(np.isnan(recorded), estimate, recorded / device.speed))

    error = tuple(
        _error(graph, device, fitted) if kind == "gpu" else None
        for device, kind in zip(cluster.devices, kinds, strict=True)
    )
    notes = list(_device_notes(graph, cluster, kinds, error))
    if types := sorted({op.type for name, op in guessed.items() if kernels[graph.position[name]]}):
        notes.insert(0, f"the cost of op types {some(types)} is not known, and is guessed from their sizes")
    if "gpu" in kinds and np.any(table.is_product & (table.dtypes == "float64")[table.dtype]):
        notes.append("float64 is costed at half the float32 rate; most cards are many times slower")
    return Costs(np.stack(columns, axis=1), ("estimated",) * len(cluster), notes=tuple(notes), error=error)


def _in_llama_cpp(graph: Graph) -> TypeGuard[LanguageGraph]:
    return isinstance(graph, LanguageGraph) and graph.serving.runtime == LLAMA_CPP


def _error(graph: Graph, device: Device, fitted: Mapping[str, Any]) -> tuple[float, float] | None:
    """Outside llama.cpp, only NVIDIA's GPUs were timed, and no quantised weights."""
    if _in_llama_cpp(graph):
        return llama_cpp_error(graph, device)
    is_packed = isinstance(graph, LanguageGraph) and packing_of(graph.model, graph.serving)
    if is_packed or (device.model and find_model(device.model).maker != "NVIDIA"):
        return None
    low, high = fitted["error"][error_class(device)]
    return low, high


def estimate_range(costs: Costs, devices: Iterable[int], seconds: float) -> tuple[float, float] | None:
    """Where a predicted time would have fallen in validation. None unless all `devices` have a range."""
    ranges = [costs.error[device] if costs.error else None for device in devices]
    known = [each for each in ranges if each is not None]
    if not known or len(known) < len(ranges):
        return None
    return seconds * min(low for low, _ in known), seconds * max(high for _, high in known)


def error_class(device: Device) -> str:
    """GPUs whose estimates were about equally good."""
    if device.power is None:
        return "unknown power"
    return "low power" if device.power < LOW_POWER_LIMIT else "full power"


def _kinds(graph: Graph, cluster: Cluster) -> list[str]:
    """For each device "gpu", "tpu" or "cpu"; or "nominal", which stands for no real hardware."""
    real_world = any(d.model for d in cluster.devices) or any(op.kernels for op in graph.ops)

    def kind(position: int, device: Device) -> str:
        if device.model is not None:
            return find_model(device.model).kind
        has_rates = None not in (device.flop_rate, device.memory_bandwidth)
        if position == cluster.host_index and (has_rates or real_world):
            return "cpu"
        return "gpu" if has_rates else "nominal"

    return [kind(position, device) for position, device in enumerate(cluster.devices)]


def _with_rates(device: Device, kind: str) -> Device:
    usual = {"flop_rate": NOMINAL_FLOP_RATE, "memory_bandwidth": NOMINAL_MEMORY_BANDWIDTH}
    figures = find_model("CPU").figures if kind == "cpu" else usual
    missing: dict[str, Any] = {key: figures[key] * device.speed for key in usual if not getattr(device, key)}
    return replace(device, **missing) if missing else device


def _kernel_seconds(
    table: KernelTable, device: Device, kind: str, coefficients: Mapping[str, float]
) -> np.ndarray:
    if kind == "gpu":
        return gpu_seconds(table, device, coefficients)
    roofline = np.maximum(table.flops / table.rates(device), table.nbytes / device.memory_bandwidth)
    return roofline if kind == "nominal" else roofline / UNTIMED_SHARE + KERNEL_GAP * ~table.is_kind["fused"]


def _device_notes(
    graph: Graph, cluster: Cluster, kinds: Sequence[str], error: Sequence[tuple[float, ...] | None]
) -> Iterator[str]:
    """A line for each thing to say, with the devices that it is true of."""
    remarks: dict[str, list[str]] = {}
    for device, kind, seen in zip(cluster.devices, kinds, error, strict=True):
        has_rates, texts = None not in (device.flop_rate, device.memory_bandwidth), []
        if seen is not None and _in_llama_cpp(graph):
            texts.append(
                f"times on {{}} are estimates; in validation, Llama-2-7B in {timed_precision(graph)} took "
                f"{seen[0]:.2f} to {seen[1]:.2f} times its estimate on such GPUs, at a short context"
            )
        elif seen is not None:
            hint = "; give `power` to narrow that" if device.power is None else ""
            texts.append(
                "times on {} are estimates; in validation, large models on such GPUs took "
                f"{seen[0]:.2f} to {seen[1]:.2f} times their estimate{hint}"
            )
        elif kind == "gpu":
            texts.append("times on {} are estimates, with no validated range for this kind of model")
        elif kind == "nominal":
            texts.append(
                "devices {} lack flop_rate or memory_bandwidth; "
                "10 TFLOP/s and 500 GB/s, times their speed, are assumed"
            )
        else:
            texts.append(
                f"times on {{}} are estimates with no timings of a {kind.upper()} behind them; "
                f"{UNTIMED_SHARE:.0%} of the peak rates is assumed"
            )
        if kind == "cpu" and not has_rates:
            texts.append('{} lacks flop_rate or memory_bandwidth; those of model = "CPU" are assumed')
        if has_rates and device.model is None and device.speed != 1:
            texts.append("the speed of {} does not change times that are estimated from its own rates")
        for text in texts:
            remarks.setdefault(text, []).append(device.name)
    return (text.format(some(names)) for text, names in remarks.items())
