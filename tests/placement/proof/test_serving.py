"""Shards, ranges and the choice of runtime. Plans really run and are checked; their timings are scripted."""

from dataclasses import replace

import numpy as np
import pytest

import placement as pl
from placement.envs.executors.runner.exported import ExportedModel
from placement.envs.executors.runner.onnxruntime_stage import SharedStage
from placement.envs.hardware.threads import core_count
from placement.envs.measure.bench import burst_size
from placement.proof.sharding import apportion, shard_plans, uneven_batches
from tests.builders import plan_of
from tests.graphs.formats.samples import noise, parse
from tests.placement.proof.scripted import prove
from tests.real_devices import CLUSTERS, devices, even_problem, load

pytestmark = pytest.mark.usefixtures("brief")

TWO = CLUSTERS["onnxruntime"]
ORT = 'backend = "onnxruntime"'


def batched(middle="r = Relu(m)"):
    text = (
        f"g (float[batch, seq, 8] x) => (float[batch, seq, 8] y) {{ m = MatMul(x, w) {middle} y = Neg(r) }}"
    )
    return parse(text, w=noise(8, 8))


def shards_win(plan, turn, **sizes):
    return 0.5 if plan.rewrites else 1.0


def test_shards_follow_the_speeds_and_survive_the_plans_file(tmp_path, clock, cli):
    clock(shards_win)
    graph = load(batched(), tmp_path, dims={"batch": 8, "seq": 2})
    problem = pl.Problem(graph, TWO, costs=np.tile([1e-2, 3e-2], (3, 1)))
    plan = pl.place(problem, budget=50)
    assert plan.rewrites == ({"kind": "shards", "dim": "batch", "shares": [3, 1]},)
    assert pl.simulate(problem, plan).latency == pytest.approx(0.0225, rel=0.01)
    assert plan.results["predicted_seconds"] >= plan.results["lower_bound_seconds"]
    assert not pl.place(problem, budget=50, shards=False).rewrites

    plan.save(path := tmp_path / "plan.json")
    assert cli("run", graph.source.origin, path, "--json").json["outputs_match"] is True
    assert cli("report", graph.source.origin, path, "-o", tmp_path / "report.html").status == 0


@pytest.mark.parametrize(
    "middle",
    [
        "r = Softmax<axis=0>(m)",
        "q, scale, zero = DynamicQuantizeLinear(m)  r = DequantizeLinear(q, scale, zero)",
    ],
)
def test_rows_that_affect_each_other_are_not_cut_apart(middle, tmp_path, clock, monkeypatch):
    """The graph shows it. Were that to fail, samples would, although the user's rows are all alike here."""
    clock(shards_win)
    graph = load(batched(middle), tmp_path, dims={"batch": 4, "seq": 64})
    graph.source = replace(graph.source, inputs={"x": noise(1, 64, 8).repeat(4, 0)})
    assert not list(shard_plans(even_problem(graph, TWO), limit=1.0))

    monkeypatch.setattr("placement.graphs.rewrites.rows.analysis.output_axes", lambda *_: {"y": 0})
    plan = pl.place(even_problem(graph, TWO), budget=50)
    assert not plan.rewrites and any("shards on A, B failed" in note for note in plan.results["notes"])


def test_shares_and_the_batches_that_they_cut_unevenly():
    assert apportion(31, np.array([1.0, 1.02])) == [1, 1]
    assert apportion(4, np.array([1.0, 20.0, 20.0])) == [0, 1, 1]
    assert uneven_batches({"shares": [1, 1]}, 0, 6) == [(0, 1), (3, 3), (5, 5)]
    assert uneven_batches({"shares": [1, 1]}, 22, 10**9) == [(23, 23)]


def runs_unsplit(plan, batch, seq):
    def holds(fallback):
        low, high = fallback.sizes.get("batch", (0, batch))
        return low <= batch <= high and fallback.work[0] <= batch * seq <= fallback.work[1]

    return any(map(holds, plan.fallbacks))


