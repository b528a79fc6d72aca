"""Whatever the plan and the request, a call gives the original model's values or raises."""

import json
import runpy
import warnings

import numpy as np
import onnxruntime
import pytest

import placement as pl
from placement.envs.executors.runner.exported import ExportedModel
from placement.graphs.formats.pieces import openvino_hazards
from tests.builders import plan_of
from tests.graphs.formats.samples import noise, parse, save
from tests.placement.proof.scripted import shorten
from tests.real_devices import CLUSTERS, cluster_file, load

f32, NAN, INF = np.float32, np.nan, np.inf
SCORES = f32(np.arange(200) % 3 == 1)


def model(ends, body, opset=17, **weights):
    return parse(f"g {ends} {{ {body} }}", opset, **{name: np.asarray(x) for name, x in weights.items()})


HASH = model(
    "(int64[3] user, int64[3] item) => (int64[3] y)",
    "a = Mul(user, k)  b = Add(a, item)  y = Mod(b, m)",
    k=100003,
    m=299,
)
REMAINDER = model("(int64[2] ids) => (int64[2] y)", "r = Mod(ids, k)  y = Neg(r)", k=7)
NAN_TEST = model("(float[3] x) => (float[3] y)", "r = Relu(x)  n = IsNaN(r)  y = Where(n, k, r)", k=f32(42))
TOP = model("(float[200] x) => (int64[10] y)", "r = Abs(x)  v, y = TopK(r, k)", k=[10])
SEEDED = model("(float[4] x) => (float[4] y)", "r = RandomUniform<shape=[4], seed=0.0>()  y = Add(x, r)")
LOOKUP = model("(int64[2] ids) => (float[2, 4] y)", "g = Gather(table, ids)  y = Neg(g)", table=noise(5, 4))

# A model, a request, and its right values. Where those are None, they are ONNX Runtime's.
CASES = {
    "a hash of ids": (HASH, {"user": [50_000, 123_456, 7], "item": [11, 12, 13]}, [220, 250, 75]),
    "times in float64": (
        model("(double[3] end, double[3] start) => (float[3] y)", "d = Sub(end, start)  y = Cast<to=1>(d)"),
        {"end": 1.7e9 + np.array([1, 30, 100]), "start": np.full(3, 1.7e9)},
        [1, 30, 100],
    ),
    "an id beyond 32 bits": (REMAINDER, {"ids": [2**40 + 1, 10]}, [-3, -3]),
    "an id beyond 24 bits": (REMAINDER, {"ids": [2**30 + 1, 10]}, [-2, -3]),
    "a copied id": (
        model("(int64[1] x) => (int64[2] y)", "a = Identity(x)  y = Concat<axis=0>(a, k)", k=[1]),
        {"x": [2**40]},
        [2**40, 1],
    ),
    "a large constant": (
        model("(int64[1] x) => (bool[1] y)", "a = Identity(x)  y = Less(a, k)", k=2**40),
        {"x": [2**31 - 1]},
        [True],
    ),
    "bytes that wrap": (
        model("(uint8[1] x) => (uint8[1] y)", "a = Add(x, x)  y = Identity(a)"),
        {"x": np.uint8([200])},
        [144],
    ),
    "a float as an id": (
        model("(float[1] x) => (int64[1] y)", "a = Neg(x)  y = Cast<to=7>(a)"),
        {"x": f32([-(2**40)])},
        [2**40],
    ),
    "NaN in a request": (NAN_TEST, {"x": f32([NAN, -1, 2])}, [42, 0, 2]),
    "NaN from within": (
        model("(float[2] x) => (float[2] y)", "s = Sqrt(x)  y = Relu(s)"),
        {"x": f32([-1, 4])},
        [NAN, 2],
    ),
    "zero over zero": (
        model("(float[2] x) => (float[2] y)", "d = Div(x, x)  y = Softmax(d)"),
        {"x": f32([0, 4])},
        [NAN, NAN],
    ),
    "infinities that cancel": (
        model("(float[2] x) => (float[2] y)", "d = Sub(x, x)  y = Relu(d)"),
        {"x": f32([INF, 4])},
        [NAN, 0],
    ),
    "a product that overflows": (
        model("(float[1] x) => (float[1] y)", "p = Mul(x, x)  d = Sub(p, p)  y = Relu(d)"),
        {"x": f32([1e30])},
        [NAN],
    ),
    "a softmax over nothing": (
        model(
            "(float[2] x, bool[2] keep) => (float[2] y)",
            "m = Where(keep, x, k)  s = Softmax(m)  y = Relu(s)",
            k=f32(-INF),
        ),
        {"x": f32([1, 2]), "keep": [False, False]},
        [NAN, NAN],
    ),
    "the largest of nothing": (
        model(
            "(float[2] x, bool[2] keep) => (float y)", "c = Compress(x, keep)  y = ReduceMax<keepdims=0>(c)"
        ),
        {"x": f32([1, 2]), "keep": [False, False]},
        -INF,
    ),
    "ties": (TOP, {"x": SCORES}, np.arange(1, 30, 3)),
    "a seed of 0": (SEEDED, {"x": f32([0] * 4)}, None),
    "four bits at a cut": (
        model(
            "(float[4] x) => (float[4] y)",
            "q = QuantizeLinear<output_dtype=22>(x, s)  y = DequantizeLinear(q, s)",
            21,
            s=f32(0.5),
        ),
        {"x": f32([1, -2, 3, 9])},
        [1, -2, 3, 3.5],
    ),
    "a product inside a branch": (
        model(
            "(int64[1] x, bool c) => (int64[1] y)",
            """a = Identity(x)  y = If(c) <then_branch = t () => (int64[1] p) { p = Mul(a, k) },
            else_branch = e () => (int64[1] q) { q = Neg(a) }>""",
            k=100003,
        ),
        {"x": [50_000], "c": True},
        [5_000_150_000],
    ),
}


