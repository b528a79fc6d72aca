"""`run`, `devices` and `profile`, with `place` on real devices."""

import numpy as np
import pytest

import placement as pl
from placement.cli import build_parser
from placement.envs.executors import openvino_backend
from placement.envs.measure import bench
from placement.proof import earlier_runs
from tests.builders import plan_of
from tests.graphs.formats.samples import noise, parse, save
from tests.placement.proof.scripted import shorten
from tests.real_devices import cluster_file, matmuls, shared_constant

QUICK = ("--seconds", 0.01)
ORT = 'backend = "onnxruntime"\ntarget = "CPUExecutionProvider"'


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    shorten(monkeypatch)
    monkeypatch.setattr(earlier_runs, "STALE_SECONDS", 60.0)  # a busy machine must not renew a profile


@pytest.fixture
def split(tmp_path):
    """The arguments that run a plan written by hand."""
    plan_of("A: p", "B: q", "A: y").save("plan.json")
    return "run", save(shared_constant(), tmp_path), "plan.json", "--cluster", cluster_file(tmp_path), *QUICK


def place_and_run(cli, model, *flags):
    placed = cli("place", model, "-o", "plan.json", "--method", "heft", "--json", *flags).json
    return placed, cli("run", model, "plan.json", "--json", *QUICK).json


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_place_then_run_on_this_machine(objective, cli, tmp_path):
    placed, ran = place_and_run(cli, save(shared_constant(), tmp_path), "--objective", objective)
    assert placed["outputs_match"] is True and ran["outputs_match"] is True
    assert ran["objective"] == objective and ran["predicted_seconds"] == placed["predicted_seconds"]
    assert 0 < ran["spread_seconds"]["min"] <= ran["measured_seconds"] <= ran["spread_seconds"]["max"]
    assert ran["baseline_measured_seconds"] > 0 and placed["busy_measured_seconds"] > 0
    assert {"unsplit on cpu", "unsplit on ort-cpu"} <= {trial["plan"] for trial in placed["trials"]}


@pytest.mark.parametrize("flags", [(), ("--hetero",)])
def test_given_inputs_give_the_right_outputs(flags, split, cli):
    np.savez("in.npz", x=(x := noise(2, 8)))
    done = cli(*split, "--inputs", "in.npz", "--outputs", "out.npz", *flags)
    assert done.status == 0, done.err
    assert all(words in done.out for words in ("Outputs match", "p90", "Measured gain", "Predicted latency"))
    np.testing.assert_allclose(np.load("out.npz")["y"], np.maximum(x + noise(8), 0) * noise(8), atol=0.05)


def test_a_mismatch_is_exit_1(split, cli, monkeypatch):
    def compare(self, expected, behind):
        return bench.compare_outputs({"y": -self.arrays["y"]}, expected.arrays)

    monkeypatch.setattr(bench.Outputs, "compare", compare)
    done = cli(*split, "--json")
    assert done.status == 1 and '"outputs_match": false' in done.out and "'y' differ" in done.err


def test_pieces_of_a_model_too_large_for_one_device_match(cli, tmp_path):
    model, small = save(matmuls(4, 500), tmp_path), 'backend = "openvino"\nmemory = "2.5 MB"'
    placed, ran = place_and_run(cli, model, "--cluster", cluster_file(tmp_path, small, small))
    assert [device["ops"] for device in placed["devices"].values()] == [2, 2]
    assert ran["outputs_match"] is True and ran["baseline_measured_seconds"] is None
    smaller = small.replace("2.5", "1.5")
    done = cli("run", model, "plan.json", "--cluster", cluster_file(tmp_path, smaller, smaller))
    assert done.status == 1 and "does not fit" in done.err


def only_for_onnxruntime():
    text = """g (float[2, 3] x) => (float[2, 3] y, seq(map(int64, float)) z) {
        r = Relu(x)  n = ai.onnx.ml.Binarizer<threshold=0.5>(r)  y = Neg(n)
        z = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2, 3]>(y) }"""
    return parse(text, imports=', "ai.onnx.ml": 3')


def test_a_model_that_openvino_cannot_read_is_placed_and_run(cli, tmp_path):
    placed, ran = place_and_run(cli, save(only_for_onnxruntime(), tmp_path))
    assert ran["outputs_match"] is True and ran["baseline"].startswith("ort-")
    assert "cpu" in placed["devices"]


def test_openvino_still_takes_the_ops_that_it_knows(cli, tmp_path):
    model = save(only_for_onnxruntime(), tmp_path)
    cluster = cluster_file(tmp_path, b=ORT, more='[[pin]]\ntype = "Relu"\ndevice = "A"')
    _, ran = place_and_run(cli, model, "--cluster", cluster)
    placed = pl.load_plan("plan.json").devices
    assert (placed["r"], placed["z"]) == ("A", "B") and ran["outputs_match"] is True


def test_an_op_that_no_device_runs_is_named(cli, tmp_path):
    done = cli("profile", save(only_for_onnxruntime(), tmp_path), "--cluster", cluster_file(tmp_path))
    assert done.status == 2 and "model.onnx" in done.err and "ZipMap" in done.err


