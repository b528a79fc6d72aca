"""JAX functions and PyTorch modules over ranges of shapes."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import placement as pl
from placement.envs.executors import make_executor
from placement.envs.problem.plan import Fallback
from tests.placing import plan_by, random_plan, real_cluster

TORCH = real_cluster("torch", "cpu", "cpu")


class Attention(nn.Module):
    """It counts its tokens, and takes other paths for one token and for many."""

    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, mask):
        batch, length, _ = x.shape
        self.seen += mask.sum()
        heads = self.project(x).view(batch, length, 2, 4).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads) if length > 1 else -heads
        mixed = mixed.transpose(1, 2).reshape(batch, length, 8) + torch.arange(length)[:, None]
        return self.out(mixed * (2 if length > 6 else 1)) * mask[..., None] + self.seen


def request(batch, length):
    return torch.randn(batch, length, 8), torch.ones(batch, length)


def test_a_module_is_traced_again_only_where_it_takes_another_path():
    model = Attention()
    graph = pl.trace(model, request(2, 4), dims={"batch": (2, 3), "seq": (1, 12)})
    assert graph.source.axes == {"x": ("batch", "seq", 8), "mask": ("batch", "seq")}
    assert graph.tensors[graph.outputs[0]].shape == (3, 12, 4)
    assert max(op.flops for op in graph.ops if op.type == "linear") == 2 * 3 * 12 * 8 * 8
    plan = random_plan(np.random.default_rng(0), graph, TORCH, 0.4).checked(graph, TORCH)
    runnable = make_executor(graph, TORCH)(plan)
    for batch, length in ((3, 12), (2, 7), (2, 3), (3, 5), (2, 1), (3, 1), (2, 9)):
        given = request(batch, length)
        assert_close(runnable.call_model(given, {}), model(*given))
    assert len(runnable._traces) == 2
    with pytest.raises(pl.InputError, match=r"'x'.*seq is 13; the plan is for batch=2:3, seq=1:12"):
        runnable.call_model(request(2, 13), {})
    with pytest.raises(pl.InputError, match=r"'mask' has the shape \[2, 4\]"):
        runnable.call_model((request(2, 5)[0], request(2, 4)[1]), {})


def test_the_sizes_of_a_builder_and_of_a_pt2_file_may_be_ranges(tmp_path):
    (tmp_path / "step.py").write_text(
        "import torch\n"
        "def build(past):\n"
        "    step = lambda cache, mask: (torch.cat([cache, torch.ones(1)]) * mask).cumsum(0)\n"
        "    return step, (torch.ones(past), torch.ones(past + 1))\n"
    )
    graph = pl.load_graph(f"{tmp_path}/step.py:build", dims={"past": (0, 5)})
    assert graph.source.axes == {"cache": ("past",), "mask": ("past+1",)}
    executor = make_executor(graph, TORCH)
    split = executor(plan_by(graph, lambda op: TORCH.names[op.type == "cumsum"]))
    found = split.stream(executor.example_inputs(sizes={"past": past}) for past in (0, 3))
    assert [outputs[graph.outputs[0]].tolist() for outputs in found] == [[1], [1, 2, 3, 4]]

    model = nn.Bilinear(4, 4, 2)
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(model, (torch.ones(3, 4), torch.ones(3, 4)), dynamic_shapes=(rows, rows))
    torch.export.save(exported, tmp_path / "m.pt2")
    graph = pl.load_graph(tmp_path / "m.pt2", dims={"input1.0": (2, 9)})
    assert graph.source.dims == {"input1.0": (2, 9)}
    assert graph.source.axes == dict.fromkeys(("input1", "input2"), ("input1.0", 4))


def test_a_jax_function_keeps_its_devices_at_every_size():
    jax = pytest.importorskip("jax")
    cluster = real_cluster("jax", "cpu:0", "cpu:1")
    params = {name: jax.numpy.eye(4) * scale for scale, name in enumerate(("left", "right"), 1)}

    def model(params, x):
        left = sum(x[step] @ params["left"] for step in range(len(x)))  # so the ops differ between sizes
        return left + jax.numpy.tanh(x @ params["right"]).mean(0)

    example, dims = (params, np.ones((2, 4), np.float32)), {"x.0": (1, 4)}
    graph = pl.trace(model, example, dims=dims)
    plan = plan_by(graph, lambda op: cluster.names["params.right" in op.weights])
    plan = replace(plan, fallbacks=[Fallback(cluster.names[0], {"x.0": 1})], shapes=dims)
    placed = pl.place_model(model, example, cluster=cluster, plan=plan)
    for rows in (4, 1, 2, 3, 2):
        x = np.random.default_rng(rows).standard_normal((rows, 4), np.float32)
        np.testing.assert_allclose(placed(params, x), model(params, x), rtol=1e-5, atol=1e-5)
    traces = [stages for _, stages in placed._runnable._traces]
    assert len(traces) == 2
    (copy,) = {
        id(w) for stages in traces for t in stages.tasks if t.site.name == cluster.names[1] for w in t.weights
    }
    assert copy != id(params["right"])
    with pytest.raises(pl.InputError, match=r"x\.0 is 5"):
        placed(params, np.ones((5, 4), np.float32))
    with pytest.raises(pl.InputError, match=r"for x\[2, 1\], JAX cannot trace"):
        pl.trace(model, example, dims={"x.1": (1, 4)})


def test_a_stream_owns_its_inputs_and_a_fork_is_refused(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    graph = pl.trace(model, buffer := torch.zeros(1, 4))
    runnable = make_executor(graph, TORCH)(plan_by(graph, lambda op: TORCH.names[op.type == "tanh"]))
    found = runnable.stream({"input": buffer.fill_(number)} for number in range(20))
    for number, outputs in enumerate(list(found)):
        assert_close(outputs[graph.outputs[0]], model(torch.full((1, 4), float(number))))
    with monkeypatch.context() as child, pytest.raises(pl.PlacementError, match="fork"):
        child.setattr(os, "getpid", lambda: -1)
        runnable({"input": buffer})