def expected_values(case):
    proto, request, values = CASES[case]
    if values is None:
        return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, request)[0]
    return values


def plans_for(graph):
    first, *rest = graph.position
    return [pl.Plan([pl.Stage("A", [first, *rest])]), pl.Plan([pl.Stage("A", [first]), pl.Stage("B", rest)])]


@pytest.mark.filterwarnings("ignore:.*ONNX Runtime runs its stage")
@pytest.mark.parametrize("cluster", ["openvino", "hetero"])
@pytest.mark.parametrize("case", CASES)
def test_any_plan_gives_the_right_values(case, cluster, tmp_path):
    proto, request, _ = CASES[case]
    graph = load(proto, tmp_path)
    for plan in plans_for(graph):
        with pl.compile_plan(graph, plan, CLUSTERS[cluster]) as compiled:
            np.testing.assert_array_equal(compiled(request)["y"], expected_values(case))


@pytest.mark.filterwarnings("ignore:.*ONNX Runtime runs its stage")
@pytest.mark.parametrize("case", CASES)
def test_an_export_gives_the_right_values_or_is_refused(case, tmp_path, cli):
    proto, request, _ = CASES[case]
    graph = pl.load_graph(path := save(proto, tmp_path))
    for plan in plans_for(graph):
        plan.save(tmp_path / "plan.json")
        export = (
            "export",
            path,
            tmp_path / "plan.json",
            "--cluster",
            cluster_file(tmp_path),
            "-o",
            tmp_path / "out",
        )
        assert cli(*export, "--to", "onnx").status == 0
        with ExportedModel(tmp_path / "out") as exported:
            np.testing.assert_array_equal(exported(request)["y"], expected_values(case))
        if (done := cli(*export, "--to", "openvino")).status:
            assert "cannot run on OpenVINO" in done.err
            continue
        for hetero in (False, True):
            with ExportedModel(tmp_path / "out", hetero=hetero) as exported:
                if case == "four bits at a cut":
                    np.testing.assert_array_equal(exported(request)["y"], expected_values(case))
                    continue
                with pytest.raises(ValueError, match="OpenVINO would give wrong outputs"):
                    exported(request)


def test_an_index_beyond_its_table_raises_as_in_the_original(tmp_path):
    graph = load(LOOKUP, tmp_path)
    with pl.compile_plan(graph, plan_of("A: g y"), CLUSTERS["openvino"]) as compiled:
        np.testing.assert_array_equal(compiled({"ids": [4, -5]})["y"], -noise(5, 4)[[4, 0]])
        for ids in ([5, 0], [2**32, 0]):
            with pytest.raises(pl.PlacementError, match="out of data bounds"):
                compiled({"ids": ids})


@pytest.mark.parametrize(
    ("proto", "kept_off"),
    [(HASH, "a b y"), (REMAINDER, "r"), (TOP, "v"), (SEEDED, "r"), (LOOKUP, ""), (NAN_TEST, "")],
)
def test_no_method_puts_a_doubtful_op_on_openvino_however_fast_it_is(proto, kept_off, tmp_path):
    graph = load(proto, tmp_path)
    problem = pl.Problem(graph, CLUSTERS["mixed"], costs=np.tile([1e-3, 1.0], (len(graph), 1)))
    placed = pl.place(problem, "heft", measure=False).devices
    assert [op for op in graph.position if placed[op] == "B"] == kept_off.split()
    assert any("kept off OpenVINO" in note for note in problem.notes) == bool(kept_off)