@pytest.fixture
def ranged(tmp_path):
    return load(batched(), tmp_path, dims={"batch": (1, 8), "seq": (2, 32)})


def test_a_split_runs_only_at_the_sizes_where_it_won(ranged, clock):
    clock(lambda plan, turn, batch, seq: 1.0 if not plan.rewrites else 0.5 if batch * seq >= 20 else 1.2)
    plan = pl.place(even_problem(ranged, TWO), budget=50)
    rows = plan.results["sizes"]
    assert [rows[0]["sizes"], rows[-1]["sizes"]] == [{"batch": 1, "seq": 2}, {"batch": 8, "seq": 32}]
    assert {"batch": 4, "seq": 17} in [row["sizes"] for row in rows]
    for row in rows:
        assert runs_unsplit(plan, **row["sizes"]) == row["plan"].startswith("unsplit")
    assert all(runs_unsplit(plan, *sizes) for sizes in [(1, 32), (3, 32), (2, 9), (8, 2)])
    assert not any(runs_unsplit(plan, *sizes) for sizes in [(2, 32), (6, 20), (8, 32)])
    with pl.compile_plan(ranged, plan) as model:
        for x in (noise(1, 32, 8), noise(6, 20, 8)):
            np.testing.assert_allclose(model({"x": x})["y"], -np.maximum(x @ noise(8, 8), 0), atol=1e-4)


def test_each_size_gets_the_runtime_that_is_fastest_there(ranged, clock):
    clock(lambda plan, turn, batch, seq: 1.0 if plan.stages[0].device == "A" else 0.5 if seq == 2 else 2.0)
    plan = pl.place(even_problem(ranged, CLUSTERS["mixed"]), "single", shards=False)
    assert [plan.stages[0].device, *(fallback.device for fallback in plan.fallbacks)] == ["A", "B"]
    assert runs_unsplit(plan, 1, 2) and not runs_unsplit(plan, 5, 17)


def test_no_fallback_is_loaded_where_memory_is_short(ranged, clock):
    split = plan_of("A: m", "B: r y")
    clock(lambda plan, turn, batch, seq: 1.0 if plan != split else 1.1 if seq == 2 else 0.5)
    assert prove(even_problem(ranged, TWO), [split]).fallbacks
    tight = pl.Cluster(devices("onnxruntime", "onnxruntime", memory=20_000))
    assert prove(even_problem(ranged, tight), [split]) == split


@pytest.mark.parametrize(
    ("seconds", "depth", "burst"), [(1.0, 1, 12), (1.0, 5, 15), (1.0, 96, 288), (1e-5, 6, 66)]
)
def test_a_burst_is_whole_waves_of_what_the_plan_keeps_in_flight(seconds, depth, burst):
    assert burst_size(seconds, depth) == burst


@pytest.mark.skipif(core_count() < 2, reason="needs two cores")
@pytest.mark.parametrize(("batch", "is_shared"), [(4, True), ((2, 5), True), (5, False)])
def test_equal_shards_run_one_session_in_the_api_and_in_an_export(batch, is_shared, tmp_path, cli):
    graph = load(batched(), tmp_path, dims={"batch": batch, "seq": 2})
    cluster = pl.Cluster([pl.Device(f"core{n}", backend="onnxruntime", cores=(n,)) for n in (0, 1)])
    ((_, plan),) = shard_plans(even_problem(graph, cluster), limit=1.0)
    replace(plan, cluster=cluster, shapes=graph.source.dims).save(path := tmp_path / "plan.json")
    assert cli("export", graph.source.origin, path, "--to", "onnx", "-o", tmp_path / "out").status == 0
    x = noise(*graph.tensors["x"].shape)
    with pl.compile_plan(graph, plan, cluster) as compiled, ExportedModel(tmp_path / "out") as exported:
        for runner in (compiled.runner, exported):
            assert isinstance(runner.stages[2], SharedStage) is is_shared
            np.testing.assert_allclose(runner({"x": x})["y"], -np.maximum(x @ noise(8, 8), 0), atol=1e-4)
