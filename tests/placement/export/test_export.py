"""Each export runs in a new process that cannot import this package."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import placement as pl
from placement.envs.executors.runner.exported import ExportedModel
from placement.envs.executors.runner.openvino_stage import openvino_core
from placement.export import files
from placement.graphs.formats.onnx import data as onnx_data
from tests.builders import plan_of, two_devices
from tests.conftest import ROOT, SAMPLES
from tests.graphs.formats import samples
from tests.graphs.formats.test_onnx import UNUSUAL

SPLIT = ("A: a", "B: d e", "A: b c", "A: y")
SAMPLE = SAMPLES / "export-v1"

ALONE = """
import os, runpy, sys
for name in sys.argv.pop(1).split():
    sys.modules[name] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""


def cores(first="openvino", second="openvino", **settings):
    pairs = enumerate(zip("AB", (first, second), strict=True))
    options = {"openvino": {"INFERENCE_PRECISION_HINT": "f32"}, "onnxruntime": {}}
    devices = [pl.Device(name, backend=kind, cores=(i,), options=options[kind]) for i, (name, kind) in pairs]
    return pl.Cluster(devices, **settings)


@pytest.fixture
def export(cli, tmp_path):
    def run(model, stages, cluster, target, folder="déployé ici"):
        path = model if isinstance(model, Path) else samples.save(model, tmp_path)
        stages = plan_of(*stages).stages if isinstance(stages[0], str) else stages
        pl.Plan(stages, cluster).save(tmp_path / "plan.json")
        outcome = cli("export", path, tmp_path / "plan.json", "--to", target, "-o", tmp_path / folder)
        return path, tmp_path / folder, outcome

    return run


def assert_runs_alone(path, folder, absent=""):
    graph = pl.load_graph(path)
    inputs, arrays = samples.inputs_for(graph), [folder.parent / name for name in ("in.npz", "out.npz")]
    np.savez(arrays[0], **inputs)
    command = [sys.executable, "-I", "-c", ALONE, f"placement onnx {absent}", folder / "placed_model.py"]
    done = subprocess.run([*command, *arrays], capture_output=True, text=True, cwd=folder.parent)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("measured latency")
    for name, expected in zip(graph.outputs, samples.run_file(path, inputs), strict=True):
        np.testing.assert_allclose(np.load(arrays[1])[name], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("target", "cluster", "absent"),
    [
        ("openvino", cores(), "onnxruntime"),
        ("openvino", cores(execution="sequential"), "onnxruntime"),
        ("onnx", cores("openvino", "onnxruntime"), ""),
        ("onnx", cores(), "openvino"),
        ("onnx", two_devices(), "openvino"),
    ],
    ids=["openvino", "hetero", "two runtimes", "openvino absent", "described devices"],
)
def test_an_export_runs_alone_and_matches(export, target, cluster, absent):
    path, folder, outcome = export(samples.diamond(), SPLIT, cluster, target)
    assert outcome.status == 0, outcome.err
    assert ("only described" in outcome.err) == (not cluster.is_real)
    assert_runs_alone(path, folder, absent)


def test_hetero_really_splits(export):
    _, folder, _ = export(samples.diamond(), SPLIT, cores(), "openvino")
    with ExportedModel(folder, hetero=True) as model:
        compiled = model.stages[0].compiled
    assert len(compiled.get_property("EXECUTION_DEVICES")) == 2
    assert json.loads((folder / "affinity.json").read_text())["d"] == "B"


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_stages_overlap_on_their_own_threads(export, target):
    """The two branches wait for each other, so this ends only if they run at the same time."""
    _, folder, _ = export(samples.diamond(), SPLIT, cores(), target)
    both = threading.Barrier(2, timeout=600)
    with ExportedModel(folder) as model:
        (calls,) = model._choices[-1].route.scheduler().idle
        for number in (1, 2):
            assert model.stages[number].compiled.get_property("INFERENCE_NUM_THREADS") == 1
            calls[number] = lambda values, call=calls[number]: (both.wait(), call(values))
        assert model({"x": samples.noise(2, 8)})["y"].shape == (2, 8)


