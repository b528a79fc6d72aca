import gc
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import placement as pl
from placement.graphs.formats import scratch
from placement.graphs.formats.onnx import data as onnx_data
from placement.graphs.formats.pieces import cut, whole
from tests.builders import plan_of, two_devices
from tests.graphs.formats import samples
from tests.graphs.formats.samples import assert_pieces_match, noise, parse, save

BACKENDS = ("onnxruntime", "openvino")
WHEEL_MODELS = Path(onnx.__file__).parent / "backend" / "test" / "data"


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(model, **dims):
        path = save(model, tmp_path)
        return pl.load_graph(path, dims=dims), path

    return saved_and_loaded


@pytest.mark.parametrize("backend", BACKENDS)
def test_weight_chains_follow_their_op_and_never_travel(load, backend):
    graph, path = load(samples.weight_chains())
    assert {op.name: op.weights for op in graph.ops} == {"r": (), "first": ("half",), "y": ("bytes", "scale")}
    schedule = pl.simulate(pl.Problem(graph, two_devices()), plan_of("A: r", "B: first y"))
    assert [transfer.tensor for transfer in schedule.transfers] == ["r"]
    weights, r, first = 144 * 2 + 144 + 4, 144 * 4, 64 * 4
    assert schedule.peak_memory == {"A": 2 * r, "B": weights + r + first}
    assert_pieces_match(graph, path, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seq", [1, 5, 2])
def test_shape_arithmetic_belongs_to_the_reshape(load, backend, seq):
    graph, path = load(samples.shape_arithmetic(), seq=seq)
    assert [(op.name, op.inputs) for op in graph.ops] == [("a", ("x",)), ("r", ("a",)), ("y", ("r",))]
    assert (graph.tensors["y"].shape, graph.source.dims) == ((seq, 4), {"seq": seq})
    assert_pieces_match(graph, path, backend)


def test_symbolic_dimensions_are_named_and_never_assumed(load):
    model = parse("g (float[batch, seq, 16] x, float[?] z) => (float[] y) { y = Add(x, z) }")
    with pytest.raises(pl.InputError, match=r"model\.onnx: .*'batch', 'seq', 'z\.0'.* --dim batch=N"):
        load(model)
    sizes = {"batch": 2, "seq": 3, "z.0": 16}
    assert load(model, **sizes)[0].tensors["y"].nbytes == 2 * 3 * 16 * 4
    with pytest.raises(pl.InputError, match="unknown dimension 'seqq'; did you mean 'seq'"):
        load(model, **sizes, seqq=3)
    with pytest.raises(pl.InputError, match=r"node 'y' \(Add\) .* does not fit its inputs"):
        load(model, **sizes | {"z.0": 5})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("flag", [True, False])
def test_outer_values_are_inputs_of_an_if(load, backend, flag):
    graph, path = load(samples.branch_on_outer_values())
    assert (set(graph.ops[-1].inputs), graph.ops[-1].weights) == ({"flag", "a"}, ("w",))
    assert_pieces_match(graph, path, backend, {"x": noise(2, 8), "flag": np.array(flag)})


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_omitted_name_makes_no_edge(load, backend):
    graph, path = load(samples.omitted_names())
    assert [(op.inputs, op.outputs) for op in graph.ops[:2]] == [(("x",), ("c",)), (("c",), ("h",))]
    assert graph.ops[1].flops == 2 * 5 * (12 * 4 + 12 * 3)
    assert_pieces_match(graph, path, backend)


def test_missing_and_repeated_names_become_distinct_and_stable(load, tmp_path):
    text = 'g (float[2] x) => (float[2] f) { "0"=Relu(x) b=Relu("0") c=Relu(b) d=Abs(c) e=Abs(d) f=Neg(e) }'
    model = parse(text, named=False)
    reference = save(model, tmp_path, "reference")  # ONNX Runtime refuses repeated names
    for node, name in zip(model.graph.node, ["", "", "", "n", "n", "Relu_0"], strict=True):
        node.name = name
    graph, _ = load(model)
    assert list(graph.position) == ["Relu_0_2", "Relu_b", "Relu_c", "n_d", "n_e", "Relu_0"]
    assert_pieces_match(graph, reference, "onnxruntime")


@pytest.mark.parametrize("named", [True, False])
def test_node_order_and_weights_among_the_inputs_change_nothing(load, named):
    model = samples.diamond()
    for node in () if named else model.graph.node:
        node.name = ""
    tidy, _ = load(model)
    model.graph.node.reverse()
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [8, 8]))
    untidy, path = load(model)
    assert (untidy.ops, list(untidy.tensors.items())) == (tidy.ops, list(tidy.tensors.items()))
    assert_pieces_match(untidy, path, "onnxruntime")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, b)  b = Relu(a)  y = Neg(b)", "cycle through the ops '[ab]', '[ab]'$"),
        ("y = Add(x, ghost)", "'y' reads 'ghost', which nothing makes"),
        ("a = Relu(x)", "nothing makes the outputs 'y'"),
        ("y = Relu(x)  y = Neg(x)", "makes 'y', which the model already has"),
    ],
)
def test_bad_wiring_is_named(load, body, message):
    with pytest.raises(pl.InputError, match=message):
        load(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def external(name, shape, location):
    tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=shape, data_location=1)
    tensor.external_data.add(key="location", value=location)
    return tensor


