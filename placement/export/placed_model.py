"""Runs the placed model in this folder. It needs NumPy and the runtimes that manifest.json names.

    from placed_model import PlacedModel

    with PlacedModel() as model:
        outputs = model({"input name": array})

Or, to time it:  python placed_model.py [INPUTS.npz [OUTPUTS.npz]]
"""

import argparse
import copy
import importlib.util
import json
import os
import statistics
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

# Both runtimes report usage unless told otherwise before their import.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

VERSION = 1
Values = dict[str, Any]


class _Request:
    def __init__(self, values: Values, stages: int, alone: bool) -> None:
        """One that runs `alone` may read the stages' output buffers in place."""
        self.values, self.alone = values, alone
        self.errors: list[BaseException] = []
        self.pending = [threading.Lock() for _ in range(stages)]  # bare locks wake a thread soonest
        for lock in self.pending:
            lock.acquire()

    def wait(self, stages: Iterable[int]) -> None:
        for number in stages:
            with self.pending[number]:
                pass


class PlacedModel:
    """Stages on different devices overlap. Devices that share their first core share a thread, their lane."""

    def __init__(
        self,
        folder: str | os.PathLike = Path(__file__).parent,
        *,
        devices: Mapping[str, Mapping[str, Any]] | None = None,
        hetero: bool | None = None,
    ) -> None:
        """`devices` changes entries of the manifest, as in {"gpu0": {"target": "GPU.0"}}.

        `hetero` runs an OpenVINO export as one HETERO model, whose parts do not overlap.
        """
        folder = Path(folder)
        self.manifest = manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
        if manifest["version"] > VERSION:
            raise ValueError(f"manifest version {manifest['version']} is newer than this script ({VERSION})")
        for name, changes in (devices or {}).items():
            manifest["devices"][name].update(changes)
        if manifest["hetero"] if hetero is None else hetero:
            self._stages = [{"inputs": list(manifest["inputs"]), "outputs": manifest["outputs"]}]
            self._calls = [_OpenVino(compile_hetero(folder, manifest["devices"]))]
            cores: list[list[int]] = [[]]
        else:
            self._stages = manifest["stages"]
            self._calls = [_load(folder / s["file"], manifest["devices"][s["device"]]) for s in self._stages]
            cores = [manifest["devices"][stage["device"]]["cores"] for stage in self._stages]

        self._after: list[set[int]] = []  # the stages that make a stage's inputs or last used its cores
        latest: dict[int | str, int] = {}
        lanes: dict[int | str | None, list[int]] = {}
        for number, (stage, used) in enumerate(zip(self._stages, cores, strict=True)):
            self._after.append({latest[need] for need in (*stage["inputs"], *used) if need in latest})
            latest |= dict.fromkeys((*stage["outputs"], *used), number)
            lane = None if manifest["execution"] == "sequential" else min(used, default=stage.get("device"))
            lanes.setdefault(lane, []).append(number)
        self._lanes = list(lanes.values())
        self._masks = [
            _mask(min((cores[n] for n in lanes[k]), key=len)) if k is not None else None for k in lanes
        ]
        self._inboxes: list[SimpleQueue[_Request | None]] = [SimpleQueue() for _ in lanes]
        self._busy = threading.Lock()
        self._threads = [
            threading.Thread(target=self._serve, args=(i,), daemon=True) for i in range(len(lanes))
        ]
        for thread in self._threads:
            thread.start()

    def __call__(self, inputs: Mapping[str, Any]) -> Values:
        """One request. The caller's thread is the first lane, which saves waking one."""
        request = _Request(self._checked(inputs), len(self._stages), alone=True)
        with self._busy:
            before = _pin(self._masks[0])
            try:
                for inbox in self._inboxes[1:]:
                    inbox.put(request)
                self._run(0, request)
                return self._result(request)
            finally:
                _pin(before)

    def stream(self, requests: Iterable[Mapping[str, Any]]) -> Iterator[Values]:
        """Many requests as a pipeline, with their outputs in order. Make no other call meanwhile."""
        flying: deque[_Request] = deque()
        try:
            for inputs in requests:
                flying.append(_Request(copy.deepcopy(self._checked(inputs)), len(self._stages), alone=False))
                for inbox in self._inboxes:
                    inbox.put(flying[-1])
                if len(flying) > len(self._lanes):
                    yield self._result(flying.popleft())
            while flying:
                yield self._result(flying.popleft())
        finally:
            for request in flying:
                request.wait(range(len(self._stages)))

    def _checked(self, inputs: Mapping[str, Any]) -> Values:
        if not self._inboxes:
            raise ValueError("the model is closed")
        values = {}
        for name, wanted in self.manifest["inputs"].items():
            if name not in inputs:
                raise ValueError(f"the input {name!r} is missing")
            values[name] = inputs[name]
            if wanted["shape"] is not None:  # otherwise a sequence or a map
                values[name] = np.asarray(inputs[name], wanted["dtype"], order="C")
                if (shape := list(values[name].shape)) != wanted["shape"]:
                    raise ValueError(f"input {name!r} has the shape {shape}, not {wanted['shape']}")
        return values

    def _serve(self, lane: int) -> None:
        _pin(self._masks[lane])
        for request in iter(self._inboxes[lane].get, None):
            self._run(lane, request)

    def _run(self, lane: int, request: _Request) -> None:
        for number in self._lanes[lane]:
            stage, values = self._stages[number], request.values
            try:
                request.wait(self._after[number])
                if not request.errors:
                    results = self._calls[number]([values[name] for name in stage["inputs"]], request.alone)
                    values.update(zip(stage["outputs"], results, strict=True))
            except BaseException as error:  # Ctrl-C too: other lanes wait for this one
                request.errors.append(error)
            request.pending[number].release()

    def _result(self, request: _Request) -> Values:
        request.wait(lane[-1] for lane in self._lanes)
        if request.errors:
            raise request.errors[0]
        return {name: copy.copy(request.values[name]) for name in self.manifest["outputs"]}

    def reset(self) -> None:
        """Put the model's state, if it has any, back to its start."""
        for call in self._calls:
            call.reset()

    def __enter__(self) -> "PlacedModel":
        return self

    def __exit__(self, *_: object) -> None:
        for inbox, thread in zip(self._inboxes, self._threads, strict=False):
            inbox.put(None)
            thread.join()
        self._inboxes = []