def test_calls_and_streams_keep_their_results(export):
    path, folder, _ = export(samples.diamond(), SPLIT, cores(), "openvino")
    requests = [{"x": samples.noise(2, 8) * scale} for scale in range(6)]
    expected = [samples.run_file(path, inputs)[0] for inputs in requests]
    with ExportedModel(folder) as model:
        with pytest.raises(ValueError, match=r"'x' has the shape \[3, 8\], not \[2, 8\]"):
            model({"x": samples.noise(3, 8)})
        for results in (list(map(model, requests)), list(model.stream(requests))):
            np.testing.assert_allclose([r["y"] for r in results], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "target", "backend"),
    [
        ("sequence", "onnx", "onnxruntime"),
        ("data-dependent shape", "openvino", "openvino"),
        ("outputs that no op computes", "onnx", "openvino"),
        ("outputs that no op computes", "openvino", "openvino"),
    ],
)
def test_unusual_values_cross_between_stages(export, tmp_path, kind, target, backend):
    graph = pl.load_graph(path := samples.save(UNUSUAL[kind], tmp_path))
    stages = [pl.Stage("AB"[number % 2], [op.name]) for number, op in enumerate(graph.ops)]
    _, folder, outcome = export(path, stages, cores(backend, backend), target)
    assert outcome.status == 0, outcome.err
    inputs = samples.inputs_for(graph)
    has_fixed_shapes = all(tensor.shape is not None for tensor in graph.tensors.values())
    for hetero in {False, target == "openvino" and has_fixed_shapes}:
        with ExportedModel(folder, hetero=hetero) as model:
            for found, expected in zip(model(inputs).values(), samples.run_file(path, inputs), strict=True):
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", ["onnx", "openvino"])
@pytest.mark.parametrize("split", [True, False])
def test_several_models_answer_one_request(cli, tmp_path, target, split):
    """Both models call their input x and their output y, and only the second takes a range of sizes."""
    text = "g (float[n, 8] x) => (float[n, 4] y) { a = MatMul(x, w)  y = Tanh(a) }"
    models = {"first": samples.diamond(), "second": samples.parse(text, w=samples.noise(8, 4))}
    paths = {name: samples.save(model, tmp_path, name) for name, model in models.items()}
    graph = pl.load_graph(list(paths.values()), dims={"n": (1, 5)})
    first, second = ([op for op in graph.position if op.startswith(name)] for name in models)
    stages = [pl.Stage("A", first), pl.Stage("B", second)] if split else [pl.Stage("A", first + second)]
    pl.Plan(stages, cores(), shapes=graph.source.dims).save(plan := tmp_path / "plan.json")
    outcome = cli("export", *paths.values(), plan, "--to", target, "-o", tmp_path / "out")
    assert outcome.status == 0, outcome.err

    requests = [{"first/x": samples.noise(2, 8) * n, "second/x": samples.noise(n, 8)} for n in (1, 2, 5)]
    with runpy.run_path(str(tmp_path / "out" / "placed_model.py"))["PlacedModel"]() as model:
        assert len(model.stages) == len(models)
        results = [*map(model, requests), *model.stream(requests)]
        with pytest.raises(ValueError, match="'second/x' are missing"):
            model({"first/x": samples.noise(2, 8)})
    for inputs, outputs in zip(requests * 2, results, strict=True):
        assert list(outputs) == ["first/y", "second/y"]
        for name, path in paths.items():
            (expected,) = samples.run_file(path, {"x": inputs[f"{name}/x"]})
            np.testing.assert_allclose(outputs[f"{name}/y"], expected, rtol=1e-4, atol=1e-4)


