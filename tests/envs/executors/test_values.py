import numpy as np
import pytest

from placement.envs.executors import random_inputs
from placement.envs.executors.counters import share_out
from placement.envs.executors.values import InputChecker, load_inputs
from placement.envs.measure import timer
from placement.envs.measure.comparison import compare_outputs
from placement.envs.measure.timer import Measurement, time_interleaved
from placement.graphs.graph import Graph, Op, Tensor
from placement.graphs.support.errors import InputError

TENSORS = [Tensor("x", 24, (2, 3), "float32"), Tensor("ids", 4, (4,), "int8"), Tensor("y", 4)]
GRAPH = Graph([Op("op", "Op", ("x", "ids"), ("y",))], TENSORS)
GOOD = {"x": np.zeros((2, 3)), "ids": np.arange(4)}


@pytest.mark.parametrize(
    ("found", "expected", "precision", "matches"),
    [
        ([100.01, 1e-4], [100.0, 0.0], "f32", True),
        ([100.0, 0.01], [100.0, 0.0], "f32", False),
        ([101.0, 0.0], [100.0, 0.0], "f32", False),
        ([101.0, 0.0], [100.0, 0.0], "bf16", True),
        ([120.0, 0.0], [100.0, 0.0], "bf16", False),
        ([2e-5], [1e-5], "f32", False),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], "f32", True),
        ([np.nan], [1.0], "f32", False),
        ([1.0], [np.nan], "f32", False),
        ([-np.inf], [np.inf], "f32", False),
        ([[1.0]], [1.0], "f32", False),
        ([100_001], [100_000], "bf16", False),
        ([[1.7e9, 0], [1.7e9, 0], [1.7e9, 0]], [[1.7e9, 0.1], [1.7e9, 0.3], [1.7e9, 0.6]], "f32", False),
        ([1e4] * 999 + [0.0], [1e4] * 999 + [0.1], "f32", False),
        ([1e9, 2.0, 3.1], [1e9, 2.0, 3.0], "f32", False),
        ([3e4, -2e4, 5.01], [3e4, -2e4, 5.0], "f32", True),  # a sum that nearly cancelled
        ([0.9, 0.0, 0.0], [0.9, 1e-7, 1e-9], "f32", True),  # the far tail of a sigmoid
    ],
)
def test_comparing_outputs(found, expected, precision, matches):
    assert compare_outputs({"y": np.array(found)}, {"y": np.array(expected)}, [precision]).matches is matches


def test_a_missing_output_is_a_mismatch():
    assert compare_outputs({}, {"y": np.zeros(1)}).mismatched == ["y"]


def test_made_inputs_follow_the_seed_and_need_no_conversion():
    made = random_inputs(GRAPH, 1)
    np.testing.assert_equal(made, random_inputs(GRAPH, 1))
    assert not np.array_equal(made["x"], random_inputs(GRAPH, 2)["x"])
    assert all(array is made[name] for name, array in InputChecker(GRAPH)(made).items())


def test_inputs_from_a_file_get_the_model_types(tmp_path):
    np.savez_compressed(tmp_path / "in.npz", x=np.arange(6.0).reshape(3, 2).T, ids=np.arange(4))
    loaded = load_inputs(tmp_path / "in.npz", GRAPH)
    assert (loaded["x"].dtype, loaded["ids"].dtype) == (np.float32, np.int8)
    assert loaded["x"].tobytes("A") == np.float32([0, 2, 4, 1, 3, 5]).tobytes()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": GOOD["x"]}, "'ids' are missing"),
        (GOOD | {"z": 1}, "no inputs 'z'"),
        (GOOD | {"x": np.zeros((3, 2))}, r"'x' has the shape \[3, 2\]"),
        (GOOD | {"ids": np.zeros(4)}, "'ids' holds float64"),
        (GOOD | {"ids": np.full(4, 300)}, "do not fit"),
        (GOOD | {"x": np.array([{}])}, "plain arrays"),
    ],
)
def test_wrong_inputs_are_named(arrays, message, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(InputError, match=f"in.npz: .*{message}"):
        load_inputs(tmp_path / "in.npz", GRAPH)


def test_a_damaged_input_file_is_refused(tmp_path):
    np.savez(path := tmp_path / "in.npz", **GOOD)
    sound = path.read_bytes()
    for damaged in (b"", sound[:100], sound[:80] + b"\xff" * 40 + sound[120:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"in\.npz"):
            load_inputs(path, GRAPH)


def test_a_machine_that_slows_down_does_not_bias_the_ratio(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timer.time, "perf_counter", clock := lambda: now[0])

    def call_of(seconds):
        warm = []

        def call():
            now[0] += seconds * (1 + now[0] / 50) if warm else 5
            warm.append(True)

        return call

    slow, fast = time_interleaved([call_of(0.2), call_of(0.1)], seconds=50, clock=clock)
    assert fast.speedup_over(slow) == pytest.approx(2, rel=0.01)
    assert slow.spread["max"] < 1  # the cold first call is left out
    assert Measurement(error="crashed").seconds == np.inf


def test_a_kernel_time_goes_to_its_heavy_op():
    flops = {"conv": 1000, "relu": 1, "view": 0, "matmul": 500}
    ops = [Op(name, name, (f"t{i}",), (f"t{i + 1}",), flops=n) for i, (name, n) in enumerate(flops.items())]
    graph = Graph(ops, [Tensor(f"t{i}", 4) for i in range(5)])
    # The first kernel is named after the activation alone, and two changes of layout belong to no op.
    assert share_out(graph, [([], 1), (["relu"], 10), ([], 2), (["matmul"], 5)]).tolist() == [13, 0, 0, 5]
