"""What a served model must do, alike through the API and from an export."""

import os
import runpy
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import placement as pl
from placement.envs.executors.values import example_inputs
from placement.envs.problem.plan import Fallback
from placement.export.files import export
from tests.builders import plan_of
from tests.graphs.formats.samples import as_ir, diamond, noise, parse, run_file, save, shape_arithmetic
from tests.real_devices import CLUSTERS, load, shared_constant

EXACT = {"INFERENCE_PRECISION_HINT": "f32"}
SPLIT = ("A: a", "B: d e", "A: b c", "A: y")


def cluster_of(way):
    cluster = CLUSTERS[way]
    exact = [replace(d, options=EXACT) if d.backend == "openvino" else d for d in cluster.devices]
    return replace(cluster, devices=exact)


@pytest.fixture(params=["api", "export"])
def serve(request, tmp_path):
    def start(graph, plan, way):
        plan, cluster = plan_of(*plan) if isinstance(plan, tuple) else plan, cluster_of(way)
        if request.param == "api":
            return pl.compile_plan(graph, plan, cluster)
        target = "openvino" if way in ("openvino", "hetero") else "onnx"
        export(graph, cluster, plan.checked(graph, cluster), target, tmp_path / "out")
        return runpy.run_path(str(tmp_path / "out" / "placed_model.py"))["PlacedModel"]()

    start.is_export = request.param == "export"
    return start


def op_by_op(graph):
    return pl.Plan([pl.Stage("AB"[number % 2], [op.name]) for number, op in enumerate(graph.ops)])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", [*CLUSTERS, "ir"])
def test_a_range_takes_every_size_in_it_and_no_other(serve, way, tmp_path):
    path = save(as_ir(shape_arithmetic()) if way == "ir" else shape_arithmetic(), tmp_path)
    dim = "x.1" if way == "ir" else "seq"
    graph = pl.load_graph(path, dims={dim: (1, 9)})
    assert graph.tensors["x"].shape == (1, 9, 8)
    assert len(graph) == 4  # the shape is read by an op, and the arithmetic on it is not one
    with serve(graph, op_by_op(graph), "openvino" if way == "ir" else way) as model:
        requests = [example_inputs(graph, sizes={dim: size}) for size in (1, 5, 2, 9)]
        for results in (list(map(model, requests)), list(model.stream(requests))):
            for found, given in zip(results, requests, strict=True):
                assert_close(found["y"], run_file(path, given)[0])
        with pytest.raises(ValueError, match=f"'x'.*{dim} is 10; the plan is for {dim}=1:9"):
            model({"x": noise(1, 10, 8)})


DECODER = """g (float[1, past, 4] cache, float[1, past] mask, float[1, 1, 4] x)
    => (float[1, total, 4] present, float[1, 1, 4] y) {
    k = MatMul(x, w)  present = Concat<axis=1>(cache, k)  y = ReduceMean<axes=[1]>(present) }"""


@pytest.mark.parametrize("way", ["mixed", "hetero"])
@pytest.mark.parametrize("past", [0, (0, 3)])
def test_a_cache_may_be_empty(serve, way, past, tmp_path):
    graph = pl.load_graph(path := save(parse(DECODER, w=noise(4, 4)), tmp_path), dims={"past": past})
    with serve(graph, op_by_op(graph), way) as model:
        for size in (0, 3, 0) if past else (0,):
            given = {"cache": noise(1, size, 4), "mask": noise(1, size), "x": noise(1, 1, 4)}
            for found, expected in zip(model(given).values(), run_file(path, given), strict=True):
                assert_close(found, expected)
        if past:
            with pytest.raises(ValueError, match="past is 1 here and 0 elsewhere"):
                model(given | {"mask": noise(1, 1)})


