"""GPUs and NPUs, through stand-ins that behave as their libraries' documentation and source say."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import openvino as ov
import pytest

import placement as pl
from placement.envs.costs.cache import cached
from placement.envs.executors import (
    backends,
    compile_cache,
    counters,
    onnxruntime_backend,
    openvino_backend,
    openvino_stage,
    timed_parts,
)
from placement.envs.executors.backends import kind_of
from placement.envs.executors.counters import Counters, time_pieces
from placement.envs.executors.runner import openvino_stage as runner
from placement.envs.executors.runner.exported import ExportedModel
from placement.envs.hardware import accelerators
from placement.envs.measure.timer import time_interleaved
from placement.export.files import export
from placement.graphs.formats.pieces import whole
from tests.builders import plan_of
from tests.graphs.formats.samples import parse
from tests.real_devices import load, matmuls


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(timed_parts, "SECONDS_A_PART", 0)
    monkeypatch.setattr(openvino_backend, "BATCH_SECONDS", 0)
    forget()
    yield
    forget()


def forget():
    for remembered in (accelerators.cuda_gpus, backends._describe, openvino_stage.available_targets):
        remembered.cache_clear()


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Eight products, which look equally hard."""
    return load(matmuls(8, 512), tmp_path_factory.mktemp("model"))


# Timing parts


class SimulatedDevice:
    """It has its own clock. A run takes a launch and its ops' times, and a compile takes its time too."""

    SECONDS = np.array([1, 1, 9, 1, 1, 1, 5, 1]) * 1e-3
    LAUNCH = 2e-3

    def __init__(self, monkeypatch, compile_seconds=0.0, refused_inputs=()):
        self.now, self.compiles = 0.0, 0
        self._compile_seconds, self._refused = compile_seconds, refused_inputs
        monkeypatch.setattr(
            timed_parts, "time_interleaved", partial(time_interleaved, clock=lambda: self.now)
        )
        monkeypatch.setattr(timed_parts, "time", SimpleNamespace(monotonic=lambda: self.now))

    def compile(self, graph, piece, device, alone_for):
        self.now, self.compiles = self.now + self._compile_seconds, self.compiles + 1
        if {*piece.inputs, *piece.outputs} & set(self._refused):
            raise pl.PlacementError("this tensor cannot be passed")

        def run(values):
            self.now += self.LAUNCH + self.SECONDS[int(piece.inputs[0][1:]) : int(piece.outputs[0][1:])].sum()

        return SimpleNamespace(new_call=lambda: run)

    def profile(self, graph, counted=()):
        read = Counters(list(counted), self.LAUNCH + self.SECONDS.sum())
        return time_pieces(graph, pl.Device("npu"), lambda *_: read, self.compile)


EACH_OP = [[f"t{number}"] for number in range(1, 9)]


@pytest.mark.parametrize(
    "counted",
    [[], [([], 0.02)], [(["t1"], 0.02)], [(op, 5e-6) for op in EACH_OP], [(op, 5.0) for op in EACH_OP]],
    ids=["none", "unknown names", "one fused block", "only launches", "wrong unit"],
)
def test_missing_or_implausible_counters_are_replaced_by_timed_parts(graph, monkeypatch, counted):
    device = SimulatedDevice(monkeypatch)
    np.testing.assert_allclose(device.profile(graph, counted), device.SECONDS + device.LAUNCH / 8)


def test_plausible_counters_cost_no_more_compiles(graph, monkeypatch):
    device = SimulatedDevice(monkeypatch)
    np.testing.assert_allclose(
        device.profile(graph, zip(EACH_OP, device.SECONDS, strict=True)), device.SECONDS
    )
    assert device.compiles == 0


def test_a_slow_compiler_gets_fewer_parts(graph, monkeypatch):
    device = SimulatedDevice(monkeypatch, compile_seconds=190)
    seconds = device.profile(graph)
    assert device.compiles == 3 and (seconds > 0).all()
    assert seconds.sum() == pytest.approx(device.LAUNCH + device.SECONDS.sum())


@pytest.mark.parametrize("refused", [["t2", "t3"], [f"t{number}" for number in range(1, 9)]])
def test_parts_that_do_not_compile_leave_no_op_free(graph, monkeypatch, refused):
    device = SimulatedDevice(monkeypatch, refused_inputs=refused)
    seconds = device.profile(graph)
    assert (seconds > 0).all() and seconds.sum() == pytest.approx(device.LAUNCH + device.SECONDS.sum())