def test_a_model_that_needs_particular_inputs_asks_for_them(cli, tmp_path):
    text = "g (float[6] x, int64[2] s) => (float[a, b] y) { r = Relu(x)  y = Reshape(r, s) }"
    command = ("profile", save(parse(text), tmp_path), "--cluster", cluster_file(tmp_path, ORT, ORT))
    done = cli(*command)
    assert done.status == 2 and "--inputs" in done.err
    np.savez("in.npz", x=noise(6), s=[2, 3])
    assert cli(*command, "--inputs", "in.npz", "--json").json["devices"]["A"]["supported_ops"] == 2


def test_random_outputs_are_not_called_a_match(cli, tmp_path):
    model = save(
        parse("g (float[64] x) => (float[64] y) { n = RandomNormalLike(x)  y = Add(x, n) }"), tmp_path
    )
    plan_of("A: n", "B: y").save("plan.json")
    done = cli("run", model, "plan.json", "--cluster", cluster_file(tmp_path, ORT, ORT), "--json", *QUICK)
    assert done.json["outputs_match"] is None and "change from run to run" in done.err


@pytest.mark.parametrize(
    ("b", "flags", "message"),
    [
        ("", (), "'B' are described"),
        (ORT, ("--hetero",), "only OpenVINO devices"),
        ('backend = "openvino"\ntarget = "TPU"', (), "unknown OpenVINO target"),
        ('backend = "jax"', (), "cannot run"),
        (ORT, ("--inputs", "plan.json"), "plan.json: not an .npz"),
        (ORT, ("--outputs", "plan.json"), "is an input"),
    ],
)
def test_bad_input_is_exit_2(b, flags, message, split, cli, tmp_path):
    cluster_file(tmp_path, b=b)
    done = cli(*split, *flags)
    assert (done.status, done.out) == (2, "") and message in done.err


def test_profile_shows_and_saves_what_simulate_then_uses(split, cli):
    _, model, plan, _, cluster, *_ = split
    done = cli("profile", model, "--cluster", cluster, "-o", "profile.json")
    assert done.status == 0 and "3 of 3" in done.out and "latency" in done.out
    command = ("simulate", model, plan, "--cluster", cluster, "--json")
    from_file = cli(*command, "--profile", "profile.json").json["predicted_seconds"]
    assert from_file == pytest.approx(cli(*command).json["predicted_seconds"])


def test_devices_checks_each_pair_and_writes_a_cluster(cli):
    found = cli(
        "devices", "--backend=openvino", "--backend=onnxruntime", "--check", "-o", "c.toml", "--json"
    ).json
    names = [device["name"] for device in found["devices"]]
    assert {"cpu", "ort-cpu"} <= set(names) and list(pl.load_cluster("c.toml").names) == names
    assert len(found["checks"]) == len(names) * (len(names) - 1) // 2
    assert all(check["outputs_match"] for check in found["checks"])


def test_a_device_that_fails_its_check_is_exit_1(cli, monkeypatch):
    broken = pl.Device("broken", backend="openvino", options={"NUM_STREAMS": "many"})
    monkeypatch.setattr(openvino_backend, "find_devices", lambda: [broken])
    done = cli("devices", "--backend", "openvino", "--check")
    assert done.status == 1 and "FAILED" in done.out


def test_a_plan_typed_before_its_model_is_read_as_meant(split, cli):
    _, model, plan, *flags = split
    done = cli("run", plan, model, *flags, "--json")
    assert done.json["outputs_match"] is True and "the order is MODEL PLAN" in done.err


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        (["a=2,b=3"], {"a": 2, "b": 3}),
        (["a = 2; b=0", "a=2"], {"a": 2, "b": 0}),
        (["past + 1=8:256 x.0=4:4"], {"past + 1": (8, 256), "x.0": 4}),
        (["a=1,000"], "expected NAME=N"),
        (["a=8-256"], "LOW:HIGH"),
        (["a=9:2"], "runs backwards"),
        (["a=1", "a=2"], "two sizes"),
    ],
)
def test_sizes_as_people_type_them(typed, read, cli):
    words = ["inspect", "m.onnx", *(f"--dim={text}" for text in typed)]
    if isinstance(read, dict):
        assert dict(build_parser().parse_args(words).dim) == read
    else:
        assert (done := cli(*words)).status == 2 and read in done.err


def test_several_models_share_the_limits_and_one_plan_in_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    models = [save(matmuls(1, 500), tmp_path, name) for name in ("encoder", "reranker")]
    small = f'{ORT}\nmemory = "1.5 MB"'
    flags = ("--cluster", cluster_file(tmp_path, small, small), "--method", "heft", "--json")
    placed = cli("place", *models, "--output=~/pair.json", *flags).json
    assert [device["ops"] for device in placed["devices"].values()] == [1, 1]
    assert cli("run", *models, tmp_path / "pair.json", "--json", *QUICK).json["outputs_match"] is True
    assert cli("export", *models, "pair.json", "--to", "onnx", "-o", "out").status == 0
    assert "is an input" in cli("place", *models, "-o", models[1]).err


def test_a_plan_on_this_machines_onnxruntime_cores_runs_through_hetero(cli, tmp_path):
    plan_of("ort-cpu: p", "cpu: q y").save("plan.json")
    done = cli("run", save(shared_constant(), tmp_path), "plan.json", "--hetero", "--json", *QUICK)
    assert done.json["outputs_match"] is True and list(done.json["precisions"]) == ["cpu"]
