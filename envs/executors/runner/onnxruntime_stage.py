"""Stages on ONNX Runtime."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from .cores import on_its_cores, usable_cores
from .errors import RefusedError, RunError, listed, one_line
from .precision import PRECISIONS, check_precision
from .stage import CompiledStage, Entry, Values, as_bits

ONLY_FATAL_LOGS = 4
# Its threads spin on after a run. With the cores to themselves, they wait for a busy server's next request.
# Otherwise they only keep the cores awake for the next stage: two small CNNs in turn gain 4% by that.
SPIN_MICROSECONDS = {"alone": 1000, "shared": 100}
# The finest precision that a provider can be held to. Any other may take f16 unasked.
FINEST = dict.fromkeys(("CPU", "CUDA", "Dml", "Dnnl", "MIGraphX", "ROCM", "Xnnpack"), "f32") | {
    "Tensorrt": "tf32"
}
# The option that lets a provider go down to a precision.
LOWERING = {"CUDA": ("use_tf32", "tf32"), "Tensorrt": ("trt_fp16_enable", "f16")}
LOWERING |= {"MIGraphX": ("migraphx_fp16_enable", "f16")}
# ONNX's numbers and bytes for the floats that NumPy lacks. Between stages they are unsigned integers.
RAW_TYPES = {"bfloat16": (16, 2), "float8e4m3fn": (17, 1), "float8e4m3fnuz": (18, 1)}
RAW_TYPES |= {"float8e5m2": (19, 1), "float8e5m2fnuz": (20, 1)}


def onnxruntime_provider(target: str) -> tuple[str, dict[str, str]]:
    """The provider and its options for a target such as "CPU" or "CUDA:1"."""
    import onnxruntime

    wanted, _, index = target.lower().partition(":")
    known = {name.lower(): name for name in onnxruntime.get_available_providers()}
    if (provider := known.get(wanted.removesuffix("executionprovider") + "executionprovider")) is None:
        choices = listed(name.removesuffix("ExecutionProvider") for name in known.values())
        raise RefusedError(f"unknown execution provider {target!r}; this ONNX Runtime has {choices}")
    return provider, {"device_id": index} if index else {}


def _hold_precision(provider: str, options: dict[str, str], stage: Entry, device: Entry) -> str:
    """Add the option that sets the provider's precision, unless the user gave it. Returns that precision."""
    finest = FINEST.get(provider, "f16")
    if provider in LOWERING:
        option, lower = LOWERING[provider]
        is_allowed = PRECISIONS.index(device.get("precision") or "f32") >= PRECISIONS.index(lower)
        if options.setdefault(option, str(int(is_allowed))).lower() in ("1", "true"):
            return lower
    check_precision(finest, stage, device)
    return finest


def on_the_cpu(device: Entry) -> Entry:
    """ONNX Runtime on the same cores, as a stand-in for an OpenVINO device."""
    return {**device, "backend": "onnxruntime", "target": "CPU", "options": {}, "precision": None}


def _session_options(stage: Entry, provider: str, threads: int, trace: Path | None) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = ONLY_FATAL_LOGS
    settings.intra_op_num_threads = threads
    settings.enable_mem_pattern = provider != "DmlExecutionProvider"
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 26):
        spin = SPIN_MICROSECONDS["alone" if stage.get("alone_for") else "shared"]
        settings.add_session_config_entry("session.intra_op.spin_duration_us", str(spin))
    else:
        settings.add_session_config_entry("session.force_spinning_stop", "1")
    for name, size in stage.get("fixed", {}).items():
        settings.add_free_dimension_override_by_name(name, size)
    if trace is not None:
        settings.enable_profiling, settings.profile_file_prefix = True, str(trace)
    return settings


def _start_session(
    source: bytes | str | Path, settings: Any, provider: str, device: Entry, options: Entry
) -> Any:
    import onnxruntime

    # With fixed shapes it fuses Add into LayerNormalization, and on a CPU the fused op is the slower.
    unwanted = ["SkipLayerNormFusion"] if provider == "CPUExecutionProvider" else None
    try:
        if provider.startswith(("CUDA", "Tensorrt")):
            onnxruntime.preload_dlls()
        with on_its_cores(device):
            session = onnxruntime.InferenceSession(
                source, settings, [(provider, options)], enable_fallback=False, disabled_optimizers=unwanted
            )
    except Exception as error:  # its errors share no other base
        raise RunError(f"ONNX Runtime cannot load the model: {one_line(error)}") from error
    if provider not in session.get_providers():
        raise RunError(f"ONNX Runtime could not start its {provider}, and would run on the CPU instead")
    session._model_bytes = None  # kept only for the fallback, and as large as the weights
    return session


