"""compare, with policy files and on real devices."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import placement as pl
from placement.envs.executors import unsplit_plan
from placement.envs.measure.timer import Measurement
from placement.proof import rivals
from tests.builders import CLUSTER_TEXT, plan_of, profile_text
from tests.conftest import SAMPLES
from tests.graphs.formats.samples import save
from tests.real_devices import CLUSTERS, cluster_file, even_problem, load, shared_constant

QUICK = "--seeds", 1, "--budget", 20, "--measure", "--measure-seconds", 0.01


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.txt").write_text(profile_text())
    Path("lab.toml").write_text(CLUSTER_TEXT)


def test_policy_files_label_their_rows(cli):
    Path("more").mkdir()
    paths = ["my policy", str(Path("more", "b.safetensors"))]
    for path in paths:
        shutil.copy(SAMPLES / "policy-trained-v1.safetensors", path)
    words = "compare", "model.txt", "--cluster", "lab.toml", "--seeds", 1, "--budget", 2, "--methods"
    rows = cli(*words, "single, my policy,more", "--json").json["summary"]
    assert [row["method"] for row in rows] == ["single", *paths]
    problem = pl.Problem(pl.load_graph("model.txt"), pl.load_cluster("lab.toml"))
    expected = pl.place(problem, pl.load_policy(paths[0]), budget=2).results["predicted_seconds"]
    assert (rows[1]["predicted_seconds"], rows[1]["measured_seconds"]) == (expected, None)
    assert "absent.safetensors: No such file" in cli(*words, "absent.safetensors").err
    assert "did you mean 'heft'" in cli(*words, "heftt").err
    assert "is an input" in cli(*words, "my policy", "--csv", "my policy").err
    assert "model: --measure needs a model that can run" in cli(*words, "heft", "--measure").err


def test_one_command_times_each_device_hetero_and_each_method(cli, tmp_path):
    third = '[[device]]\nname = "C"\nbackend = "onnxruntime"\nunsupported = ["Relu"]'
    words = save(shared_constant(), tmp_path), "--cluster", cluster_file(tmp_path, more=third), *QUICK
    found = cli("compare", *words, "--methods", "heft,random", "--csv", "runs.csv", "--json").json
    rows = {row["method"]: row for row in found["summary"]}
    assert list(rows) == ["A alone", "B alone", "C alone", "HETERO:A,B", "HETERO:B,A", "heft", "random"]
    assert rows.pop("C alone")["failed"] == 1
    assert all(row["measured_seconds"] > 0 and not row["failed"] for row in rows.values())
    assert [name for name, row in rows.items() if not row["predicted_seconds"]] == [
        "HETERO:A,B",
        "HETERO:B,A",
    ]
    assert max(rows[f"{name} alone"]["measured_speedup"] for name in "AB") == 1
    with open("runs.csv", newline="") as file:
        assert float(list(csv.DictReader(file))[-1]["measured_seconds"]) == rows["random"]["measured_seconds"]


def test_hetero_places_the_model_itself_on_its_first_device(tmp_path):
    graph = load(shared_constant(), tmp_path)
    assert rivals.hetero_devices(even_problem(graph, CLUSTERS["mixed"])) == []
    plugins = CLUSTERS["openvino"].devices
    _, device = rivals.hetero_devices(even_problem(graph, pl.Cluster(plugins)))
    with pl.compile_plan(graph, unsplit_plan(graph, device.name), pl.Cluster([*plugins, device])) as runnable:
        assert runnable({"x": np.ones((2, 8), np.float32)})["y"].shape == (2, 8)
        (stage,) = runnable.runner.stages
        assert stage.compiled.get_property("HETERO_NUMBER_OF_SUBMODELS") == 1
        assert list(stage.compiled.get_property("EXECUTION_DEVICES")) == ["CPU"]


def test_hetero_gets_each_plugin_once(tmp_path):
    def names(*devices):
        problem = even_problem(load(shared_constant(), tmp_path), pl.Cluster(devices))
        return [device.name for device in rivals.hetero_devices(problem)]

    cores = {"core0": (0,), "core1": (1,), "cpu": (0, 1)}
    cpus = [pl.Device(name, backend="openvino", cores=own) for name, own in cores.items()]
    gpu = pl.Device("gpu", backend="openvino", target="GPU")
    assert names(*cpus, gpu) == ["HETERO:gpu,cpu", "HETERO:cpu,gpu"]
    assert names(*cpus) == ["HETERO:core0,core1", "HETERO:core1,core0"]
    assert names(*cpus[1:]) == names(gpu) == []


def test_later_heats_are_put_on_the_scale_of_the_first():
    first, second, third = (plan_of(f"{device}: a") for device in "ABC")
    earlier = {first: Measurement((1.0,)), second: Measurement((3.0,))}
    slowed = rivals._on_one_scale(earlier, {first: Measurement((2.0,)), third: Measurement((8.0,))})
    assert [timed.seconds for timed in slowed.values()] == [1, 3, 4]
