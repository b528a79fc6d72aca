"""Stages on OpenVINO, and whole plans through its HETERO device."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from .cores import on_its_cores
from .errors import RefusedError, RunError, one_line
from .limits import Compiler, Spare, first_outside, read_limits, widened
from .precision import check_precision
from .stage import CompiledStage, Entry, Values, as_bits

PRECISION = "INFERENCE_PRECISION_HINT"


def new_openvino_core() -> Any:
    import openvino

    core = openvino.Core()
    core.get_property("CPU", "SUPPORTED_PROPERTIES")  # it looks at the cores now, while no thread is pinned
    return core


openvino_core = cache(new_openvino_core)


def _precision_settings(stage: Entry, device: Entry) -> dict[str, Any]:
    """Left to itself, a device takes the lowest precision that it has, and may quantise activations."""
    if PRECISION in device["options"]:
        return {}
    if device["target"].startswith("NPU"):
        check_precision("f16", stage, device)
        return {}
    if (asked := device.get("precision")) in ("f16", "bf16"):
        return {PRECISION: asked}
    is_half = device["target"] != "CPU" and stage.get("precision") == "f16"
    return {PRECISION: "f16" if is_half else "f32", "EXECUTION_MODE_HINT": "ACCURACY"}


def openvino_settings(stage: Entry, device: Entry) -> dict[str, Any]:
    alone_for, settings = stage.get("alone_for"), _precision_settings(stage, device)
    settings["PERFORMANCE_HINT"] = "THROUGHPUT" if alone_for == "throughput" else "LATENCY"
    if device["target"] == "CPU":
        if device["threads"]:
            settings["INFERENCE_NUM_THREADS"] = device["threads"]
        if device["threads"] or alone_for is None:  # it would pin every stage to the first cores
            settings["ENABLE_CPU_PINNING"] = False
    return settings | device["options"]


def compile_openvino(model: Any, target: str, settings: Mapping[str, Any]) -> Any:
    try:
        return openvino_core().compile_model(model, target, dict(settings))
    except RuntimeError as error:
        raise RunError(f"OpenVINO cannot compile for {target}: {one_line(error)}") from error


def read_openvino(path: Path, core: Any = None) -> Any:
    try:
        return (core or openvino_core()).read_model(path)
    except Exception as error:  # its front ends raise classes that share no other base
        raise RunError(f"OpenVINO cannot read {path.name}: {one_line(error)}") from error


@cache
def _another_cpu(number: int) -> str:
    """HETERO tells devices apart by name alone, so a second set of cores needs the plugin under a new one."""
    core = openvino_core()
    kind = "arm" if "arm" in str(core.get_property("CPU", "DEVICE_ARCHITECTURE")).lower() else "intel"
    core.register_plugin(f"openvino_{kind}_cpu_plugin", name := f"CPU{number}")
    return name


def compile_with_affinity(
    model: Any, affinity: Mapping[str, str] | None, devices: Mapping[str, Entry], stage: Entry
) -> Any:
    """For HETERO. `affinity` has each node's device, by friendly name. With None, HETERO chooses."""
    targets: dict[str, str] = {}
    settings = {}
    for name in filter(set(affinity.values() if affinity else devices).__contains__, devices):
        target = devices[name]["target"]
        if target == "CPU" and target in settings:
            target = _another_cpu(len(targets) + 1)
        targets[name], settings[target] = target, openvino_settings(stage, devices[name])
    _give_checked_values(model, stage)
    if affinity:
        for node in model.get_ops():
            placed = node if node.get_friendly_name() in affinity else node.input_value(0).get_node()
            node.get_rt_info()["affinity"] = targets[affinity[placed.get_friendly_name()]]
    return compile_openvino(model, f"HETERO:{','.join(settings)}", {"DEVICE_PROPERTIES": settings})


def compile_hetero(
    folder: str | os.PathLike, devices: Mapping[str, Entry], stage: Entry | None = None
) -> Any:
    """An export's model.xml as an openvino.CompiledModel, with the affinities that IR cannot hold."""
    affinity = json.loads(Path(folder, "affinity.json").read_text("utf-8"))
    return compile_with_affinity(read_openvino(Path(folder, "model.xml")), affinity, devices, stage or {})


def _give_checked_values(model: Any, stage: Entry) -> None:
    """Values inside the stage that have limits become further outputs."""
    if inner := [x for x in stage.get("limits", ()) if x not in (*stage["inputs"], *stage["outputs"])]:
        model.add_outputs(inner)