class OnnxRuntimeStage:
    """A session is safe to share between requests, and each run's outputs are new, so it is its own call."""

    reuses_buffers = False

    def __init__(
        self,
        source: bytes | str | Path,
        stage: Entry,
        device: Entry,
        trace: Path | None = None,
    ) -> None:
        provider, options = onnxruntime_provider(device["target"])
        options |= {key: str(value) for key, value in device["options"].items()}
        on_cpu, cores = provider == "CPUExecutionProvider", len(usable_cores())
        # Left to choose, it takes every core of the machine, also those that the process may not use.
        threads = device["threads"] or (cores if cores < (os.cpu_count() or 1) else 0)
        self.inputs, self.outputs = stage["inputs"], stage["outputs"]
        self.precision = _hold_precision(provider.removesuffix("ExecutionProvider"), options, stage, device)
        self.width = (threads or cores) if on_cpu and stage.get("alone_for") == "throughput" else 1
        settings = _session_options(stage, provider, 1 if self.width > 1 else threads, trace)
        self.has_pool = on_cpu and settings.intra_op_num_threads != 1
        self.survives_fork, self.reloads_after_fork = on_cpu and not self.has_pool, on_cpu
        session = _start_session(source, settings, provider, device, options)
        self.session, self._run = session, session._sess.run  # `session.run` would check the inputs again
        kinds = {
            end.name: end.type[len("tensor(") : -1] for end in (*session.get_inputs(), *session.get_outputs())
        }
        self._raw = {name: RAW_TYPES[kind] for name, kind in kinds.items() if kind in RAW_TYPES}

    def new_call(self) -> Self:
        return self

    def __call__(self, values: Values, /) -> None:
        feed = {name: values[name] for name in self.inputs}
        try:
            results = self._run_raw(feed) if self._raw else self._run(self.outputs, feed, None)
        except Exception as error:
            raise RunError(f"ONNX Runtime failed to run the model: {one_line(error)}") from error
        values.update(zip(self.outputs, results, strict=True))

    def _run_raw(self, feed: Values) -> list[np.ndarray]:
        from onnxruntime import OrtValue

        def wrap(name: str, array: np.ndarray) -> Any:
            if name not in self._raw:
                return OrtValue.ortvalue_from_numpy(array)
            return OrtValue.ortvalue_from_numpy_with_onnx_type(as_bits(array), self._raw[name][0])

        def unwrap(name: str, value: Any) -> np.ndarray:
            if name not in self._raw:
                return np.array(value.numpy())
            bits = np.empty(value.shape(), f"u{self._raw[name][1]}")
            ctypes.memmove(bits.ctypes.data, value.data_ptr(), bits.nbytes)
            return bits

        results = self.session.run_with_ort_values(self.outputs, {k: wrap(k, v) for k, v in feed.items()})
        return list(map(unwrap, self.outputs, results))

    def reset(self) -> None:
        """ONNX has no state."""


class SharedStage:
    """A shard that runs an earlier stage's session, with its own names for the inputs and outputs.

    Both then read one copy of the packed weights, mostly from a cache that their cores share.
    """

    reuses_buffers, width, survives_fork, reloads_after_fork = False, 1, True, True

    def __init__(self, stage: Entry) -> None:
        self.inputs, self.outputs, self._number = stage["inputs"], stage["outputs"], stage["same_as"]

    def bind(self, stages: Sequence[CompiledStage]) -> None:
        self._first = stages[self._number]
        self._call, self.precision = self._first.new_call(), self._first.precision

    def new_call(self) -> Self:
        return self

    def __call__(self, values: Values, /) -> None:
        theirs = {name: values[own] for name, own in zip(self._first.inputs, self.inputs, strict=True)}
        self._call(theirs)
        values.update(
            {own: theirs[name] for name, own in zip(self._first.outputs, self.outputs, strict=True)}
        )

    def reset(self) -> None:
        """ONNX has no state."""


def can_share_session(first: Entry, second: Entry) -> bool:
    """A session of one thread computes on its caller's, and so on its caller's core."""
    return first["options"] == second["options"] and all(
        (device["backend"], device["threads"], device["target"][:3].upper()) == ("onnxruntime", 1, "CPU")
        for device in (first, second)
    )
