"""Each model of a request keeps its opset, may take its own runtime, and is held to its own original."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest

import placement as pl
from placement.envs.executors import Runnable, make_executor
from placement.envs.measure import stopwatch
from placement.proof import replay
from tests.builders import plan_of
from tests.conftest import ROOT
from tests.graphs.formats.samples import diamond, noise, parse, save
from tests.real_devices import CLUSTERS, even_problem, load

pytestmark = pytest.mark.usefixtures("brief")

STEPS = np.float32([0, 10, 20, 30, 40])
CORES = pl.Cluster(
    [pl.Device(name, backend=b, cores=(0,)) for name, b in (("A", "openvino"), ("B", "onnxruntime"))]
)


def old_resize():
    text = (
        'g (float[5] x) => (float[1, 3] y) { r = Resize<mode="nearest">(x, s)  y = Unsqueeze<axes=[0]>(r) }'
    )
    return parse(text, 10, s=np.float32([0.6]))


def batched():
    return parse("g (float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w)  y = Tanh(a) }", w=noise(8, 8))


@pytest.fixture
def pair(tmp_path):
    return [save(old_resize(), tmp_path, "old"), save(batched(), tmp_path, "new")]


REQUEST = {"old/x": STEPS, "new/x": noise(2, 8)}


def assert_right(outputs):
    assert outputs["old/y"].tolist() == [[0, 20, 40]]
    np.testing.assert_allclose(outputs["new/y"], np.tanh(noise(2, 8) @ noise(8, 8)), atol=1e-5)


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("stages", [["A: old/r old/y new/a new/y"], ["A: new/a old/r", "B: old/y new/y"]])
def test_an_old_opset_keeps_its_meaning_beside_a_new_one(pair, stages, cluster):
    with pl.compile_plan(pl.load_graph(pair, dims={"n": 2}), plan_of(*stages), CLUSTERS[cluster]) as model:
        assert_right(model(REQUEST))


def test_a_plan_and_a_profile_made_when_opsets_were_converted_still_open(pair, cli):
    plan, profile = (ROOT / "tests" / "samples" / f"{kind}-two-opsets.json" for kind in ("plan", "profile"))
    graph = pl.load_graph(pair, dims={"n": 2})
    assert json.loads(plan.read_text())["fingerprint"] != graph.fingerprint
    with pl.compile_plan(graph, pl.load_plan(plan)) as model:
        assert_right(model(REQUEST))
    assert cli("simulate", *pair, plan, "--profile", profile, "--json").json["stages"] == 2
    assert "not for this model" in cli("simulate", *pair, plan, "--dim", "n=3").err


@pytest.mark.parametrize("size", [2, (1, 4)])
def test_each_model_takes_its_own_runtime(pair, size, clock, cli, tmp_path):
    graph = pl.load_graph(pair, dims={"n": size})
    costs = np.array([[1e-3, 2e-3] if op.startswith("old") else [2e-3, 1e-3] for op in graph.position])
    problem = pl.Problem(graph, CORES, costs=costs)
    clock(lambda plan, turn, **sizes: pl.simulate(problem, plan).seconds)
    plan = pl.place(problem, "single")
    assert plan == plan_of("A: old/r old/y", "B: new/a new/y") and plan.results["baseline"] == "A + B"
    plan.save(tmp_path / "plan.json")
    assert cli("export", *pair, tmp_path / "plan.json", "--to", "onnx", "-o", tmp_path / "out").status == 0
    with runpy.run_path(str(tmp_path / "out" / "placed_model.py"))["PlacedModel"]() as model:
        assert_right(model(REQUEST))
        assert model(REQUEST | {"new/x": noise(9, 8)})["new/y"].shape == (9, 8)


def test_sizes_at_which_a_split_lost_run_each_model_on_its_own_runtime(pair, cli, tmp_path):
    graph = pl.load_graph(pair, dims={"n": (1, 4)})
    split = plan_of("A: new/a old/r", "B: old/y new/y")
    replace(split, cluster=CORES, shapes=graph.source.dims).save(path := tmp_path / "plan.json")
    path.write_text(
        json.dumps(
            json.loads(path.read_text()) | {"fallbacks": [{"device": "a + b", "sizes": {"new/n": [1, 2]}}]}
        )
    )
    assert cli("export", *pair, path, "--to", "onnx", "-o", tmp_path / "out").status == 0
    exported = runpy.run_path(str(tmp_path / "out" / "placed_model.py"))["PlacedModel"]()
    with pl.compile_plan(graph, pl.load_plan(path)) as compiled, exported:
        for runner in (compiled.runner, exported):
            assert_right(runner(REQUEST))
            stages = runner._route_for(((5,), (2, 8))).scheduler().stages
            assert [type(stage).__name__ for stage in stages] == ["OpenVinoStage", "OnnxRuntimeStage"]


def test_the_batch_of_one_model_is_cut_into_shards(pair, clock):
    clock(lambda plan, turn: 0.5 if plan.rewrites else 1.0)
    graph = pl.load_graph(pair, dims={"n": 2})
    costs = np.array([[1e-5 if op.startswith("old") else 1e-2] * 2 for op in graph.position])
    plan = pl.place(pl.Problem(graph, CLUSTERS["onnxruntime"], costs=costs), budget=50)
    assert plan.rewrites[0]["dim"] == "new/n"
    with pl.compile_plan(graph, plan) as model:
        assert_right(model(REQUEST))


@pytest.fixture
def skew(monkeypatch):
    """skew(NAME=factor): OpenVINO gives these outputs that many times too large."""

    def install(factors):
        class Skewed(Runnable):
            def __init__(self, real, names):
                self.real, self.names, self.precisions = real, names, real.precisions

            def __call__(self, inputs):
                return {x: y * factors[x] if x in self.names else y for x, y in self.real(inputs).items()}

        def make(graph, cluster):
            def executor(plan):
                on_openvino = (
                    op for op, x in plan.devices.items() if cluster.device(x).backend == "openvino"
                )
                return Skewed(real(plan), factors.keys() & on_openvino)

            real = make_executor(graph, cluster)
            executor.example_inputs = real.example_inputs
            return executor

        monkeypatch.setattr(stopwatch, "make_executor", make)

    return install


def quantised():
    text = """g (float[2, 8] x) => (float[2, 8] y, float[2, 8] z) {
        q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)  z = Neg(x) }"""
    return parse(text, s=np.float32(0.1))


@pytest.mark.parametrize(
    ("output", "error", "matches"), [("y", 0.2, True), ("y", 0.3, False), ("z", 0.2, False)]
)
def test_a_quantised_op_loosens_only_its_own_outputs_and_the_error_is_true(
    output, error, matches, tmp_path, skew
):
    skew({output: 1 + error})
    problem = even_problem(load(quantised(), tmp_path), CLUSTERS["openvino"])
    comparison = replay(problem, plan_of("A: q y", "B: z"), seconds=0).comparison
    assert (comparison.matches, comparison.worst) == (matches, output)
    assert comparison.largest_error == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("second", [quantised, diamond])
def test_a_runtime_that_disagrees_on_one_model_still_runs_the_other(second, tmp_path, skew, clock):
    graph = pl.load_graph([save(diamond(), tmp_path, "first"), save(second(), tmp_path, "second")])
    skew({"second/y": 1.1})
    costs = np.array([[1e-3, 2e-3] if op.startswith("first") else [2e-3, 1.9e-3] for op in graph.position])
    problem = pl.Problem(graph, CORES, costs=costs)
    clock(lambda plan, turn: pl.simulate(problem, plan).seconds)
    plan = pl.place(problem, "heft")
    assert plan.results["baseline"] == "A + B" and plan.results["outputs_match"]
    assert "outputs of second, so it keeps to onnxruntime" in plan.results["notes"][0]


def test_a_runtime_that_is_wrong_is_left_out_even_unmeasured(tmp_path, skew, monkeypatch):
    monkeypatch.setenv("PLACEMENT_CACHE", str(tmp_path))
    graph = load(diamond(), tmp_path)
    mixed, alone = (pl.Problem(graph, CLUSTERS[name]) for name in ("mixed", "openvino"))
    skew({"y": 1.1})
    mixed = mixed.with_costs(replace(mixed.costs, seconds=mixed.seconds * [1e-3, 1]))
    assert set(pl.place(mixed, "heft", measure=False).devices.values()) == {"B"}
    with pytest.raises(pl.InfeasibleError, match="runtimes disagree"):
        pl.place(alone, "heft", measure=False)
