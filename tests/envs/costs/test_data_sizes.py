"""A size that depends on the data is bounded, taken from a run, or refused under a memory limit."""

from pathlib import Path

import numpy as np
import pytest

import placement as pl
from placement.envs.costs.data_sizes import with_inputs
from tests.builders import MB, two_devices
from tests.graphs.formats.samples import as_ir, noise, parse, run_file, save
from tests.placement.proof.scripted import shorten
from tests.real_devices import cluster_file

EXPAND = (
    "g (float[1, 1000] x, int64[2] size) => (float y) { e = Expand(x, size)  y = ReduceSum<keepdims=0>(e) }"
)
FORMATS = {"onnx": lambda model: model, "ir": as_ir}


def request(rows):
    return {"x": noise(1, 1000), "size": np.int64([rows, 1000])}


@pytest.fixture(params=FORMATS)
def expand(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save(FORMATS[request.param](parse(EXPAND)), tmp_path)


def test_a_size_from_an_input_is_taken_from_a_run_or_asked_for(expand, cli):
    Path("lab.toml").write_text('[[device]]\nname = "A"\nmemory = "1 MB"')
    place = "place", expand, "--cluster", "lab.toml", "-o", "plan.json"
    asked = cli(*place)
    assert asked.status == 2 and "--inputs" in asked.err and "memory of 'A'" in asked.err
    np.savez("in.npz", **request(5000))
    refused = cli(*place, "--inputs", "in.npz")
    assert refused.status == 1 and "does not fit" in refused.err and "20 MB" in refused.err
    np.savez("in.npz", x=noise(1, 1000), size=np.int64([5, 7]))
    assert "did not run on the example inputs" in cli(*place, "--inputs", "in.npz").err
    assert not Path("plan.json").exists()


def test_python_takes_the_inputs_too(expand):
    graph, small = pl.load_graph(expand), two_devices(memory=MB)
    with pytest.raises(pl.InputError, match="inputs="):
        pl.place(pl.Problem(graph, small))
    with pytest.raises(pl.InfeasibleError, match="20 MB"):
        pl.place(pl.Problem(graph, small, inputs=request(5000)))
    pl.place(pl.Problem(graph, small, inputs=request(100)), "single").save("plan.json")
    plan = pl.load_plan("plan.json")
    assert plan.fingerprint == graph.fingerprint
    assert max(pl.simulate(pl.Problem(graph, small), plan).peak_memory.values()) == pytest.approx(404e3, 1e-3)
    with pytest.raises(pl.InputError, match="inputs="):
        pl.simulate(pl.Problem(graph, small), pl.Plan(plan.stages))


def test_a_limit_that_cannot_bind_needs_no_inputs(expand):
    devices = [pl.Device("A"), pl.Device("B", memory=MB)]
    graph = pl.load_graph(expand)
    pinned = pl.Cluster(devices, pins=[pl.Rule(pattern="*", devices="A")])
    assert set(pl.place(pl.Problem(graph, pinned), "heft").devices.values()) == {"A"}
    assert pl.simulate(
        pl.Problem(graph, pl.Cluster(devices)), pl.Plan([pl.Stage("A", graph.position)])
    ).feasible


def test_such_a_plan_needs_no_flag_repeated(expand, cli, tmp_path, monkeypatch):
    shorten(monkeypatch)
    device = 'backend = "openvino"\nmemory = "1 MB"'
    np.savez("in.npz", **request(100))
    flags = "--cluster", cluster_file(tmp_path, device, device), "--inputs", "in.npz", "--method", "heft"
    placed = cli("place", expand, *flags, "-o", "plan.json", "--json").json
    assert (
        placed["outputs_match"]
        and cli("run", expand, "plan.json", "--seconds", 0.01, "--json").json["outputs_match"]
    )
    assert cli("export", expand, "plan.json", "--to", "openvino", "-o", "out").status == 0
    report = "report", expand, "plan.json", "-o", "r.html", "--json"
    assert cli(*report).json["measured_seconds"] == placed["measured_seconds"]
    Path("in.npz").unlink()
    assert cli("simulate", expand, "plan.json", "--json").json["devices"] == placed["devices"]
    assert 400e3 < max(device["peak_bytes"] for device in placed["devices"].values()) < 410e3
    assert str(noise(1, 1000)[0, 0])[:7] not in Path("plan.json").read_text()

    np.savez("more.npz", **request(5000))
    assert cli("simulate", expand, "plan.json", "--inputs", "more.npz").status == 1
    assert cli(*report, "--inputs", "more.npz").json["measured_seconds"] is None


def test_place_model_takes_the_sizes_from_its_example():
    cluster = pl.Cluster([pl.Device("A", backend="onnxruntime", memory=MB)])
    with pytest.raises(pl.InfeasibleError, match="20 MB"):
        pl.place_model(parse(EXPAND), request(5000), cluster=cluster)


def test_sizes_are_those_at_the_top_of_a_range_and_of_each_model(tmp_path):
    text = "g (float[n, 10] x, int64[2] times) => (float[a, b] y) { y = Tile(x, times) }"
    paths = [save(parse(text), tmp_path, name) for name in "pq"]
    inputs = {f"{m}/x": noise(2, 10) for m in "pq"} | {
        "p/times": np.int64([3, 1]),
        "q/times": np.int64([1, 5]),
    }
    graph = with_inputs(pl.load_graph(paths, dims={"n": (1, 8)}), inputs)
    assert [graph.tensors[f"{m}/y"].nbytes for m in "pq"] == [8 * 3 * 40, 8 * 5 * 40]


GROW = """body = b (int64 i, bool c, float[] v) => (bool d, float[] w)
    { d = Identity(c)  w = Concat<axis=0>(v, v) }"""
KEEP = """body = b (int64 i, bool c, float[] v) => (bool d, float[] w, float[] s)
    { d = Identity(c)  w = Neg(v)  s = Abs(v) }"""
BRANCHES = """then_branch = t () => (float[] p) { p = Concat<axis=0>(x, x) },
    else_branch = e () => (float[] q) { q = Neg(x) }"""
# The nodes, and the bytes of y for the request below, which makes it as large as it can be.
BOUNDED = {
    "NonZero": ("n = NonZero(x)  y = Cast<to=1>(n)", 2 * 24 * 4),
    "Compress": ("c = Compress<axis=0>(x, keep)  y = MatMul(c, wide)", 6 * 100 * 4),
    "Unique": ("y = Unique(x)", 24 * 4),
    "TopK": ("v, i = TopK<axis=0>(x, k)  y = MatMul(v, wide)", 6 * 100 * 4),
    "Slice": ("s = Slice(x, zero, k)  y = Concat<axis=1>(s, s)", 6 * 8 * 4),
    "Reshape": ("t = Concat<axis=0>(k, rest)  r = Reshape(x, t)  y = Relu(r)", 24 * 4),
    "Gather": ("n = NonZero(keep)  y = Gather(table, n)", 6 * 100 * 4),
    "Shape": ("n = NonZero(x)  s = Shape(n)  y = ConstantOfShape(s)", 2 * 24 * 4),
    "boxes": ("b = NonMaxSuppression(boxes, scores, k)  y = Cast<to=1>(b)", 2 * 6 * 3 * 4),
    "If": (f"y = If<{BRANCHES}>(flag)", 48 * 4),
    "carried": (f'z, all = Loop<{KEEP}>(three, "", x)  y = MatMul(z, wide)', 6 * 100 * 4),
    "Loop": (f"z, y = Loop<{KEEP}>(three, flag, x)", 3 * 24 * 4),
}
UNBOUNDED = {
    "Loop": f"y = Loop<{GROW}>(three, flag, x)",
    "Range": "s = Squeeze(k)  r = Range(three, s, three)  y = Cast<to=1>(r)",
    "Pad": "p = Concat<axis=0>(k, k, k, k)  y = Pad(x, p)",
    "difference": "n = NonZero(keep)  s = Shape(n)  d = Sub(many, s)  y = ConstantOfShape(d)",
}
REQUEST = {
    "x": np.arange(1, 25, dtype=np.float32).reshape(6, 4),
    "keep": np.ones(6, bool),
    "k": np.int64([6]),
    "flag": np.array(True),
}


def model_of(nodes):
    weights = {"wide": noise(4, 100), "table": noise(6, 100), "zero": np.int64([0]), "rest": np.int64([-1])}
    weights |= {"three": np.array(3), "many": np.int64([9, 9])}
    weights |= {"boxes": REQUEST["x"][None], "scores": np.ones((1, 2, 6), np.float32)}
    text = f"g (float[6, 4] x, bool[6] keep, int64[1] k, bool flag) => (float[] y) {{ {nodes} }}"
    return parse(text, **weights)


@pytest.mark.parametrize("kind", BOUNDED)
def test_the_graphs_own_bound_is_the_largest_true_size(kind, tmp_path):
    nodes, nbytes = BOUNDED[kind]
    graph = pl.load_graph(path := save(model_of(nodes), tmp_path))
    assert graph.tensors["y"].nbytes == run_file(path, REQUEST)[0].nbytes == nbytes
    assert not graph.source.notes
    assert pl.place(pl.Problem(graph, two_devices(memory=MB)), "heft")


@pytest.mark.parametrize("kind", ["NonZero", "Compress", "Unique", "TopK", "Reshape", "Gather"])
def test_openvino_ir_has_the_same_bounds(kind, tmp_path):
    nodes, nbytes = BOUNDED[kind]
    graph = pl.load_graph(save(as_ir(model_of(nodes)), tmp_path))
    assert (graph.tensors["y"].nbytes, graph.tensors["y"].sized_by) == (nbytes, "bound")


@pytest.mark.parametrize("kind", UNBOUNDED)
def test_what_can_grow_has_no_bound(kind, tmp_path):
    path = save(model_of(UNBOUNDED[kind]), tmp_path)
    with pytest.raises(pl.InputError, match="--inputs"):
        pl.place(pl.Problem(pl.load_graph(path), two_devices(memory=MB)))
    problem = pl.Problem(pl.load_graph(path), two_devices(memory=MB), inputs=REQUEST)
    assert problem.graph.tensors["y"].nbytes == run_file(path, REQUEST)[0].nbytes


def test_a_bound_wins_over_a_small_example(tmp_path):
    graph = pl.load_graph(save(model_of(BOUNDED["Compress"][0]), tmp_path))
    assert with_inputs(graph, REQUEST | {"keep": np.zeros(6, bool)}).tensors["y"].nbytes == 2400


def test_a_stored_plan_keeps_its_fingerprint(tmp_path):
    graph = pl.load_graph(save(model_of(BOUNDED["If"][0]), tmp_path))
    assert graph.tensors["y"].nbytes != graph.tensors["y"].hashed_bytes
    assert graph.fingerprint == "37fbc9c09c0cb99863db3ea471ceb2eb"


@pytest.mark.parametrize("most", [None, 1000])
def test_a_size_that_a_module_reads_from_its_input_needs_a_bound(most):
    import torch

    class Repeat(torch.nn.Module):
        def forward(self, x, count):
            torch._check((size := count.item()) >= 0)
            if most:
                torch._check(size <= most)
            return torch.ones(size).sum() + x

    graph = pl.trace(Repeat(), (torch.ones(1), torch.tensor(5)))
    problem = pl.Problem(graph, pl.Cluster([pl.Device("A", memory=1e6)]))
    if most:
        assert pl.simulate(problem, pl.place(problem, "single")).peak_memory["A"] >= 4 * most
    else:
        with pytest.raises(pl.InputError, match=r"torch\._check"):
            pl.place(problem, "single")