def test_absent_external_weights_can_be_planned_for_but_not_run(load):
    model = parse("g (float[1, 30000] x) => (float[1, 25000] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(external("w", [30000, 25000], "huge.data"))
    graph, _ = load(model)
    assert graph.weight_bytes == 3 * 10**9
    assert pl.simulate(pl.Problem(graph, two_devices()), plan_of("A: y")).latency > 0
    with pytest.raises(pl.InputError, match=r"huge\.data: .*missing"):
        whole(graph)


@pytest.mark.parametrize("location", ["../outside.data", "{folder}/outside.data"])
def test_external_weights_stay_inside_the_models_folder(tmp_path, location):
    (tmp_path / "outside.data").write_bytes(bytes(256))
    (folder := tmp_path / "inside").mkdir()
    model = parse("g (float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(external("w", [8, 8], location.format(folder=tmp_path)))
    graph = pl.load_graph(save(model, folder))
    with pytest.raises(pl.InputError, match="must lie in the model's folder"):
        whole(graph)


@pytest.mark.parametrize("backend", BACKENDS)
def test_external_weights_run(tmp_path, backend):
    text = "g (float[2, 64] x) => (float[] y) { a = MatMul(x, w)  b = MatMul(a, v)  y = Reshape(b, to) }"
    model = parse(text, w=noise(64, 64), v=noise(64, 50), to=np.int64([10, 10]))
    reference = save(model, tmp_path, "reference")
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    graph = pl.load_graph(tmp_path / "model.onnx")
    assert graph.tensors["y"].shape == (10, 10)
    assert_pieces_match(graph, reference, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_large_weights_go_through_one_temporary_file(load, tmp_path, monkeypatch, backend):
    monkeypatch.setattr(onnx_data, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(onnx_data, "SMALL_BYTES", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (abandoned := tmp_path / f"{scratch.PREFIX}killed").mkdir()
    (abandoned / scratch.FILE).touch()
    graph, path = load(samples.branch_on_outer_values())
    other = whole(pl.load_graph(path))
    inputs = {"x": noise(2, 8), "flag": np.array(True)}
    assert_pieces_match(graph, path, backend, inputs)
    assert not whole(graph).model.graph.initializer[0].raw_data
    assert (abandoned.exists(), other.folder.exists()) == (False, True)
    copy = pickle.loads(pickle.dumps(graph))
    del graph, other
    gc.collect()
    assert not list(tmp_path.glob(f"{scratch.PREFIX}*"))
    assert_pieces_match(copy, path, backend, inputs)


UNUSUAL = {
    "function": parse(
        """g (float[2, 8] x) => (float[2, 8] y) { a = local.Layer(x, w)  y = local.Layer<slope=0.5>(a, w) }
        <domain: "local", opset_import: ["": 17]>
        Layer <slope: float = 0.3> (x, w) => (y) {
            p = MatMul(x, w)  y = LeakyRelu<alpha: float = @slope>(p) }""",
        imports=', "local": 1',
        w=noise(8, 8),
    ),
    "function that passes on an unset attribute": parse(
        """g (float[2, 8] x) => (float[2, 8] y) { a = local.Outer(x)  y = Neg(a) }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Outer <slope> (x) => (y) { y = local.Inner<slope: float = @slope>(x) }
        <domain: "local", opset_import: ["": 17]>
        Inner <slope: float = 0.3> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }""",
        imports=', "local": 1',
    ),
    "sequence": parse(
        """g (float[4, 3] x) => (float[] y, int64 n) { s = SplitToSequence(x)  i = Constant<value=int64{1}>()
        t = SequenceErase(s, i)  c = ConcatFromSequence<axis=0>(t)  y = Relu(c)  n = SequenceLength(t) }"""
    ),
    "optional": parse("g (float[3] x) => (float[] y) { o = Optional(x)  y = OptionalGetElement(o) }"),
    "data-dependent shape": parse(
        """g (float[4, 3] x) => (float[] y) { r = Relu(x)  n = NonZero(r)  s = Shape(n)
        ones = ConstantOfShape<value=float[1]{1}>(s)  f = Cast<to=1>(n)  y = Add(f, ones) }"""
    ),
    "runtime's own operators": parse(
        "g (float[2, 8] x) => (float[] y) { a = com.microsoft.FusedMatMul(x, w)  y = com.microsoft.Gelu(a) }",
        imports=', "com.microsoft": 1',
        w=noise(8, 5),
    ),
    "nested subgraphs": parse(
        """g (float[2, 8] x) => (float[] y) { a = Tanh(x)  n = Constant<value=int64{3}>()
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[2, 8] s) => (bool on, float[2, 8] t) {
            on = Identity(go)  zero = Constant<value=int64{0}>()  first = Equal(i, zero)
            t = If(first) <then_branch = p () => (float[2, 8] u) { u = MatMul(s, w) },
                           else_branch = q () => (float[2, 8] v) { v = Add(s, a) }> }> }""",
        w=noise(8, 8),
    ),
    "old opset": parse(
        """g (float[2, 8] x) => (float[] y) { s = Shape(x)  n = Slice<starts=[0], ends=[1]>(s)
        rest = Constant<value=int64[2]{2, 4}>()  to = Concat<axis=0>(n, rest)  r = Reshape(x, to)
        y = Unsqueeze<axes=[0]>(r) }""",
        opset=7,
    ),
    "outputs that no op computes": parse(
        """g (float[2] x, float[3] idle) => (float[2] x, float[2] w, int64[1] s, float[2] k, float[2] y) {
        s = Shape(x)  k = Constant<value=float[2]{1, 2}>()  a = Add(w, k)  y = Mul(x, a)  dead = Neg(y) }""",
        w=noise(2),
    ),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_models_import_and_cut(load, kind):
    graph, path = load(UNUSUAL[kind])
    assert len(graph) >= 2
    assert np.isfinite(pl.Problem(graph, two_devices()).seconds).all()
    assert_pieces_match(graph, path, "onnxruntime")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_runtime_supplies_the_shapes_of_its_own_operators(load, monkeypatch, backend):
    if backend == "openvino":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    graph, _ = load(UNUSUAL["runtime's own operators"])
    assert (graph.tensors["y"].shape, graph.ops[0].flops, graph.source.notes) == ((2, 5), 160, ())


def test_what_is_not_understood_is_guessed_and_said(load):
    text = "g (float[100] x) => (float[] y) { a = acme.Magic(x)  n = NonZero(a)  y = Cast<to=1>(n) }"
    problem = pl.Problem(load(parse(text, imports=', "acme": 1'))[0], two_devices())
    assert [(t.shape, t.nbytes) for t in problem.graph.tensors.values()][1:3] == [(None, 400), (None, 800)]
    assert (problem.seconds > 0).all()
    assert "'a', 'n', 'y' are not known" in problem.notes[0]
    assert "'Magic' is not known" in problem.notes[1]


def test_stale_shapes_in_the_file_are_ignored(load):
    text = "g (float[n, 8] x) => (float[1, 8] y) <float[1, 8] a> { a = Relu(x)  y = Neg(a) }"
    assert load(parse(text), n=4)[0].tensors["a"].shape == (4, 8)


def test_random_values_are_made_once_and_not_in_each_stage(load):
    text = "g (float[4] x) => (float[4] y) { r = RandomNormal<shape=[4]>()  a = Add(x, r)  y = Sub(a, r) }"
    assert set(cut(load(parse(text))[0], ["y"]).inputs) == {"a", "r"}


def test_sparse_weights(load):
    model = parse("g (float[4] x) => (float[4] y) { a = Relu(x)  y = Add(a, w) }")
    values, indices = numpy_helper.from_array(noise(2), "w"), numpy_helper.from_array(np.int64([0, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    graph, path = load(model)
    assert graph.weights == {"w": 16}
    assert_pieces_match(graph, path, "onnxruntime")


@pytest.mark.parametrize(
    ("node", "flops"),
    [
        ("Conv<group=2>(x, kernel)", 2 * (6 * 3 * 3) * (2 * 3 * 3)),
        ("ConvTranspose(x, back)", 2 * 100 * (3 * 2 * 2)),
        ("MaxPool<kernel_shape=[2, 2]>(x)", 64 * 4),
        ("MatMul(x, matrix)", 2 * 20 * 5 * 7),
        ('Einsum<equation="...ij,jk->...ik">(x, matrix)', 2 * 20 * 5 * 7),
        ("Transpose(x)", 0),
    ],
)
def test_flops_match_a_count_by_hand(load, node, flops):
    weights = {"kernel": noise(6, 2, 3, 3), "back": noise(4, 3, 2, 2), "matrix": noise(5, 7)}
    graph, _ = load(parse(f"g (float[1, 4, 5, 5] x) => (float[] y) {{ y = {node} }}", **weights))
    assert graph.ops[0].flops == flops


def test_long_chains_need_no_recursion_and_stay_linear(load):
    count = 1500
    steps = (f"c{i + 1} = Add(c{i}, w{i})  x{i + 1} = Mul(x{i}, c{i + 1})" for i in range(count))
    weights = {name: noise(16) for name in ("c0", *(f"w{i}" for i in range(count)))}
    model = parse(f"g (float[16] x0) => (float[16] x{count}) {{ {' '.join(steps)} }}", **weights)
    model.graph.node.reverse()
    graph, _ = load(model)
    assert len(graph) == count
    assert max(len(op.weights) for op in graph.ops) <= 32
    assert len(cut(graph, [f"x{count}"]).model.graph.node) == count + 1


def test_a_graph_survives_pickling(load):
    graph, path = load(samples.shape_arithmetic(), seq=3)
    assert_pieces_match(pickle.loads(pickle.dumps(graph)), path, "onnxruntime")


@pytest.mark.parametrize(("name", "millions"), [("resnet50", 25.6), ("vgg19", 143.7), ("shufflenet", 1.4)])
def test_constant_of_shape_makes_weights(name, millions):
    graph = pl.load_graph(WHEEL_MODELS / "light" / f"light_{name}.onnx")
    assert graph.weight_bytes / 4e6 == pytest.approx(millions, abs=0.06)
    assert not graph.source.notes
    assert all(op.flops is not None and op.type != "ConstantOfShape" for op in graph.ops)


def test_a_real_export_with_symbolic_shapes():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = Path(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:
        pytest.skip(f"the model hub is out of reach: {error}")
    graph = pl.load_graph(path, dims={"batch_size": 1, "sequence_length": 16})
    assert not graph.source.notes
    assert not {"Shape", "Constant", "Concat"} & {op.type for op in graph.ops}
    ids = np.arange(1000, 1016)[None]
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert_pieces_match(graph, path, "onnxruntime", inputs)