# OpenVINO


class Forwarding:
    def __init__(self, real, **replaced):
        vars(self).update(replaced, real=real)

    def __getattr__(self, name):
        return getattr(self.real, name)


@pytest.fixture
def intel_laptop(monkeypatch):
    """An NPU whose runtime model has only its ends, an Intel GPU and an NVIDIA one. It gives the compiles."""
    core, compiles = runner.openvino_core(), []
    facts = {
        "NPU": {
            "FULL_DEVICE_NAME": "AI Boost",
            "NPU_DRIVER_VERSION": 1688,
            "SUPPORTED_PROPERTIES": ["PERF_COUNT"],
        },
        "GPU.0": {
            "DEVICE_ARCHITECTURE": "GPU: vendor=0x8086 arch=v12.0.0",
            "GPU_DEVICE_TOTAL_MEM_SIZE": 2**33,
        },
        "GPU.1": {"DEVICE_ARCHITECTURE": "GPU: vendor=0x10de arch=v8.6.0"},
    }

    def get_property(target, name):
        if name not in facts.get(target, {}):
            raise RuntimeError(f"Unsupported configuration key: {name}")
        return facts[target][name]

    def compile_model(model, target, settings):
        compiles.append(settings)
        ends = ov.Model([ov.opset13.constant(np.zeros(1)).output(0)], [])
        return Forwarding(core.compile_model(model, "CPU", settings), get_runtime_model=lambda: ends)

    laptop = Forwarding(
        core, available_devices=["CPU", *facts], get_property=get_property, compile_model=compile_model
    )
    monkeypatch.setattr(runner, "openvino_core", lambda: laptop)
    monkeypatch.setattr(openvino_stage, "core", lambda: laptop)
    return compiles


NPU = pl.Device("npu", backend="openvino", target="NPU", precision="f16")


def test_openvino_lists_only_the_gpus_that_it_supports(intel_laptop):
    found = {device.name: device.memory for device in openvino_backend.find_devices() if not device.cores}
    assert found == {"npu": None, "gpu.0": 2**33}
    assert backends.hardware_of(NPU) == "AI Boost, driver 1688"


def test_an_npus_counters_are_matched_by_their_names(intel_laptop, graph, monkeypatch):
    monkeypatch.setattr(counters, "SHORT_RUN_SECONDS", np.inf)
    seen = []
    monkeypatch.setattr(counters, "_can_be_trusted", lambda read, _: not seen.append(read))
    assert (openvino_backend.time_ops(graph, NPU) > 0).all()
    assert [list(ops) for ops, _ in seen[0].kernels if ops][:8] == EACH_OP


def test_an_npu_takes_an_f32_model_only_when_asked(intel_laptop, graph):
    with pytest.raises(pl.PlacementError, match=r'NPU computes in f16.*precision = "f16"'):
        openvino_backend.time_ops(graph, replace(NPU, precision=None))


@pytest.mark.parametrize(
    ("target", "own", "asked", "hint"),
    [
        ("CPU", "f32", None, "f32"),
        ("GPU", "f32", None, "f32"),
        ("GPU", "f16", None, "f16"),
        ("CPU", "f32", "bf16", "bf16"),
    ],
)
def test_openvino_is_told_the_precision(target, own, asked, hint):
    device = {"target": target, "threads": None, "options": {}, "precision": asked}
    assert runner.openvino_settings({"precision": own}, device)["INFERENCE_PRECISION_HINT"] == hint


def test_an_unsplit_export_on_an_npu_refuses_other_sizes_by_name(intel_laptop, tmp_path):
    graph = load(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path, dims={"n": 2})
    export(graph, pl.Cluster([NPU]), plan_of("npu: y"), "onnx", tmp_path / "out")
    with ExportedModel(tmp_path / "out") as model:
        assert model({"x": [1.0, 2.0]})["y"].tolist() == [-1, -2]
        with pytest.raises(ValueError, match="n is 3; the plan is for n=2"):
            model({"x": [1.0, 2.0, 3.0]})


