import json
from dataclasses import replace

import numpy as np
import pytest

import placement as pl
from placement.envs.costs import probes
from placement.envs.costs.estimate import estimate_costs
from placement.envs.costs.file import load_profile, save_profile
from placement.envs.costs.fitting import correct_costs
from placement.envs.costs.profile import profile_costs
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.problem.costs import Costs
from placement.graphs.support.files import cache_folder
from tests import builders
from tests.conftest import SAMPLES
from tests.graphs.formats.samples import noise, parse
from tests.real_devices import CLUSTERS, devices, load, shared_constant

SAMPLE = SAMPLES / "profile-v1.json"


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    text = """g (float[1, 32, 32, 32] x) => (float[1, 32, 1, 1] y) {
        conv = Conv(x, w)  relu = Relu(conv)  y = GlobalAveragePool(relu) }"""
    return load(parse(text, w=noise(32, 32, 5, 5)), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def problem(graph):
    return pl.Problem(graph, CLUSTERS["mixed"])


def test_each_runtime_counts_its_kernels_for_the_right_ops(problem):
    conv, relu, pool = problem.seconds
    assert problem.costs.sources == ("profiled", "profiled")
    assert (conv > pool).all() and (relu == 0).all()
    assert (problem.costs.launch > 0).all() and (problem.costs.cut_seconds > 0).all()
    assert problem.costs.link_latency[0, 1] > 0 and problem.costs.link_bandwidth[0, 1] > 0


def test_a_second_profile_measures_nothing_even_under_other_names(problem, monkeypatch):
    monkeypatch.setattr(Stopwatch, "__init__", None)
    renamed = pl.Cluster([replace(device, name=device.name * 2) for device in problem.cluster.devices])
    np.testing.assert_array_equal(profile_costs(problem.graph, renamed).seconds, problem.seconds)


def test_a_damaged_cache_is_measured_again(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACEMENT_CACHE", str(tmp_path))
    cluster = pl.Cluster(devices("onnxruntime"))
    profile_costs(graph, cluster)
    entries = list(cache_folder("profiles").iterdir())
    for path, text in zip(entries, ("", "[]", '{"result": {"seconds": [1]}, "digest": "x"}'), strict=True):
        path.write_text(text)
    assert np.isfinite(profile_costs(graph, cluster).seconds).all()
    assert all(json.loads(path.read_text())["result"] for path in entries)


def test_described_devices_are_estimated_and_given_figures_win(problem):
    first, second = problem.cluster.devices
    gpu = pl.Device("gpu", flop_rate=1e12, memory_bandwidth=1e11, launch=7e-6)
    cluster = pl.Cluster([gpu, replace(first, launch=0.5), second], pairs={("A", "B"): pl.Link(1e3, 2.0)})
    costs = profile_costs(problem.graph, cluster)
    assert costs.sources == ("estimated", "profiled", "profiled")
    np.testing.assert_array_equal(
        costs.seconds[:, :1], estimate_costs(problem.graph, pl.Cluster([gpu])).seconds
    )
    assert costs.launch.tolist() == [7e-6, 0.5, problem.costs.launch[1]]
    assert (costs.link_latency[1, 2], costs.link_latency[2, 1]) == (2.0, problem.costs.link_latency[1, 0])
    assert "assumed" in costs.notes[-1]


def test_a_profile_file_predicts_the_same(problem, tmp_path):
    save_profile(tmp_path / "p.json", problem)
    cluster, costs = load_profile(tmp_path / "p.json", problem.graph)
    plan = builders.plan_of("A: conv", "B: relu", "A: y")
    assert cluster == problem.cluster and not costs.elsewhere
    again = pl.Problem(problem.graph, cluster, costs=costs)
    assert pl.simulate(again, plan).latency == pytest.approx(pl.simulate(problem, plan).latency)

    _, costs = load_profile(
        tmp_path / "p.json", problem.graph, pl.Cluster([pl.Device("b"), pl.Device("new")])
    )
    assert costs.sources == ("profiled", "estimated")
    np.testing.assert_array_equal(costs.seconds[:, 0], problem.seconds[:, 1])
    with pytest.raises(pl.InputError, match="no devices 'C'"):
        load_profile(tmp_path / "p.json", problem.graph, pl.Cluster(devices(*["openvino"] * 3)))


def test_version_1_from_another_machine_plans_without_running(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Stopwatch, "__init__", None)
    model = load(shared_constant(), tmp_path).source.origin
    done = cli(
        "place", model, "--profile", SAMPLE, "--method", "heft", "-o", tmp_path / "plan.json", "--json"
    )
    assert "another machine" in done.err and "measured_seconds" not in done.json
    assert done.json["predicted_seconds"] == pytest.approx(0.0061)
    assert pl.load_plan(tmp_path / "plan.json").cluster.device("B").target == "GPU"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "profile version 2 is newer"),
        ({"op_seconds": None}, "needs 'op_seconds'"),
        ({"op_seconds": {"p": [1, 1], "q": [1, 1], "z": [1, 1]}}, "profile is not for this model.*'z'.*'y'"),
        ({"op_seconds": {"p": [1, 1], "q": [1], "y": [1, 1]}}, "3 x 2 numbers"),
        ({"launch": [-1, 0]}, "'launch' must hold"),
        ({"launch": ["1", None]}, "'launch' must hold"),
        ({"link_bandwidth": [[1, 0], [1, 1]]}, "bandwidths above 0"),
    ],
)
def test_a_bad_profile_is_refused_by_name(change, message, tmp_path):
    (path := tmp_path / "p.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(pl.InputError, match=f"p.json: .*{message}"):
        load_profile(path, load(shared_constant(), tmp_path))


def test_correction_from_a_few_plans_predicts_the_others():
    rng = np.random.default_rng(0)
    graph, cluster = builders.random_graph(rng, 40), CLUSTERS["mixed"]
    seconds, link = rng.uniform(1e-4, 1e-3, (40, 2)), np.full((2, 2), 1e-4)

    def problem_with(scale, launch):
        costs = Costs(seconds * scale, ("given",) * 2, np.full(2, launch), link, np.full((2, 2), np.inf))
        return pl.Problem(graph, cluster, costs=costs)

    believed, true = problem_with(1.0, 5e-5), problem_with(np.array([1.5, 2.0]), 3e-4)
    plans = [pl.plan_from(true, rng.random(40) < share) for share in (0, 1, *rng.random(14))]
    actual = np.array([pl.simulate(true, plan).latency for plan in plans])
    corrected = pl.Problem(graph, cluster, costs=correct_costs(believed, plans[:6], actual[:6], noise=0.003))
    before, after = (
        np.abs([pl.simulate(problem, plan).latency for plan in plans[6:]] / actual[6:] - 1)
        for problem in (believed, corrected)
    )
    assert before.min() > 0.3 and after.max() < 0.05


def test_a_probe_that_fails_is_a_note(graph, tmp_path, monkeypatch):
    def fail(*_):
        raise probes.ProbeError("a small test model fails on A")

    monkeypatch.setenv("PLACEMENT_CACHE", str(tmp_path))
    monkeypatch.setattr(probes, "_time", fail)
    costs = profile_costs(graph, CLUSTERS["onnxruntime"])
    assert "fails on A; a usual cost is assumed" in costs.notes[0]
    assert (costs.launch > 0).all() and costs.link_latency[0, 1] > 0 and np.isfinite(costs.seconds).all()


def test_three_probes_serve_all_sets_of_cores(monkeypatch):
    asked = []
    monkeypatch.setattr(probes, "probe_device", lambda device, _: asked.append(device.name) or (1.0, 0.0))
    monkeypatch.setattr(probes, "probe_link", lambda a, b, _: asked.append(a.name + b.name) or (2.0, 1e9))
    sets = {"all": (0, 1), "0": (0,), "1": (1,)}
    found = probes.Overheads(
        [
            pl.Device(b[1] + name, backend=b, cores=c)
            for b in ("openvino", "onnxruntime")
            for name, c in sets.items()
        ]
    )
    assert asked == ["p0", "n0", "p0p1"]
    assert found.launch.tolist() == [3, 1, 1] * 2 and found.latency[1, 5] == 2 > found.latency[1, 4]