def test_state_is_kept_and_reset(export):
    stages = ("A: before", "B: read sum", "B: store", "A: after")
    _, folder, _ = export(samples.running_sum(), stages, cores(), "openvino")
    with ExportedModel(folder) as model:
        (name,) = model.manifest["outputs"]
        totals = [model({"x": [1]})[name].item() for _ in range(3)]
        model.reset()
        assert [*totals, model({"x": [1]})[name].item()] == [1, 2, 3, 1]


@pytest.mark.parametrize("target", ["onnx", "openvino"])
@pytest.mark.parametrize("split", [True, False])
def test_odd_names_stay_data(export, target, split):
    model = samples.diamond()
    for node, name in zip(
        model.graph.node, ['"""\nraise SystemExit', "<&'>", "a, b", "é\t", " ", "../x"], strict=True
    ):
        node.name = name
    names = [node.name for node in model.graph.node]
    stages = [pl.Stage("A", names[:3]), pl.Stage("B", names[3:])] if split else [pl.Stage("A", names)]
    path, folder, _ = export(model, stages, cores(), target)
    assert "SystemExit" not in (folder / "placed_model.py").read_text()
    inputs = {"x": samples.noise(2, 8)}
    with ExportedModel(folder, hetero=target == "openvino") as placed:
        np.testing.assert_allclose(
            placed(inputs)["y"], samples.run_file(path, inputs)[0], rtol=1e-4, atol=1e-4
        )


def test_stages_share_one_copy_of_external_weights(export, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_data, "SMALL_BYTES", 100)
    reference = samples.save(samples.diamond(), tmp_path, "reference")
    onnx.save(samples.diamond(), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    _, folder, _ = export(path, SPLIT, two_devices(), "onnx")
    (weights,) = folder.glob("*.data")
    assert weights.read_bytes() == samples.noise(8, 8).tobytes()  # which two stages use
    assert_runs_alone(reference, folder)


def test_a_new_export_replaces_only_the_old_one(export):
    _, folder, _ = export(samples.diamond(), SPLIT, two_devices(), "onnx")
    (folder / "notes.txt").write_text("mine")
    export(samples.diamond(), ["A: a b c d e y"], two_devices(), "onnx")
    before = {file.name: file.read_bytes() for file in folder.glob("*.*")}
    assert sorted(before) == ["manifest.json", "model.onnx", "notes.txt", "placed_model.py"]
    assert len(list(folder.glob("runner_*"))) == 1
    outcome = export(samples.running_sum(), ["A: before read sum", "B: store after"], cores(), "openvino")[2]
    assert (outcome.status, "must be in one stage" in outcome.err) == (2, True)
    assert {file.name: file.read_bytes() for file in folder.glob("*.*")} == before


def test_refusals_name_the_cause_and_write_nothing(export, tmp_path):
    path, _, outcome = export(samples.diamond(), ["A: a b c d e y"], two_devices(), "onnx", folder=".")
    assert (outcome.status, "'model.onnx', which no export wrote" in outcome.err) == (2, True)
    assert onnx.load(path) == samples.diamond()
    assert "is a file" in export(path, SPLIT, two_devices(), "onnx", folder="model.onnx")[2].err
    _, folder, outcome = export(samples.running_sum(), ["A: before read sum store after"], cores(), "onnx")
    assert (outcome.status, "needs an ONNX model" in outcome.err, folder.exists()) == (2, True, False)


def test_a_stored_export_opens_and_a_newer_one_is_refused(tmp_path):
    with ExportedModel(SAMPLE) as model:
        assert model({"x": [-1, 2]})["y"].tolist() == [0, -2]
    manifest = shutil.copytree(SAMPLE, tmp_path / "newer") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 4'))
    with pytest.raises(ValueError, match="manifest version 4 is newer"):
        ExportedModel(manifest.parent)


def test_a_stored_export_with_ranges_opens():
    with ExportedModel(SAMPLE.with_name("export-v2")) as model:
        assert model({"x": [-1]})["y"].tolist() == [0]
        assert model({"x": [-1, 2, 3], "scale": 10})["y"].tolist() == [0, 20, 30]


def test_an_export_that_a_new_process_cannot_read_is_refused_by_its_op(export):
    """Listing the devices loads the NPU plugin, after which this process alone can read the op from IR."""
    assert "CPU" in openvino_core().available_devices
    text = """g (float[1, 1, 32] q, float[1, 1, 32] k, float[1, 1, 32] v, float[1, 2, 3, 16] keys,
        float[1, 2, 3, 16] values, int32[1] lengths, int32 total) => (float[1, 1, 32] y) {
        y, a, b = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
            q, k, v, keys, values, lengths, total) }"""
    model = samples.parse(text, imports=', "com.microsoft": 1')
    _, folder, outcome = export(model, ["A: y"], cores("onnxruntime"), "openvino")
    assert (outcome.status, "GroupQueryAttention" in outcome.err, folder.exists()) == (1, True, False)


def test_a_provider_that_does_not_start_is_an_error(monkeypatch):
    """ONNX Runtime's own build for the CPU stands in for one whose CUDA libraries are missing."""
    real, preloaded = onnxruntime.InferenceSession, []
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda path, *_, **__: real(path))
    with pytest.raises(RuntimeError, match="could not start its CUDAExecutionProvider"):
        ExportedModel(SAMPLE, devices={name: {"target": "CUDA:1"} for name in "AB"})
    assert preloaded