def _mask(cores: list[int]) -> set[int] | None:
    """Cores are numbered among those that the process may use."""
    usable = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return {usable[core] for core in cores} if cores and max(cores) < len(usable) else None


def _pin(mask: set[int] | None) -> set[int] | None:
    """Pin the calling thread where the system allows it, and return the mask that undoes that."""
    if mask is not None:
        with suppress(OSError):
            before = os.sched_getaffinity(0)
            os.sched_setaffinity(0, mask)
            return before
    return None


def _load(path: Path, device: Mapping[str, Any]) -> Any:
    if device["backend"] == "onnxruntime":
        return _OnnxRuntime(path, device)
    if path.suffix == ".onnx" and device["target"] == "CPU" and not importlib.util.find_spec("openvino"):
        warnings.warn("OpenVINO is missing; ONNX Runtime takes its place, at another speed", stacklevel=1)
        return _OnnxRuntime(path, {**device, "options": {}})
    import openvino

    return _OpenVino(openvino.Core().compile_model(path, device["target"], _openvino_settings(device)))


class _OnnxRuntime:
    def __init__(self, path: Path, device: Mapping[str, Any]) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = device["threads"] or 0
        # Otherwise its threads spin on after a run, on the cores that the next stage needs.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        wanted, _, index = device["target"].lower().partition(":")
        known = {name.lower(): name for name in onnxruntime.get_available_providers()}
        provider = known.get(wanted.removesuffix("executionprovider") + "executionprovider")
        if provider is None:
            raise ValueError(
                f"ONNX Runtime has no provider {device['target']!r}, only {list(known.values())}"
            )
        options = ({"device_id": index} if index else {}) | {k: str(v) for k, v in device["options"].items()}
        self._session = onnxruntime.InferenceSession(
            path, settings, [(provider, options)], enable_fallback=False
        )
        self._names = [given.name for given in self._session.get_inputs()]

    def __call__(self, inputs: list[Any], reuse_buffers: bool) -> Iterable[Any]:
        return self._session.run(None, dict(zip(self._names, inputs, strict=True)))

    def reset(self) -> None:
        """ONNX has no state."""


