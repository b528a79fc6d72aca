"""Which graphs may be cut into shards. Every size is 4 at the top, so that none tells the batch apart."""

import pytest

import placement as pl
from placement.graphs.rewrites.rows.analysis import output_axes
from placement.graphs.rewrites.shards import shard
from tests.graphs.formats.samples import noise, session
from tests.graphs.rewrites.rows.sharded import assert_same, graph_of, model_of, sharded_session

SIZES = "s = Shape(x)  b = Gather(s, {0;})  t = Gather(s, {1;})  bs = Gather(s, {0})  ts = Gather(s, {1}) "
RANGES = {"batch": (3, 4), "seq": (1, 4)}


def look_up(row="Mul(u, t)", columns="Range({0;}, t, {1;})"):
    """How PyTorch exports `x[rows, columns]`."""
    return f"""r = Range({{0;}}, b, {{1;}})  u = Unsqueeze(r, {{1}})  o = {row}  c = {columns}
        i = Add(o, c)  f = Flatten<axis=2>(x)  y = Gather(f, i)"""


def branch(condition, then="Neg(x)", otherwise="Abs(x)"):
    return f"""{condition}  y = If(c) <then_branch = p () => (u) {{ u = {then} }},
                                       else_branch = q () => (v) {{ v = {otherwise} }}>"""


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("y = Transpose<perm=[1, 2, 0]>(x)", 2),
        ("y = MatMul(x, w4x1x4x4)", 1),
        ("y = Reshape(x, {-1, 2})", 0),
        ("y = Gather<axis=2>(x, {3, 0})", 0),
        ("i = ArgMax<axis=2>(x)  y = Gather<axis=1>(w4x4, i)", 1),
        ("n = Cast<to=1>(t)  y = Div(x, n)", 0),
        ("k = Concat<axis=0>({4}, bs)  y = Expand(w4x1, k)", 1),
        ("k = Concat<axis=0>(bs, {1, 1})  c = Tile(w1x1x4, k)  y = Concat<axis=1>(c, x)", 0),
        ("r = RandomNormal<shape=[4], seed=1.0>()  z = Mul(r, {0.0})  y = Add(x, z)", 0),
        ("p = Transpose<perm=[1, 0, 2]>(x)  a, y = GRU<hidden_size=4>(p, w1x12x4, w1x12x4)", 1),
        (
            """p = Transpose<perm=[1, 0, 2]>(x)  f = Reshape(p, {-1, 4})  g = Gemm(f, w4x4)
            k = Concat<axis=0>(ts, bs, {4})  y = Reshape(g, k)""",
            1,
        ),
        (look_up(), 0),
        (branch("c = Equal(t, {1;})"), 0),
        (branch("c = Equal(b, {0;})", then="Softmax<axis=0>(x)"), 0),
    ],
)
def test_independent_rows_are_joined_along_their_true_axis(body, axis, tmp_path):
    graph = graph_of(model := model_of(SIZES + body), tmp_path, **RANGES)
    assert output_axes(graph.source.model, graph.source.dims, "batch", ["y"]) == {"y": axis}
    whole, shards = session(model.SerializeToString()), sharded_session(graph)
    for batch, seq in ((4, 4), (3, 1), (4, 3)):
        assert_same(shards.run(None, given := {"x": noise(batch, seq, 4)}), whole.run(None, given))