def test_an_accelerators_compiles_are_cached_up_to_a_size(intel_laptop, graph, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACEMENT_CACHE", str(tmp_path))
    openvino_backend.compile_stage(graph, whole(graph), NPU, None)
    (blob,) = Path(intel_laptop[0]["CACHE_DIR"]).iterdir()
    (old := blob.with_name("old.blob")).write_bytes(b"old")
    os.utime(old, (0, 0))
    monkeypatch.setattr(compile_cache, "MAX_BYTES", blob.stat().st_size)
    openvino_backend.compile_stage(graph, whole(graph), NPU, None)
    assert list(blob.parent.iterdir()) == [blob]
    monkeypatch.setenv("PLACEMENT_CACHE", str(blob))  # no folder can be made there
    openvino_backend.compile_stage(graph, whole(graph), NPU, None)
    assert "CACHE_DIR" not in intel_laptop[-1]


# CUDA and ONNX Runtime


class CudaDriver:
    def __init__(self, models, version=12040):
        self.models, self.version = models, version

    def cuInit(self, flags):
        return 0 if self.models else 100  # CUDA_ERROR_NO_DEVICE

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.models)

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuDeviceGet(self, handle, number):
        handle._obj.value = number

    def cuDeviceGetName(self, name, length, handle):
        name.value = self.models[handle.value].encode()

    def cuDeviceTotalMem_v2(self, memory, handle):
        memory._obj.value = 24 * 2**30


@pytest.fixture
def cuda(monkeypatch):
    """Installs onnxruntime-gpu and a driver with these GPUs, and gives the accelerators that are found."""

    def install(*models, **driver):
        forget()
        ctypes = Forwarding(accelerators.ctypes, CDLL=lambda name: CudaDriver(models, **driver))
        monkeypatch.setattr(accelerators, "ctypes", ctypes)
        return [device for device in onnxruntime_backend.find_devices() if not device.cores]

    providers = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    return install


def test_each_gpu_is_listed_once(cuda):
    found = [(device.name, device.target, device.memory) for device in cuda("L4", "L4")]
    assert found == [("ort-cuda", "CUDA", 24 * 2**30), ("ort-cuda1", "CUDA:1", 24 * 2**30)]
    assert cuda() == []


def test_each_directml_adapter_is_listed(monkeypatch):
    def adapter(number, name):
        device = SimpleNamespace(metadata={"Description": name}, vendor="", device_id=0)
        return SimpleNamespace(
            ep_name="DmlExecutionProvider", ep_options={"device_id": number}, device=device
        )

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["DmlExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: [adapter("1", "Radeon"), adapter("0", "Iris")])
    found = {d.target: backends.hardware_of(d) for d in onnxruntime_backend.find_devices() if not d.cores}
    assert found == {"Dml": "Iris", "Dml:1": "Radeon"}


def test_equal_gpus_share_a_profile_until_the_model_or_the_driver_changes(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACEMENT_CACHE", str(tmp_path))
    numbers = iter(range(100))

    def profile(*devices):
        return cached("ops", devices, lambda: {"number": next(numbers)})["number"]

    first, second, other, fourth = cuda("L4", "L4", "T4", "L4")
    assert [profile(first), profile(second), profile(other)] == [0, 0, 1]
    assert profile(first, second) != profile(first, fourth)  # they may be wired differently
    assert profile(*cuda("L4", version=13000)) == 4
    assert profile(*cuda("A10")) == 5
    assert kind_of(second) != kind_of(fourth)  # absent now, so nothing says that they are equal


def test_cuda_is_profiled_in_parts_and_ops_that_it_leaves_to_the_cpu_are_kept_off(cuda, graph, monkeypatch):
    real, loaded = onnxruntime.InferenceSession, []

    def session(source, settings, providers, enable_fallback, disabled_optimizers):
        assert loaded and not enable_fallback and providers[0][1]["use_tf32"] == "0"
        on_cpu = real(source, settings, ["CPUExecutionProvider"])
        loaded.append([end.name for end in on_cpu.get_inputs()])

        def end_profiling():
            trace = Path(on_cpu.end_profiling())
            events = json.loads(trace.read_text())
            for event in events:
                if event["cat"] == "Node" and not event["name"].startswith("t4_"):
                    event["dur"], event["args"]["provider"] = 5, "CUDAExecutionProvider"
            trace.write_text(json.dumps(events))
            return trace

        return Forwarding(on_cpu, end_profiling=end_profiling, get_providers=lambda: [providers[0][0]])

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: loaded.append("libraries"))
    monkeypatch.setattr(counters, "SHORT_RUN_SECONDS", 0)
    seconds = onnxruntime_backend.time_ops(graph, *cuda("L4"))
    assert np.isinf(seconds).tolist() == [n == 3 for n in range(8)] and (seconds > 0).all()
    assert [x for x in loaded if x != "libraries"][1:] == [[f"t{n}"] for n in range(8) if n != 3]