class _OpenVino:
    def __init__(self, compiled: Any) -> None:
        self._request = compiled.create_infer_request()
        self.reset = self._request.reset_state
        ports = (*compiled.inputs, *compiled.outputs)
        self._views = None  # with fixed shapes, the request's own buffers save a look-up on every call
        if all(port.partial_shape.is_static and port.element_type.to_string() != "string" for port in ports):
            self._views = [
                [t.data for t in side] for side in (self._request.input_tensors, self._request.output_tensors)
            ]

    def __call__(self, inputs: list[Any], reuse_buffers: bool) -> Iterable[Any]:
        if self._views is None:
            return self._request.infer(inputs).to_tuple()
        for view, array in zip(self._views[0], inputs, strict=True):
            view[...] = array
        self._request.infer(share_outputs=True)
        return self._views[1] if reuse_buffers else [view.copy() for view in self._views[1]]


def _openvino_settings(device: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if device["target"] == "CPU" and device["threads"]:
        # OpenVINO would pin every stage to the first cores.
        settings |= {"INFERENCE_NUM_THREADS": device["threads"], "ENABLE_CPU_PINNING": False}
    return settings | device["options"]


def compile_hetero(folder: Path, devices: Mapping[str, Mapping[str, Any]]) -> Any:
    """model.xml as an openvino.CompiledModel, with the affinities that an IR file cannot hold."""
    import openvino

    affinity = json.loads((folder / "affinity.json").read_text("utf-8"))
    core = openvino.Core()
    targets: dict[str, str] = {}
    settings = {}
    for name, device in devices.items():
        target = device["target"]
        if target == "CPU" and target in settings:  # HETERO tells devices apart by name alone
            kind = "arm" if "arm" in str(core.get_property("CPU", "DEVICE_ARCHITECTURE")).lower() else "intel"
            core.register_plugin(f"openvino_{kind}_cpu_plugin", target := f"CPU{len(targets) + 1}")
        targets[name], settings[target] = target, _openvino_settings(device)
    model = core.read_model(folder / "model.xml")
    for node in model.get_ops():
        node.get_rt_info()["affinity"] = targets[affinity[node.get_friendly_name()]]
    return core.compile_model(model, f"HETERO:{','.join(settings)}", {"DEVICE_PROPERTIES": settings})


def main() -> None:
    parser = argparse.ArgumentParser(description="Run and time the placed model in this folder.")
    parser.add_argument("inputs", nargs="?", help="an .npz file with an array for each input (default: ones)")
    parser.add_argument("outputs", nargs="?", help="an .npz file to write the first run's outputs to")
    args = parser.parse_args()
    with PlacedModel() as model:
        if args.inputs:
            inputs = dict(np.load(args.inputs))
        else:
            inputs = {name: np.ones(x["shape"], x["dtype"]) for name, x in model.manifest["inputs"].items()}
        outputs = model(inputs)
        if args.outputs:
            np.savez(args.outputs, **outputs)
        times: list[float] = []
        while len(times) < 5 or (len(times) < 200 and sum(times) < 1):
            start = time.perf_counter()
            model(inputs)
            times.append(time.perf_counter() - start)
    print(f"measured latency: {statistics.median(times) * 1e3:.3f} ms (median of {len(times)} runs)")


if __name__ == "__main__":
    main()
