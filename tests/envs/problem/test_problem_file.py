import json
from pathlib import Path

import numpy as np
import pytest

import placement as pl
from placement.envs.problem.costs import Costs
from tests.builders import diamond, plan_of, random_graph, two_devices
from tests.conftest import SAMPLES
from tests.graphs.formats import samples


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def again(problem):
    problem.save("problem.json")
    return pl.load_problem("problem.json")


def profiled(objective="throughput"):
    """With every figure that a profile gives."""
    links = np.array([[0, 2e-3], [3e-3, 0]]), np.array([[np.inf, 1e9], [2e9, np.inf]])
    seconds = np.array([[1, 2], [10, np.inf], [10, 5], [1, 1]]) / 1e3
    costs = Costs(seconds, ("profiled",) * 2, np.array([1e-4, 2e-4]), *links, np.arange(4) / 1e4, ("a note",))
    cluster = pl.Cluster(
        [pl.Device(name, backend="openvino") for name in "AB"], pins=[pl.Rule("a", devices="A")]
    )
    return pl.Problem(diamond(), cluster, costs=costs, objective=objective)


def assert_alike(found, problem):
    assert (found.graph.fingerprint, found.graph.name) == (problem.graph.fingerprint, problem.graph.name)
    assert (found.cluster.names, found.objective) == (problem.cluster.names, problem.objective)
    assert (found.costs.sources, found.costs.error) == (problem.costs.sources, problem.costs.error)
    assert [op.attributes for op in found.graph.ops] == [op.attributes for op in problem.graph.ops]
    for name in type(problem.tables).__annotations__:
        ours, theirs = getattr(found.tables, name), getattr(problem.tables, name)
        np.testing.assert_array_equal(ours, np.round(theirs) if name == "capacity" else theirs, name)


def test_every_kind_of_problem_comes_back_the_same(tmp_path):
    gpus = pl.Cluster([pl.Device("a", model="L4"), pl.Device("b", model="T4")])
    for problem in [
        profiled(),
        pl.Problem(pl.load_graph(samples.save(samples.diamond(), tmp_path)), gpus),
        pl.Problem(random_graph(np.random.default_rng(0), 20), two_devices(memory=1e9)),
        pl.Problem(pl.load_graph("family:cnn/test/0/30"), two_devices()),
        *pl.problems(ops=30, regime="all", count=12),
    ]:
        found = again(problem)
        assert_alike(found, problem)
        assert_alike(again(found), problem)
        assert set(found.notes) == set(problem.notes)


def test_the_sample_of_version_1_opens():
    problem = pl.load_problem(SAMPLES / "problem-v1.json")
    assert_alike(problem, profiled())
    assert "a note" in problem.notes


def test_a_saved_problem_is_a_model(cli):
    profiled().save("problem.json")
    expected = pl.place(profiled(), "heft").results["predicted_seconds"]
    placed = cli("place", "problem.json", "--method", "heft", "-o", "plan.json", "--json").json
    assert (placed["objective"], placed["predicted_seconds"]) == ("throughput", expected)
    assert cli("simulate", "problem.json", "plan.json", "--json").json["predicted_seconds"] == expected
    assert pl.simulate(profiled(), pl.load_plan("plan.json")).period == expected
    assert pl.Problem(pl.load_graph("problem.json"), objective="latency").objective == "latency"
    step = pl.Problem(pl.load_graph("step:problem.json"))
    assert step.costs.sources == ("profiled",) * 2 and step.seconds[:, 0].sum() == pytest.approx(0.044)


def test_on_other_devices():
    graph = again(profiled("latency")).graph
    swapped = pl.Problem(graph, pl.Cluster([pl.Device("B", launch=0.5), pl.Device("A")]))
    assert swapped.seconds[0].tolist() == [2e-3, 1e-3] and swapped.tables.launch.tolist() == [0.5, 1e-4]
    assert swapped.tables.latency[0, 1] == 3e-3
    assert pl.Problem(graph, two_devices(transfer_ms=7)).tables.latency[0, 1] == 7e-3
    with pytest.raises(pl.InputError, match="none for the cluster's 'gpu'"):
        pl.Problem(graph, pl.Cluster([pl.Device("gpu")]))
    with pytest.raises(pl.InputError, match="'A' whose model is None, and the cluster's has 'L4'"):
        pl.Problem(graph, pl.Cluster([pl.Device("A", model="L4")]))
    recorded = again(pl.Problem(diamond(), two_devices())).graph
    fast = pl.Problem(recorded, pl.Cluster([pl.Device("gpu", speed=2)]))
    assert pl.simulate(fast, plan_of("gpu: a b c d")).latency == pytest.approx(0.011)


def test_an_op_that_openvino_gets_wrong_stays_off_it(tmp_path):
    model = samples.parse("g (double[2] x) => (double[2] y) { y = Add(x, x) }")
    devices = [pl.Device(name, backend=name) for name in ("openvino", "onnxruntime")]
    problem = pl.Problem(pl.load_graph(samples.save(model, tmp_path)), pl.Cluster(devices), costs=[[1, 2]])
    assert again(problem).allowed.tolist() == problem.allowed.tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.update(version=2), "problem version 2 is newer"),
        (lambda x: x.pop("ops"), "missing required field `ops`"),
        (lambda x: x["ops"][0].update(second=1), "unknown field `second`"),
        (lambda x: x["ops"][0].update(seconds=-1), r"ops\[0\].seconds"),
        (lambda x: x["ops"][0].update(inputs=["z"]), "uses 'z'"),
        (lambda x: x["costs"].update(launch=[1]), "launch must be for 2 devices"),
        (lambda x: x["costs"].update(sources=[]), "a source for each device"),
        (lambda x: x["cluster"].update(device=[]), "no devices"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(change, cause):
    change(document := json.loads((SAMPLES / "problem-v1.json").read_text()))
    Path("bad.json").write_text(json.dumps(document))
    with pytest.raises(pl.InputError, match=f"^bad.json: .*{cause}"):
        pl.load_problem("bad.json")


def test_a_model_with_no_devices_is_no_problem():
    Path("a.dot").write_text("digraph { a [Weight=1] }")
    with pytest.raises(pl.InputError, match=r"a\.dot: this is a model with no devices"):
        pl.load_problem("a.dot")
