"""Split models give the outputs of the file, run by a runtime with none of our code involved."""

import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import placement as pl
from placement.envs.executors import random_inputs, unsplit_plan
from placement.envs.executors.cores import core_sets
from placement.envs.measure.comparison import compare_outputs
from tests.builders import plan_of, random_order
from tests.graphs.formats.samples import as_ir, diamond, parse, run_file, running_sum, save
from tests.real_devices import CLUSTERS, devices, even_problem, load, random_model, shared_constant


def assert_matches(runnable, found, graph, path, inputs):
    expected = dict(zip(graph.outputs, run_file(path, inputs), strict=True))
    precisions = [
        *runnable.precisions.values(),
        *("f16" for x in graph.tensors.values() if x.dtype == "float16"),
    ]
    comparison = compare_outputs(runnable.to_numpy(found), runnable.to_numpy(expected), precisions)
    assert comparison.matches, comparison.errors


def assert_plan_matches(graph, path, plan, cluster, inputs=None):
    """Several requests, all checked at the end, so that a later one cannot overwrite an earlier result."""
    requests = inputs or [random_inputs(graph, seed) for seed in range(6)]
    untouched = [{name: np.copy(array) for name, array in given.items()} for given in requests]
    with pl.compile_plan(graph, plan, cluster) as runnable:
        results = [runnable(requests[0]), *runnable.stream(requests[1:])]
    np.testing.assert_equal(requests, untouched)
    for found, given in zip(results, requests, strict=True):
        assert_matches(runnable, found, graph, path, given)


@pytest.mark.parametrize("executor", CLUSTERS)
def test_a_shared_constant_makes_no_cycle(executor, tmp_path):
    graph = pl.load_graph(path := save(shared_constant(), tmp_path))
    plan = pl.plan_from(even_problem(graph, CLUSTERS[executor]), [0, 1, 0])
    assert plan == plan_of("A: p", "B: q", "A: y")
    assert_plan_matches(graph, path, plan, CLUSTERS[executor])


@pytest.mark.parametrize(("executor", "first_op_on"), [("openvino", (0, 1)), ("hetero", (0,))])
def test_every_placement_of_a_diamond(executor, first_op_on, tmp_path):
    graph = pl.load_graph(path := save(diamond(), tmp_path))
    problem = even_problem(graph, CLUSTERS[executor])
    assert len(graph) == 6
    for placed in itertools.product(first_op_on, *[(0, 1)] * 5):
        assert_plan_matches(
            graph, path, pl.plan_from(problem, placed), problem.cluster, [random_inputs(graph)]
        )


@pytest.mark.parametrize("way", [*CLUSTERS, "ir", "pipeline", "cores", "cores in a pipeline"])
def test_random_placements_of_random_models(way, tmp_path):
    cluster = CLUSTERS.get(way, CLUSTERS["openvino" if way == "ir" else "mixed"])
    if "cores" in way:
        cluster = pl.Cluster(
            [pl.Device(name, backend="openvino", cores=cores) for name, cores in core_sets()]
        )
    for seed in range(6):
        rng = np.random.default_rng([seed, *way.encode()])
        model = random_model(rng, int(rng.integers(3, 9)))
        graph = pl.load_graph(path := save(as_ir(model) if way == "ir" else model, tmp_path, str(seed)))
        placed = rng.integers(len(cluster), size=len(graph))
        plan = pl.plan_from(even_problem(graph, cluster), placed, random_order(rng, graph))
        objective = "throughput" if "pipeline" in way else "latency"
        assert_plan_matches(graph, path, replace(plan, objective=objective), cluster)


@pytest.mark.parametrize("way", ["openvino", "mixed", "hetero", "cores"])
def test_a_stream_keeps_as_many_requests_in_flight_as_memory_is_counted_for(way, tmp_path):
    graph = pl.load_graph(save(diamond(), tmp_path))
    cores = [pl.Device(name, backend="openvino", cores=cores) for name, cores in core_sets()]
    cluster = CLUSTERS.get(way) or pl.Cluster(cores)
    problem = pl.Problem(graph, cluster, costs=np.ones((len(graph), len(cluster))), objective="throughput")
    plan = replace(pl.plan_from(problem, np.arange(len(graph)) % len(cluster)), objective="throughput")
    requests = iter([random_inputs(graph)] * 100)
    with pl.compile_plan(graph, plan, cluster) as runnable:
        next(runnable.stream(requests))
    assert 100 - len(list(requests)) == pl.simulate(problem, plan).requests_in_flight


@pytest.mark.parametrize("executor", ["openvino", "onnxruntime"])
def test_an_unsplit_model_serves_many_requests_at_once(executor, tmp_path):
    graph = pl.load_graph(path := save(diamond(), tmp_path))
    assert_plan_matches(graph, path, unsplit_plan(graph, "A", "throughput"), CLUSTERS[executor])


def test_hetero_really_splits(tmp_path):
    graph = load(shared_constant(), tmp_path)
    with pl.compile_plan(graph, plan_of("A: p", "B: q", "A: y"), CLUSTERS["hetero"]) as runnable:
        (stage,) = runnable.runner.stages
        assert stage.compiled.get_property("HETERO_NUMBER_OF_SUBMODELS") == 3
        assert len(set(stage.compiled.get_property("EXECUTION_DEVICES"))) == 2