@pytest.mark.parametrize("dims", [RANGES, {"batch": 4, "seq": 4}])
@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("m = ReduceMean(x, {0})  y = Sub(x, m)", "m"),
        ("m = ReduceMax(x)  y = Sub(x, m)", "m"),
        ("y = Softmax<axis=-3>(x)", "y"),
        ("y = LayerNormalization<axis=0>(x, w4)", "y"),
        ("y, m, v = BatchNormalization<training_mode=1>(x, w4, w4, w4, w4)", "y"),
        ("y, i = TopK<axis=0>(x, {4})", "y"),
        ("y = CumSum(x, {0;})", "y"),
        ("y = Gather(x, {3, 2, 1, 0})", "y"),
        ("y = Slice(x, {-1}, {-9}, {0}, {-1})", "y"),
        ("y = Slice(x, {0}, {4}, {0})", "y"),
        ("y = Pad(x, {1, 0, 0, -1, 0, 0})", "y"),
        ("y = Concat<axis=0>(x, x)", "y"),
        ("y = Tile(x, {2, 1, 1})", "y"),
        ("y = Add(x, w4x1x1)", "y"),
        ("k = Concat<axis=0>(bs, bs, {1})  y = Expand(w4x1, k)", "y"),
        ("p = Transpose<perm=[1, 0, 2]>(x)  y = Add(x, p)", "y"),
        ("f = Flatten(x)  y = Gemm<transB=1>(f, f)", "y"),
        ("p = Transpose(x)  y = MatMul(p, w4x4)", "y"),
        ('y = Einsum<equation="bbk->bk">(x)', "y"),
        ("a, h = GRU<hidden_size=4>(x, w1x12x4, w1x12x4)  y = Neg(a)", "a"),
        ("a, y = MaxPool<kernel_shape=[2]>(x)", "a"),
        ("y = Reshape(x, {4, -1})", "y"),
        ("k = Concat<axis=0>(ts, bs, {4})  y = Reshape(x, k)", "y"),
        ("k = Concat<axis=0>({1}, bs, {-1})  y = Reshape(x, k)", "y"),
        ("m = ReduceSum(x, {2})  y = Squeeze(m)", "y"),
        ("n = Cast<to=1>(b)  y = Div(x, n)", "n"),
        ("z = Size(x)  n = Cast<to=1>(z)  y = Div(x, n)", "n"),
        ("y = Slice(x, {0}, bs, {2})", "y"),
        ("r = Range({0;}, b, {1;})  y = Gather(w4x4, r)", "y"),
        ("r = Range({0;}, b, {1;})  f = Cast<to=1>(r)  u = Unsqueeze(f, {1, 2})  y = Add(x, u)", "f"),
        ("h = Div(bs, {2})  y = ConstantOfShape(h)", "y"),
        (look_up(row="Mul(u, {2;})"), "y"),
        (look_up(columns="Range({1;}, {5;}, {1;})"), "y"),
        (branch("c = Equal(b, {1;})"), "y"),
        (branch("c = Equal(t, {4;})", then="Softmax<axis=0>(x)"), "u"),
        ("y = RandomNormalLike(x)", "y"),
        ("r = RandomNormalLike<dtype=1>(ts)  y = Add(x, r)", "r"),
        ("on = Cast<to=9>({1;})  y = Dropout(x, {0.5;}, on)", "y"),
        ("y, scale, zero = DynamicQuantizeLinear(x)", "y"),
        ("y = com.microsoft.Gelu(x)", "y"),
    ],
)
def test_an_op_that_may_mix_rows_is_named(body, op, dims, tmp_path):
    graph = graph_of(model_of(SIZES + body), tmp_path, **dims)
    with pytest.raises(pl.InputError, match=f"cannot be cut into shards: .*op '{op}'"):
        shard(graph, "batch", [1, 1])


@pytest.mark.parametrize(
    "body",
    [
        "y = Shape(x)",
        "y = Range({0;}, b, {1;})",
        "p = Transpose<perm=[1, 0, 2]>(x)  y = Reshape(p, {-1, 4})",
    ],
)
def test_an_output_that_shards_cannot_be_joined_into_is_named(body, tmp_path):
    with pytest.raises(pl.InputError, match="the output 'y'"):
        shard(graph_of(model_of(SIZES + body), tmp_path, **RANGES), "batch", [1, 1])


@pytest.mark.parametrize(
    "body",
    [
        branch("c = Equal(t, {4;})", otherwise="Softmax<axis=0>(x)"),
        look_up(row="Mul(u, {4;})"),
    ],
)
def test_what_holds_at_the_top_of_a_range_must_hold_below(body, tmp_path):
    model = model_of(SIZES + body)
    shards, given = sharded_session(graph_of(model, tmp_path, batch=4, seq=4)), {"x": noise(4, 4, 4)}
    assert_same(shards.run(None, given), session(model.SerializeToString()).run(None, given))
    with pytest.raises(pl.InputError, match="works across the batch"):
        shard(graph_of(model, tmp_path, **RANGES), "batch", [1, 1])


def test_the_opset_decides_what_a_softmax_spans(tmp_path):
    body = "p = Transpose(x)  y = Softmax<axis=1>(p)"
    shard(graph_of(model_of(body, opset=13), tmp_path, **RANGES), "batch", [1, 1])
    with pytest.raises(pl.InputError, match="Softmax"):
        shard(graph_of(model_of(body, opset=12), tmp_path, **RANGES), "batch", [1, 1])


def test_a_sum_up_to_the_longest_row_is_refused_in_a_written_plan(tmp_path):
    """Samples whose shards have the same longest row would not show it."""
    body = """h = MatMul(x, w4x4)  longest = ReduceMax(lengths)  used = Slice(h, {0}, longest, {1})
        y = ReduceSum<keepdims=0>(used, {1})"""
    graph = graph_of(model_of(body, "float[batch, 16, 4] x, int64[batch] lengths"), tmp_path, batch=32)
    plan = pl.Plan(
        [pl.Stage("A", ("join/y",))], rewrites=[{"kind": "shards", "dim": "batch", "shares": [1, 1]}]
    )
    with pytest.raises(pl.InputError, match=r"op 'longest' \(ReduceMax\) works across the batch"):
        pl.compile_plan(graph, plan, pl.Cluster([pl.Device("A", backend="onnxruntime")]))


def test_a_size_that_a_request_gives_may_not_shape_the_batch(tmp_path):
    model = model_of("y = Reshape(x, sizes)", "float[batch, 4] x, int64[2] sizes")
    graph = graph_of(model, tmp_path, batch=4)
    with pytest.raises(pl.InputError, match="only a request shows"):
        shard(graph, "batch", [1, 1])