@pytest.mark.parametrize("way", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("seq", [3, (2, 3)])
def test_only_an_export_of_an_unsplit_plan_takes_other_sizes(serve, way, seq, tmp_path):
    graph = pl.load_graph(path := save(shape_arithmetic(), tmp_path), dims={"seq": seq})
    with serve(graph, pl.Plan([pl.Stage("A", graph.position)]), way) as model:
        for size in (3, 7, 3) if serve.is_export else (3,):
            assert_close(model(given := {"x": noise(1, size, 8)})["y"], run_file(path, given)[0])
        with pytest.raises(ValueError, match="'x' has the shape"):
            model({"x": noise(1, 3, 7) if serve.is_export else noise(1, 7, 8)})


@pytest.mark.parametrize("way", ["openvino", "mixed"])
def test_the_split_runs_only_outside_the_fallbacks(serve, way, tmp_path):
    text = "g (float[batch, seq] x) => (float[batch, seq] y) { r = Relu(x)  y = Neg(r) }"
    graph = load(parse(text), tmp_path, dims={"batch": (1, 4), "seq": (1, 8)})
    fallbacks = [Fallback("B", {"batch": 1}), Fallback("B", work=(0, 7))]
    plan = replace(plan_of("A: r", "B: y"), shapes=graph.source.dims, fallbacks=fallbacks)
    plan.save(tmp_path / "plan.json")
    assert pl.load_plan(tmp_path / "plan.json") == plan != plan_of("A: r", "B: y")
    with serve(graph, plan, way) as model:
        runner = getattr(model, "runner", model)
        for batch, seq, stages in ((1, 8, 1), (2, 3, 1), (2, 4, 2), (4, 8, 2)):
            assert len(runner._route_for(((batch, seq),)).scheduler().stages) == stages
            assert_close(model({"x": (x := noise(batch, seq))})["y"], -np.maximum(x, 0))


def test_shards_run_over_a_range_beside_the_original(serve, tmp_path):
    text = "g (float[batch, 8] x) => (float[batch, 8] y) { a = MatMul(x, w)  y = Relu(a) }"
    graph = pl.load_graph(path := save(parse(text, w=noise(8, 8)), tmp_path), dims={"batch": (1, 6)})
    plan = pl.Plan([], rewrites=[{"kind": "shards", "dim": "batch", "shares": [1, 1]}])
    ops = list(plan.graph_for(graph).position)
    second = [op for op in ops if op.startswith("shard1/")]
    stages = [pl.Stage("B", second), pl.Stage("A", [op for op in ops if op not in second])]
    with serve(
        graph, replace(plan, stages=stages, fallbacks=[Fallback("A", {"batch": 1})]), "mixed"
    ) as model:
        for batch in (1, 2, 5, 6):
            assert_close(model(given := {"x": noise(batch, 8)})["y"], run_file(path, given)[0])


@pytest.mark.parametrize(("way", "stages"), [("openvino", ("A: n y z",)), ("hetero", ("A: n", "B: y z"))])
def test_an_input_that_is_also_an_output_stays_as_it_was(serve, way, stages, tmp_path):
    text = """g (float[4] x) => (float[4] y, float[4] x, float[4] z) {
        n = Neg(x)  y = Add(n, c)  z = Identity(y) }"""
    graph, x = load(parse(text, c=np.float32([10, 20, 30, 40])), tmp_path), np.float32([1, 2, 3, 4])
    with serve(graph, stages, way) as model:
        found = model({"x": x})
        model({"x": x + 1})
    assert found["y"].tolist() == found["z"].tolist() == [9, 18, 27, 36]
    assert found["x"].tolist() == x.tolist() == [1, 2, 3, 4]
    assert not np.shares_memory(found["x"], x)


@pytest.mark.parametrize("way", CLUSTERS)
@pytest.mark.parametrize("stages", [("A: r d y",), ("A: r", "B: d y")])
def test_an_input_with_a_default_may_be_given(serve, way, stages, tmp_path):
    text = """g (float[1, 4] x, float temperature) => (float[1, 4] y) {
        r = Relu(x)  scale = Reciprocal(temperature)  d = Mul(r, scale)  y = Softmax(d) }"""
    graph = pl.load_graph(path := save(parse(text, temperature=np.float32(2)), tmp_path))
    x = {"x": np.float32([[1, 2, 3, 4]])}
    with serve(graph, stages, way) as model:
        for given in (x, x | {"temperature": np.array(0.1, np.float32)}, x):
            assert_close(model(given)["y"], run_file(path, given)[0])
        with pytest.raises(ValueError, match="no inputs 'temperatur'; it has 'x', 'temperature'"):
            model(x | {"temperatur": 0.1})


def test_a_result_with_no_inferred_rank_crosses_a_cut(serve, tmp_path):
    text = """g (float[1, 4] x) => (float[1, 4] y) {
        a = MatMul(x, w)
        l = Loop(n, "", a) <body = b (int64 i, bool c, float[] v) => (bool go, float[] next) {
            go = Identity(c)  next = Tanh(v) }>
        y = MatMul(l, w) }"""
    graph = pl.load_graph(path := save(parse(text, w=noise(4, 4), n=np.int64(2)), tmp_path))
    assert graph.tensors["l"].shape is None
    with serve(graph, op_by_op(graph), "openvino") as model:
        assert_close(model(given := {"x": noise(1, 4)})["y"], run_file(path, given)[0])


@pytest.mark.parametrize("way", CLUSTERS)
@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_floats_that_numpy_lacks_cross_cuts_and_ends(serve, way, narrow, tmp_path):
    text = """g (float[4] x) => (float[4] y) {
        a = Cast<to=1>(x)  b = Cast<to=N>(a)  c = Cast<to=1>(b)  y = Cast<to=N>(c) }"""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(narrow))
    onnx_model = parse(text.replace("N", str(element)), opset=19)
    onnx_model.ir_version = 9
    for end in (*onnx_model.graph.input, *onnx_model.graph.output):
        end.type.tensor_type.elem_type = element
    graph, x = load(onnx_model, tmp_path), np.array([1, -2.5, 0, 96], narrow)
    if serve.is_export and way in ("openvino", "hetero") and "float8" in x.dtype.name:
        with pytest.raises(pl.PlacementError, match="cannot run on OpenVINO"):
            serve(graph, op_by_op(graph), way)
        return
    with warnings.catch_warnings(action="ignore"), serve(graph, op_by_op(graph), way) as model:
        found = model({"x": x})["y"]
    assert (found.dtype, found.tolist()) == (x.dtype, x.tolist())


