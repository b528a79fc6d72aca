"""Estimates for described devices: the work that is counted, the learned model, and how sure it is."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import placement as pl
from benchmarks import estimates_fit, estimates_timings
from placement.envs.costs.estimate import estimate_range
from placement.envs.costs.kernel_times import KernelTable, gpu_seconds, load_fitted, peak_rate
from placement.envs.hardware.catalogue import device_models
from placement.graphs import work
from placement.graphs.op_kernels import find_kernels

DATA = Path(os.environ.get("PLACEMENT_DATA", Path(__file__).parents[4] / "shared" / "data"))
GPUS = [model.name for model in device_models() if model.kind == "gpu"]


def on(*models):
    return pl.Cluster([pl.Device(model, model=model) for model in models])


def graph_of(*kernels):
    return pl.Graph([pl.Op("block", "Block", outputs=("y",), kernels=kernels)], [pl.Tensor("y", 4)])


def kernels_by_type(graph):
    return {op.type: kernels for op, kernels in zip(graph.ops, find_kernels(graph), strict=True)}


def onnx_graph(nodes, inputs, output, weights):
    def declared(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    stored = [numpy_helper.from_array(np.ones(shape, np.float32), name) for name, shape in weights.items()]
    graph = helper.make_graph(
        nodes, "g", [declared(*x) for x in inputs.items()], [declared("y", output)], stored
    )
    versions = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return pl.trace(helper.make_model(graph, opset_imports=versions))


class DecodingStep(torch.nn.Module):
    """Four heads over one cached head of 1,000 keys, then two of eight experts."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.Parameter(torch.empty(8, 256, 512, dtype=torch.bfloat16))

    def forward(self, query, cache, scores, offsets):
        keys = cache.expand(1, 4, 1000, 64)
        mixed = torch.nn.functional.scaled_dot_product_attention(query, keys, keys).view(1, 256)
        shares, _ = scores.topk(2)
        return torch._grouped_mm(shares.view(2, 1) * mixed, self.experts, offsets)


def test_a_traced_decoding_step_reads_its_cache_and_its_active_experts_once():
    with torch.device("meta"):
        shapes = [(1, 4, 1, 64), (1, 1, 1000, 64), (1, 8)]
        args = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        graph = pl.trace(DecodingStep(), (*args, torch.empty(8, dtype=torch.int32)))
    found, one_expert = kernels_by_type(graph), 256 * 512 * 2
    assert found["expand"] == found["view"] == ()
    (attention,), (experts,) = found["scaled_dot_product_attention"], found["_grouped_mm"]
    assert (attention.flops, attention.dtype) == (4 * 256 * 1000, "bfloat16")
    assert attention.nbytes == 1000 * 64 * 2 + 2 * 256 * 2
    assert graph.weight_bytes == 8 * one_expert
    assert (experts.flops, experts.nbytes) == (2 * 2 * 256 * 512, pytest.approx(2 * one_expert, 0.01))
    seconds = pl.Problem(graph, on("L4", "CPU")).seconds
    assert (seconds.sum(axis=1) == 0).tolist() == [op.type in ("view", "expand") for op in graph.ops]


def test_onnx_runtimes_mixture_counts_its_active_experts():
    node = helper.make_node("MoE", ["x", "scores", "up", "", "down"], ["y"], domain="com.microsoft", k=2)
    weights = {"up": (8, 128, 256), "down": (8, 256, 128)}
    graph = onnx_graph([node], {"x": (1, 128), "scores": (1, 8)}, (1, 128), weights)
    (kernel,) = kernels_by_type(graph)["MoE"]
    assert (kernel.flops, kernel.nbytes) == (8 * 128 * 256, pytest.approx(graph.weight_bytes / 4, 0.01))


def test_a_compiled_layer_is_one_kernel_and_an_eager_one_is_not():
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        helper.make_node("Sigmoid", ["a"], ["b"]),
        helper.make_node("Mul", ["a", "b"], ["y"]),
    ]
    shape, nbytes = (2, 16, 32, 32), 2 * 16 * 32 * 32 * 4
    conv, *rest = [k for (k,) in find_kernels(onnx_graph(nodes, {"x": shape}, shape, {"w": (16, 16, 3, 3)}))]
    assert (conv.kind, conv.rows, conv.inner, conv.columns) == ("conv", 2048, 144, 16)
    assert [kernel.kind for kernel in rest] == ["fused", "fused"]
    assert sum(kernel.nbytes for kernel in (conv, *rest)) == 2 * nbytes + 16 * 144 * 4

    layer = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3, padding=1), torch.nn.ReLU())
    (same,), (relu,) = find_kernels(pl.trace(layer, torch.zeros(shape)))
    assert same._replace(nbytes=0) == conv._replace(nbytes=0)
    assert (relu.kind, relu.nbytes) == ("elementwise", 2 * nbytes)