def test_a_stage_reads_the_buffer_that_the_last_one_wrote(tmp_path):
    graph = load(shared_constant(), tmp_path)
    with pl.compile_plan(graph, plan_of("A: p", "B: q y"), CLUSTERS["openvino"]) as runnable:
        first, second = (stage.new_call() for stage in runnable.runner.stages)
    values = random_inputs(graph)
    first(values)
    second(values)
    assert np.shares_memory(first.request.get_input_tensor(0).data, values["x"])
    assert np.shares_memory(first.request.get_output_tensor(0).data, second.request.get_input_tensor(0).data)
    assert np.shares_memory(second.request.get_output_tensor(0).data, values["y"])


UNUSUAL = {
    "sizes from the data": """g (float[6] x) => (int64[1, n] y) {
        r = Relu(x)  i = NonZero(r)  y = Add(i, i) }""",
    "half precision": """g (float[6] x) => (float[6] y) {
        h = Cast<to=10>(x)  n = Neg(h)  y = Cast<to=1>(n) }""",
    "no elements": "g (float[0, 3] x) => (float[0, 3] y) { r = Relu(x)  y = Neg(r) }",
    "an input as an output": "g (float[6] x) => (float[6] y, float[6] x) { r = Relu(x)  y = Neg(r) }",
    "an unused input": "g (float[6] u, float x) => (float y) { r = Relu(x)  y = Neg(r) }",
}


@pytest.mark.parametrize("executor", ["openvino", "mixed"])
@pytest.mark.parametrize("case", UNUSUAL)
def test_unusual_tensors_cross_a_cut(case, executor, tmp_path):
    graph = pl.load_graph(path := save(parse(UNUSUAL[case]), tmp_path))
    plan = pl.plan_from(even_problem(graph, CLUSTERS[executor]), np.arange(len(graph)) % 2)
    assert_plan_matches(graph, path, plan, CLUSTERS[executor])


@pytest.mark.parametrize("objective", ["latency", "throughput"])
@pytest.mark.parametrize("executor", ["openvino", "hetero"])
@pytest.mark.parametrize(
    "stages",
    [
        ("A: before", "B: read sum store", "A: after"),
        ("B: read", "A: before", "B: sum", "A: after", "B: store"),
    ],
)
def test_state_carries_on_until_reset(stages, executor, objective, tmp_path):
    graph, one = load(running_sum(), tmp_path), {"x": np.ones(1, np.float32)}
    with pl.compile_plan(
        graph, replace(plan_of(*stages), objective=objective), CLUSTERS[executor]
    ) as runnable:
        results = list(runnable.stream([one] * 3))
        runnable.reset()
        results.append(runnable(one))
    assert [result[graph.outputs[0]].item() for result in results] == [1, 2, 3, 1]


def test_state_on_two_devices_is_refused(tmp_path):
    with pytest.raises(pl.InputError, match="share state"):
        plan = plan_of("A: before read sum", "B: store after")
        pl.compile_plan(load(running_sum(), tmp_path), plan, CLUSTERS["openvino"])


def test_a_device_reports_the_precision_that_it_was_given(tmp_path):
    cluster = pl.Cluster(devices("openvino", "openvino", options={"inference_precision_hint": "f32"}))
    with pl.compile_plan(load(shared_constant(), tmp_path), plan_of("A: p", "B: q y"), cluster) as runnable:
        assert runnable.precisions == {"A": "f32", "B": "f32"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "openvino", "target": "CUP"}, "unknown OpenVINO target 'CUP'"),
        ({"backend": "openvino", "options": {"NUM_STREAM": 1}}, "unknown OpenVINO property"),
        ({"backend": "openvino", "cores": (4096,)}, "names core 4096"),
        ({"backend": "onnxruntime", "target": "Quantum"}, "unknown execution provider 'Quantum'"),
        ({"backend": "openvion"}, "did you mean 'openvino'"),
        ({}, "have no backend"),
    ],
)
def test_a_device_that_is_not_there_is_named(settings, message, tmp_path):
    graph = load(shared_constant(), tmp_path)
    with pytest.raises(pl.InputError, match=message):
        pl.compile_plan(graph, unsplit_plan(graph, "A"), pl.Cluster([pl.Device("A", **settings)]))


@pytest.mark.parametrize(("backend", "other"), [("openvino", "onnxruntime"), ("onnxruntime", "openvino")])
def test_a_back_end_needs_no_other_framework_and_no_pinning(backend, other, tmp_path):
    script = f"""
import os, sys
sys.modules.update(dict.fromkeys(["jax", "torch", "{other}"]))
for name in ("sched_setaffinity", "sched_getaffinity"):
    vars(os).pop(name, None)
import numpy as np, placement as pl
from placement.envs.executors.cores import core_sets
sets = [cores for _, cores in core_sets()]
cluster = pl.Cluster([pl.Device(n, backend="{backend}", cores=c) for n, c in zip("AB", (sets[0], sets[-1]))])
plan = pl.Plan([pl.Stage("A", ["r"]), pl.Stage("B", ["y"])])
graph = pl.load_graph(sys.argv[1])
print(pl.compile_plan(graph, plan, cluster)({{"x": np.float32([-1, 2])}})["y"].sum())
try:
    pl.compile_plan(graph, plan, pl.Cluster([pl.Device(n, backend="{other}") for n in "AB"]))
except pl.InputError as error:
    print(error)
"""
    path = save(parse("g (float[2] x) => (float[2] y) { r = Relu(x)  y = Neg(r) }"), tmp_path)
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert done.stdout.startswith(f"-2.0\n{other} is not installed"), done.stderr
