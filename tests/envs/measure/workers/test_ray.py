import json

import pytest

from placement import InputError
from placement.envs.measure.isolation import ray_resources
from placement.envs.measure.workers import Pool
from tests.envs.measure.workers.ray_cluster import run_isolated
from tests.placing import real_cluster


def test_workers_on_two_real_nodes():
    """One test, since a cluster takes seconds to start."""
    seen = json.loads(run_isolated("tests.envs.measure.workers.ray_scenarios").splitlines()[-1])
    assert (seen["size"], seen["nodes"], seen["env"]) == (3, 2, "red")
    assert seen["shared"] == [True, True]
    assert seen["held"] == [False, True]
    assert (seen["killed"], seen["crash"], seen["hang"]) == ("finished", "crash", "timeout")
    assert seen["node lost"] == ["ok", "ok"]
    assert seen["reserved"] == ["0", None]  # Ray's own 1 would time PyTorch on one thread
    for command in ("place", "run"):
        assert seen[command]["outputs_match"] is True and seen[command]["measured_seconds"] > 0
    assert all(seen[command]["calls to Ray"] for command in ("place", "run", "compare", "tune"))
    assert (seen["tune"]["trials"], seen["tune"]["failures"]) == (1, [])
    assert "single" in json.dumps(seen["compare"])
    assert "no Ray cluster can be joined at '127.0.0.1:9'" in seen["dead address"]
    assert "no node of the Ray cluster has {'GPU': 2" in seen["no such resource"]


@pytest.mark.parametrize(
    ("backend", "targets", "expected"),
    [
        ("torch", ("cpu", "cuda:1", "cuda:0"), {"GPU": 2}),
        ("onnxruntime", ("CUDAExecutionProvider", "Tensorrt"), {"GPU": 1}),
        ("jax", ("tpu:3", "cpu:1"), {"TPU": 4}),
        ("openvino", ("CPU", "GPU"), {}),
    ],
)
def test_a_task_reserves_the_accelerators_of_its_cluster(backend, targets, expected):
    assert ray_resources(real_cluster(backend, *targets)) == expected


@pytest.mark.parametrize("address", ["", "local", "head:port"])
def test_what_is_not_an_address_is_refused_before_ray_starts_anything(address):
    pytest.importorskip("ray")
    with pytest.raises(InputError, match="HOST:PORT"):
        Pool(ray=address)