def test_openvino_alone_takes_what_a_call_can_check_and_refuses_the_rest(tmp_path, cli, monkeypatch):
    shorten(monkeypatch)
    flags = ("--cluster", cluster_file(tmp_path), "--method", "heft", "-o", tmp_path / "plan.json", "--json")
    assert cli("place", save(REMAINDER, tmp_path), *flags).json["outputs_match"] is True
    done = cli("place", save(HASH, tmp_path), *flags)
    assert done.status == 1 and "'a' cannot run on OpenVINO" in done.err and "onnxruntime" in done.err


def test_a_hash_is_right_with_no_flags(tmp_path, cli, monkeypatch):
    shorten(monkeypatch)
    path, plan = save(HASH, tmp_path), tmp_path / "plan.json"
    assert (
        cli("place", path, "-o", plan).status
        == cli("export", path, plan, "--to", "onnx", "-o", tmp_path / "out").status
        == 0
    )
    script = runpy.run_path(str(tmp_path / "out" / "placed_model.py"))
    with warnings.catch_warnings(action="error"), script["PlacedModel"]() as exported:
        assert exported(CASES["a hash of ids"][1])["y"].tolist() == [220, 250, 75]


def test_masks_positions_and_norms_stay_on_openvino_with_no_check_inside(tmp_path):
    proto = model(
        "(int64[1, 6] ids, int64[1, 6] mask, float[1, 6] bias) => (float[1, 6] y)",
        """padded = Equal(ids, one)  real = Cast<to=7>(padded)  positions = CumSum(real, one)
        count = ReduceSum(mask)  total = Add(positions, count)  numbers = Cast<to=1>(total)
        words = Gather(table, ids)  x = Add(words, numbers)
        squares = Mul(x, x)  mean = ReduceMean(squares)  raised = Add(mean, eps)  norm = Sqrt(raised)
        scaled = Div(x, norm)  positive = Relu(scaled)  scores = Add(positive, bias)  y = Softmax(scores)""",
        one=1,
        table=noise(9),
        eps=f32(1e-5),
    )
    graph = load(proto, tmp_path)
    assert openvino_hazards(graph) == {}
    request = {"ids": [[8, 1, 2, 1, 0, 3]], "mask": [[1] * 6], "bias": f32([[0, 0, 0, 0, -INF, -3e38]])}
    with pl.compile_plan(graph, pl.Plan([pl.Stage("A", graph.position)]), CLUSTERS["openvino"]) as compiled:
        found, (stage,) = compiled(request)["y"], compiled.runner.stages
    assert stage.limits.keys() == request.keys() and not stage.spare._calls
    np.testing.assert_allclose(
        found, onnxruntime.InferenceSession(proto.SerializeToString()).run(None, request)[0], atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:.*ONNX Runtime runs its stage")
@pytest.mark.parametrize("seed", range(40))
def test_random_integer_arithmetic_is_exact(seed, tmp_path):
    rng, names, steps = np.random.default_rng(seed), ["x", "mask"], []
    constants = {f"k{n}": int(rng.choice([-1, 1]) * 2 ** rng.uniform(1, 14)) for n in range(4)}
    for number in range(4):
        kind = rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"])
        second = f"k{number}" if kind in ("Div", "Mod") or rng.random() < 0.5 else rng.choice(names)
        steps.append(f"t{number} = {kind}({names[-1 - (number == 0) * (seed % 2)]}, {second})")
        names.append(f"t{number}")
    proto = model("(int64[8] x, int64[8] mask) => (int64[8] t3)", "  ".join(steps), **constants)
    graph, original = load(proto, tmp_path), onnxruntime.InferenceSession(proto.SerializeToString())
    for plan in plans_for(graph):
        with pl.compile_plan(graph, plan, CLUSTERS["openvino"]) as compiled:
            for bits in (1, 7, 21, 25, 31, 40):
                request = {name: rng.integers(-(2**bits), 2**bits, 8) for name in ("x", "mask")}
                np.testing.assert_array_equal(compiled(request)["t3"], original.run(None, request)[0])


def test_an_export_holds_openvino_to_the_models_precision_unless_asked(tmp_path, cli):
    path = save(NAN_TEST, tmp_path)
    plan_of("A: r", "B: n y").save(tmp_path / "plan.json")
    cluster = cluster_file(tmp_path, b='backend = "openvino"\nprecision = "BF16"')
    assert (
        cli(
            "export",
            path,
            tmp_path / "plan.json",
            "--cluster",
            cluster,
            "--to",
            "openvino",
            "-o",
            tmp_path / "out",
        ).status
        == 0
    )
    devices = json.loads((tmp_path / "out" / "manifest.json").read_text())["devices"]
    assert [device["precision"] for device in devices.values()] == [None, "bf16"]
    with ExportedModel(tmp_path / "out") as exported:
        own, lowered = (str(stage.compiled.get_property("EXECUTION_MODE_HINT")) for stage in exported.stages)
        assert exported.stages[0].precision == "f32"
    assert "ACCURACY" in own and "PERFORMANCE" in lowered