def load_on_openvino(
    model: Callable[[], Any], stage: Entry, device: Entry, spare: Compiler | None
) -> CompiledStage:
    """`model` reads it. `spare` compiles it for ONNX Runtime, which takes what OpenVINO would get wrong."""
    if hazard := stage.get("hazard"):
        if spare is None:
            raise RefusedError(f"{hazard}; run it on ONNX Runtime")
        warnings.warn(f"{hazard}; ONNX Runtime runs its stage, so place the model again", stacklevel=1)
        return spare()
    settings = openvino_settings(stage, device)
    _give_checked_values(read := model(), stage)
    openvino_core()
    with on_its_cores(device):
        loaded = OpenVinoStage(compile_openvino(read, device["target"], settings), stage, spare)
    if stage.get("alone_for") == "throughput":
        loaded.width = loaded.compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    loaded.survives_fork = device["target"] == "CPU" and settings.get("INFERENCE_NUM_THREADS") == 1
    return loaded


class OpenVinoStage:
    reuses_buffers, width = True, 1
    survives_fork, reloads_after_fork = False, False  # compiling in a forked child waits for lost threads

    def __init__(self, compiled: Any, stage: Entry, spare: Compiler | None = None) -> None:
        self.compiled, self.inputs, self.outputs = compiled, stage["inputs"], stage["outputs"]
        types = {
            x: port.element_type.to_string() for x, port in zip(self.inputs, compiled.inputs, strict=True)
        }
        self.limits = read_limits(stage, (x for x, kind in types.items() if kind in ("i64", "u64", "u32")))
        self.spare, self.precision = Spare(spare), "f16"
        with suppress(RuntimeError):  # an NPU may not say
            self.precision = compiled.get_property(PRECISION).to_string()

    def new_call(self) -> "OpenVinoCall":
        return OpenVinoCall(self)


class OpenVinoCall:
    """Inputs are bound in place. Outputs are views of the request's buffers.

    Those buffers are never replaced: one may also be an input's, or another output's.
    """

    def __init__(self, stage: OpenVinoStage) -> None:
        import openvino

        self._openvino, self.request = openvino, stage.compiled.create_infer_request()
        self._inputs = [
            (index, name, port.element_type, port.partial_shape.is_static and _is_plain(port.element_type))
            for index, (name, port) in enumerate(zip(stage.inputs, stage.compiled.inputs, strict=True))
        ]
        self._spare = stage.spare
        self._before = {name: limit for name, limit in stage.limits.items() if name in stage.inputs}
        self._after = {name: limit for name, limit in stage.limits.items() if name not in stage.inputs}
        self._halves = [
            x for _, x, element, _ in self._inputs if x in self._before and not _is_plain(element)
        ]
        self._bound: list[Any] = [None] * len(stage.inputs)
        self._views, self._varying = {}, []
        for index, (name, port) in enumerate(zip(stage.outputs, stage.compiled.outputs, strict=False)):
            if name in stage.inputs:
                continue
            if port.partial_shape.is_static and _is_plain(port.element_type):
                self._views[name] = self.request.get_output_tensor(index).data
            else:
                self._varying.append((index, name, port.element_type))

    def __call__(self, values: Values, /) -> None:
        given = values | {x: widened(values[x]) for x in self._halves} if self._halves else values
        if name := first_outside(self._before, given):
            return self._spare.run(values, name, self._before[name])
        self._infer(values)
        if self._after and (name := first_outside(self._after, {x: self._value(x) for x in self._after})):
            self._spare.run(values, name, self._after[name])

    def _value(self, name: str) -> np.ndarray:
        tensor = self.request.get_tensor(name)
        return tensor.data if _is_plain(tensor.element_type) else widened(tensor.data)

    def _infer(self, values: Values) -> None:
        request = self.request
        try:
            for index, name, element, can_stay in self._inputs:
                if (array := values[name]) is not self._bound[index]:
                    request.set_input_tensor(index, self._wrap(array, element))
                    self._bound[index] = array if can_stay else None
            request.infer(share_outputs=True)
        except RuntimeError as error:
            raise RunError(f"OpenVINO failed to run the model: {one_line(error)}") from error
        values.update(self._views)
        for index, name, element in self._varying:
            tensor = request.get_output_tensor(index)
            if _is_plain(element):
                values[name] = tensor.data
            else:
                values[name] = as_bits(tensor.data) if element.is_real() else tensor.str_data.astype(object)

    def _wrap(self, array: np.ndarray, element: Any) -> Any:
        openvino = self._openvino
        if array.dtype.kind in "OSU":
            return openvino.Tensor(array.astype(str))
        if array.size == 0:
            return openvino.Tensor(element, openvino.Shape(array.shape))
        # It knows neither bfloat16 nor C's long long, which is ONNX Runtime's int64.
        return openvino.Tensor(as_bits(array.reshape(-1)), openvino.Shape(array.shape), element)

    def reset(self) -> None:
        self.request.reset_state()


def _is_plain(element: Any) -> bool:
    return not element.to_string().startswith(("string", "bf16", "f8"))