def test_precision_chooses_the_rate():
    def seconds(dtype):
        return pl.Problem(
            graph_of(work.matmul(4096, 4096, 4096, dtype)), on("A100-40GB", "V100", "P4")
        ).seconds[0]

    f16, bf16 = seconds("float32") / seconds("float16"), seconds("float32") / seconds("bfloat16")
    assert f16 == pytest.approx([312 / 19.5, 112 / 14, 1], 0.2)
    assert bf16 == pytest.approx([312 / 19.5, 1, 1], 0.2)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(GPUS),
    st.sampled_from(["float32", "float16", "int8"]),
    st.lists(st.integers(1, 20_000), min_size=3, max_size=3),
    st.integers(0, 2),
)
def test_a_product_never_beats_the_roofline_nor_gains_by_growing(model, dtype, sizes, axis):
    device, larger = pl.Device("gpu", model=model), [x * (1 + (i == axis)) for i, x in enumerate(sizes)]
    kernel, grown = work.matmul(*sizes, dtype), work.matmul(*larger, dtype)
    seconds = gpu_seconds(KernelTable([kernel, grown]), device, load_fitted()["coefficients"])
    roofline = max(kernel.flops / peak_rate(device, dtype), kernel.nbytes / device.memory_bandwidth)
    assert roofline < seconds[0] <= seconds[1] * 1.001


def test_each_kind_of_device_says_how_sure_its_times_are():
    rates = {"flop_rate": 8.1e12, "memory_bandwidth": 320e9}
    described = [pl.Device("rates", **rates), pl.Device("weak", power=70, **rates), pl.Device("host")]
    cluster = pl.Cluster([*on("T4", "TPU v4").devices, *described])
    problem = pl.Problem(graph_of(work.matmul(4096, 4096, 4096, "float32")), cluster)
    named, _, unknown, weak, _ = problem.seconds[0]
    assert weak == pytest.approx(named, 0.2) and unknown < weak / 1.5
    low, high = estimate_range(problem.costs, [0], 1.0)
    assert low < 1 < high < estimate_range(problem.costs, [0, 2], 1.0)[1]
    assert estimate_range(problem.costs, [0, 1], 1.0) is None
    notes = "\n".join(problem.notes)
    assert f"'T4', 'weak' are estimates; in validation, large models on such GPUs took {low:.2f} to" in notes
    assert "'TPU v4' are estimates with no timings of a TPU" in notes
    assert "'host' lacks flop_rate or memory_bandwidth; those of model = \"CPU\"" in notes


def test_the_fit_recovers_a_known_slowdown():
    device, shipped = pl.Device("gpu", model="A100-40GB"), load_fitted()["coefficients"]
    kernels = [work.matmul(rows, 4096, 4096, "float16") for rows in (1, 8, 64, 200, 512, 4096, 8192)]
    blank = estimates_timings.PublishedTimes(device, "prompt", kernels, np.ones(len(kernels)))
    slow = blank.estimate(shipped | {"narrow_base": 2.0, "narrow_traffic": 1.6})
    fitted = estimates_fit.fit_layers(
        [estimates_timings.PublishedTimes(device, "prompt", kernels, slow)], shipped
    )
    assert blank.estimate(fitted) == pytest.approx(slow, 0.03)
    assert fitted["matmul_base"] == shipped["matmul_base"]


@pytest.mark.skipif(
    not (DATA / "helix").exists(), reason="the published timings are absent; set PLACEMENT_DATA"
)
def test_the_shipped_coefficients_match_the_code_and_the_timings():
    found = estimates_timings.read_single_ops(DATA / "neusight")
    found += estimates_timings.read_layers(DATA / "helix" / "llama2-70b-layer.csv")
    errors = [np.median(each.estimate(load_fitted()["coefficients"]) / each.seconds) - 1 for each in found]
    assert np.abs(errors).mean() < 0.07 and np.abs(errors).max() < 0.25
