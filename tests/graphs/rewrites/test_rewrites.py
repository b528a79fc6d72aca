"""Shards and several models as one graph, against ONNX Runtime on the original files."""

import numpy as np
import onnxruntime
import pytest

import placement as pl
from placement.graphs.rewrites import apply_rewrites
from tests.graphs.formats.samples import noise, parse, save

HOST = pl.Cluster([pl.Device("A", backend="onnxruntime")])


def run_graph(graph, inputs):
    plan = pl.Plan([pl.Stage("A", tuple(graph.position))], rewrites=graph.source.rewrites)
    with pl.compile_plan(graph, plan, HOST) as model:
        return model(inputs)


def run_file(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, inputs), strict=True))


def shards(dim, *shares):
    return [{"kind": "shards", "dim": dim, "shares": list(shares)}]


@pytest.fixture
def awkward(tmp_path):
    """The batch on axis 1, an input without it, a cast weight, a subgraph, and an input that is an output."""
    text = """g (float[3, n, 8] x, float[8] bias, bool flip) => (float[3, n, 8] y, float[n] z, float[8] b, float[3, n, 8] x) {
        w = Cast<to=1>(half)  b = Relu(bias)  m = MatMul(x, w)  s = Add(m, b)
        y = If(flip) <then_branch = t () => (float[3, n, 8] u) { u = Neg(s) },
                      else_branch = e () => (float[3, n, 8] v) { v = Abs(s) }>
        z = ReduceMax<axes=[0, 2], keepdims=0>(y) }"""  # noqa: E501
    return save(parse(text, half=noise(8, 8, dtype=np.float16)), tmp_path)


@pytest.mark.parametrize(("size", "batches"), [(7, [7]), ((3, 7), [3, 4, 7])])
def test_shards_share_their_weights_and_give_the_same_outputs(size, batches, awkward):
    graph = pl.load_graph(awkward, dims={"n": size})
    sharded = apply_rewrites(graph, shards("n", 1, 2))
    assert sharded is apply_rewrites(graph, shards("n", 1, 2)) and "b" in sharded.position
    assert [sharded.tensors[f"shard{n}/m"].shape for n in (0, 1)] == [(3, 2, 8), (3, 5, 8)]
    first, second = (sharded.ops[sharded.position[f"shard{n}/m"]] for n in (0, 1))
    assert first.weights == second.weights != ()
    for batch in batches:
        inputs = {"x": noise(3, batch, 8), "bias": noise(8), "flip": np.array(batch % 2 == 0)}
        found = run_graph(sharded, inputs)
        for name, expected in run_file(awkward, inputs).items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("rewrites", "message"),
    [
        (shards("n", 1, 1), r"op 'y' \(ReduceMax\) works across the batch"),
        (shards("m", 1, 1), "no dimension 'm'"),
        (shards("n", 1, 1, 1, 1, 1), "large enough for 5 shards"),
        (shards("n", 1, 0), "whole 'shares' above 0"),
        ([{"kind": "shard"}], "did you mean 'shards'"),
    ],
)
def test_shards_that_cannot_be_are_refused(rewrites, message, tmp_path):
    model = parse("g (float[n, 8] x) => (float[8] y) { y = ReduceMax<axes=[0], keepdims=0>(x) }")
    with pytest.raises(pl.InputError, match=message):
        apply_rewrites(pl.load_graph(save(model, tmp_path), dims={"n": 4}), rewrites)


@pytest.fixture
def pair(tmp_path):
    """The same names throughout, and a Softmax whose meaning changed between their opsets."""
    text = "g (float[batch, 2, 8] x) => (float[batch, 2, 8] y) { m = MatMul(x, w)  y = Softmax<axis=1>(m) }"
    models = {"old": parse(text, opset=11, w=noise(8, 8)), "new": parse(text, w=-noise(8, 8))}
    return {name: save(model, tmp_path, name) for name, model in models.items()}


def test_several_models_keep_their_own_names_sizes_and_meaning(pair):
    graph = pl.load_graph(list(pair.values()), dims={"batch": 1, "new/batch": 3})
    assert graph.source.dims == {"old/batch": 1, "new/batch": 3}
    inputs = {"old/x": noise(1, 2, 8), "new/x": noise(3, 2, 8)}
    found = run_graph(graph, inputs)
    for name, path in pair.items():
        np.testing.assert_allclose(found[f"{name}/y"], run_file(path, {"x": inputs[f"{name}/x"]})["y"], 1e-5)
    assert pl.load_graph(graph.source.origin, default_dims=graph.source.dims).fingerprint == graph.fingerprint


def test_a_model_twice_is_numbered_and_bad_lists_are_refused(pair):
    assert pl.load_graph([pair["new"]] * 2, dims={"batch": 1}).inputs == ("new1/x", "new2/x")
    with pytest.raises(pl.InputError, match="unknown dimension 'nwe/batch'"):
        pl.load_graph(list(pair.values()), dims={"batch": 1, "nwe/batch": 2})
    with pytest.raises(pl.InputError, match="only ONNX models"):
        pl.load_graph([pair["new"], "family:cnn/test/0"], dims={"batch": 1})