@pytest.mark.parametrize(("target", "name"), [("onnx", "stage1.onnx"), ("openvino", "stage1.xml")])
def test_a_write_that_fails_names_its_file(tmp_path, target, name):
    resource = pytest.importorskip("resource")
    graph = pl.load_graph(samples.save(samples.diamond(), tmp_path))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(pl.InputError, match=f"out.{name}: cannot be written"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
            files.export(graph, cores(), plan_of(*SPLIT), target, tmp_path / "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not (tmp_path / "out").exists()


KILLED = """
import os, sys
from placement.export import folder
moves, move = iter(range(int(sys.argv[3]))), os.replace
os.replace = lambda *paths: move(*paths) if next(moves, None) is not None else os._exit(9)
with folder.replacing(sys.argv[1]) as draft:
    folder.shutil.copytree(sys.argv[2], draft, dirs_exist_ok=True)
"""


def test_a_killed_export_leaves_one_whole_export_and_the_next_leaves_no_draft(export, tmp_path):
    def squared(factor):
        return samples.parse(
            "g (float[1] x) => (float[1] y) { a = Mul(x, k)  y = Mul(a, k) }", k=np.float32([factor])
        )

    _, old, _ = export(squared(2), ("A: a", "B: y"), two_devices(), "onnx", "old")
    _, new, _ = export(squared(3), ("A: a", "B: y"), two_devices(), "onnx", "new")
    answers, moves = [], len(list(new.rglob("*.*"))) + 2
    for count in (0, 1, *range(moves - 5, moves + 1)):
        folder = shutil.copytree(old, tmp_path / f"killed{count}")
        status = subprocess.run([sys.executable, "-c", KILLED, folder, new, str(count)], cwd=ROOT).returncode
        assert (status, bool(list(folder.glob(".draft-*")))) == ((9, True) if count < moves else (0, False))
        with runpy.run_path(str(folder / "placed_model.py"))["PlacedModel"]() as model:
            answers.append(model({"x": [1.0]})["y"].item())
    assert answers == sorted(answers) and set(answers) == {4, 9}  # a mixture would give 6
    folder = tmp_path / f"killed{moves - 2}"
    assert export(squared(2), ("A: a", "B: y"), two_devices(), "onnx", folder.name)[2].status == 0
    assert sorted(os.listdir(folder)) == sorted(os.listdir(old))