@pytest.mark.parametrize("shape", [(4,), (2, 8)])
@pytest.mark.parametrize("stages", [("A: n", "B: s", "A: y"), ("B: s", "A: n y")])
def test_a_scalar_crosses_hetero(serve, shape, stages, tmp_path):
    text = "g (floatS x) => (floatS y) { n = Neg(x)  s = ReduceSum<keepdims=0>(x)  y = Mul(n, s) }"
    with serve(load(parse(text.replace("S ", f"{list(shape)} ")), tmp_path), stages, "hetero") as model:
        for x in (noise(*shape), noise(*shape) + 1):
            assert_close(model({"x": x.copy()})["y"], -x * x.sum())


@pytest.mark.parametrize(
    ("value", "cause"),
    [([1.5, 2], "holds float64"), ([2**32 + 1, 2], "do not fit"), (["1", "2"], "holds <U1")],
)
def test_values_that_an_input_cannot_hold_are_refused(serve, value, cause, tmp_path):
    onnx_model = parse("g (int32[2] ids) => (int32[2] y) { y = Neg(ids) }")
    with serve(load(onnx_model, tmp_path), ("A: y",), "onnxruntime") as model:
        assert model({"ids": [1, 2]})["y"].tolist() == [-1, -2]
        with pytest.raises(ValueError, match=f"'ids'.*{cause}"):
            model({"ids": value})


def refilled(numbers):
    buffer = {"x": np.zeros((2, 8), np.float32)}
    for number in numbers:
        buffer["x"][...] = number / 10
        yield buffer


@pytest.mark.parametrize("stages", [SPLIT, ("A: a b c d e y",)])
@pytest.mark.parametrize("way", ["openvino", "mixed"])
def test_threads_mix_calls_and_streams_of_one_buffer(serve, way, stages, tmp_path):
    graph = pl.load_graph(path := save(diamond(), tmp_path))
    expected = [run_file(path, given)[0] for given in refilled(range(20))]
    with serve(graph, replace(plan_of(*stages), objective="throughput"), way) as model:
        assert model.depth > 1 or len(stages) == 1
        half_read = model.stream(refilled(range(20)))
        first = [next(half_read) for _ in range(5)]
        together = threading.Barrier(4)

        def work(number):
            together.wait()
            if number == 0:
                return [*first, *half_read]
            return list(
                (model.stream if number % 2 else lambda given: map(model, given))(refilled(range(20)))
            )

        with ThreadPoolExecutor(4) as threads:
            for results in threads.map(work, range(4)):
                assert_close([result["y"] for result in results], expected)


FORK_AND_EXIT = """
import os, runpy, sys, numpy as np
PlacedModel = runpy.run_path(sys.argv[1])["PlacedModel"]
ways = [("onnxruntime", 1), ("onnxruntime", 2), ("openvino", 1), ("openvino", 2)]
models = [PlacedModel(devices=dict.fromkeys("AB", {"backend": b, "threads": n})) for b, n in ways]
x = {"x": np.ones((2, 8), np.float32)}
expected = models[0](x)["y"]
if not os.fork():
    for model in models:
        try:
            print(all(np.allclose(y["y"], expected, atol=0.1) for y in (model(x), *model.stream([x] * 5))))
        except RuntimeError as error:
            print("fork" in str(error) and "refused")
    sys.exit()
print(os.wait()[1])
streams = [model.stream([x] * 1000) for model in models]
print(len(list(map(next, streams))))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_works_or_says_why_not_and_open_streams_do_not_stop_an_exit(tmp_path):
    graph = load(shared_constant(), tmp_path)
    export(graph, CLUSTERS["mixed"], plan_of("A: p", "B: q", "A: y"), "onnx", tmp_path / "out")
    command = [sys.executable, "-c", FORK_AND_EXIT, tmp_path / "out" / "placed_model.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.split()[-6:]) == (0, ["True"] * 3 + ["refused", "0", "4"]), (
        done.stderr
    )
