"""The `onnxruntime` back end. A target is a provider, such as CPU or CUDA:1, and `options` its own."""

import json
import re
import tempfile
from collections import defaultdict
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from placement.envs.executors.backends import is_accelerator
from placement.envs.executors.compile_cache import with_compile_cache
from placement.envs.executors.cores import core_sets, physical_cores, pinned, thread_count
from placement.envs.executors.counters import Counters, time_batches, time_pieces
from placement.envs.executors.entries import device_entry, stage_entry
from placement.envs.executors.runner.onnxruntime_stage import OnnxRuntimeStage
from placement.envs.executors.staged import StagedExecutor, probe_graph
from placement.envs.executors.values import our_errors
from placement.envs.hardware.accelerators import Gpu, cuda_gpus
from placement.envs.problem.cluster import Device
from placement.graphs.formats.pieces import Piece, onnx_source
from placement.graphs.graph import Graph

__all__ = ["FORMATS", "LIBRARY", "compile_stage", "find_devices", "make_executor", "probe_graph", "time_ops"]

FORMATS = ("onnx",)
LIBRARY = "onnxruntime"
SUFFIX = "ExecutionProvider"
REMOTE_PROVIDERS = ("Azure",)  # not a device of this machine
# Providers that drive another's devices. Like OpenVINO's, they are used only where a cluster file names them.
SAME_DEVICES = {"Tensorrt": "CUDA", "NvTensorRTRTX": "CUDA", "MIGraphX": "ROCM"}

make_executor = StagedExecutor


def _providers() -> list[str]:
    names = import_module(LIBRARY).get_available_providers()
    return [short for name in names if (short := name.removesuffix(SUFFIX)) not in REMOTE_PROVIDERS]


def find_devices() -> list[Device]:
    devices = [
        Device(f"ort-{name}", backend=LIBRARY, target="CPU", cores=cores) for name, cores in core_sets()
    ]
    providers = _providers()
    for provider in providers:
        if provider not in ("CPU", "OpenVINO") and SAME_DEVICES.get(provider) not in providers:
            devices += [
                Device(
                    f"ort-{provider.lower()}{number or ''}",
                    backend=LIBRARY,
                    target=f"{provider}:{number}" if number else provider,
                    memory=gpu.memory or None,
                )
                for number, gpu in _devices_of(provider).items()
            ]
    return devices


def describe(target: str) -> str | None:
    wanted, _, number = target.lower().partition(":")
    provider = {name.lower(): name for name in _providers()}.get(wanted.removesuffix(SUFFIX.lower()))
    if provider is None or not (number or "0").isdecimal():
        return None
    gpu = _devices_of(provider).get(int(number or 0))
    return (gpu.description or None) if gpu else None


def _devices_of(provider: str) -> dict[int, Gpu]:
    """By `device_id`. A provider that does not list its devices is taken to have one."""
    if provider == "CUDA" or SAME_DEVICES.get(provider) == "CUDA":
        return dict(enumerate(cuda_gpus()))
    listed = {}
    for found in import_module(LIBRARY).get_ep_devices():
        if found.ep_name == provider + SUFFIX:
            name = found.device.metadata.get(
                "Description", f"{found.device.vendor} {found.device.device_id:#x}"
            )
            listed[int(found.ep_options.get("device_id", 0))] = Gpu(name, 0)
    return listed or {0: Gpu("", 0)}


def compile_stage(
    graph: Graph, piece: Piece, device: Device, alone_for: str | None, trace: Path | None = None
) -> OnnxRuntimeStage:
    if (device.target or "").lower().startswith("tensorrt"):
        # Not its cache of engines, which must be cleared by hand when a model changes.
        device = with_compile_cache(device, "trt_timing_cache_path", trt_timing_cache_enable=True)
    entry = device_entry(device) | {"threads": thread_count(device) or len(physical_cores())}
    with onnx_source(piece) as source, our_errors():
        return OnnxRuntimeStage(source, stage_entry(piece, alone_for), entry, trace=trace)


def time_ops(graph: Graph, device: Device) -> np.ndarray:
    return time_pieces(graph, device, _read_counters, compile_stage)


def _read_counters(graph: Graph, piece: Piece, device: Device, values: dict[str, Any]) -> Counters:
    with tempfile.TemporaryDirectory(prefix="placement-") as scratch:
        stage = compile_stage(graph, piece, device, "latency", Path(scratch) / "trace")
        try:
            with pinned(device), our_errors():
                run_seconds = median(map(median, time_batches(partial(stage, values))))
        finally:
            trace = Path(stage.session.end_profiling())
        events = json.loads(trace.read_text("utf-8", "replace"), strict=False)
    microseconds, on_cpu = defaultdict(list), set()
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            microseconds[name := event["name"].removesuffix("_kernel_time")].append(event["dur"])
            if event["args"].get("provider") == "CPU" + SUFFIX:
                on_cpu.add(name)
    if is_accelerator(device):
        # A node's time there is only its launch, or that of a whole fused part. The shape arithmetic that
        # providers leave to the CPU by design is no op of the graph.
        return Counters([], run_seconds, on_cpu & graph.position.keys())
    owners = {name: op.name for op in graph.ops for name in op.outputs} | {
        name: name for name in graph.position
    }
    kernels = [(_ops_named_in(name, owners), median(times) * 1e-6) for name, times in microseconds.items()]
    return Counters(list(kernels), run_seconds)


def _ops_named_in(kernel: str, owners: dict[str, str]) -> list[str]:
    """A fused kernel is named after one of its nodes or tensors, with a word or two added."""
    name = kernel.removeprefix("fused ")
    for end in [len(name), *reversed([match.start() for match in re.finditer("[_/]", name)])]:
        if name[:end] in owners:
            return [owners[name[:end]]]
    return []
