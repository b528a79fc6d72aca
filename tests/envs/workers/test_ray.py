import json

import pytest

from placement import InputError
from placement.envs.workers import Pool
from tests.envs.workers.ray_cluster import run_isolated


def test_workers_on_two_real_nodes():
    """One test, since a cluster takes seconds to start."""
    seen = json.loads(run_isolated("tests.envs.workers.ray_scenes").splitlines()[-1])
    assert (seen["size"], seen["nodes"], seen["env"]) == (3, 2, "red")
    assert seen["shared"] == [True, True]
    assert seen["held"] == [False, True]
    assert (seen["killed"], seen["crash"], seen["hang"]) == ("finished", "crash", "timeout")
    assert seen["node lost"] == ["ok", "ok"]
    assert seen["run"]["outputs_match"] is True
    assert (seen["tune"]["trials"], seen["tune"]["failures"]) == (1, [])
    assert "single" in json.dumps(seen["compare"])
    assert "no Ray cluster can be joined at '127.0.0.1:9'" in seen["dead address"]
    assert "no node of the Ray cluster has {'GPU': 1" in seen["no such resource"]


@pytest.mark.parametrize("address", ["", "local", "head:port"])
def test_what_is_not_an_address_is_refused_before_ray_starts_anything(address):
    pytest.importorskip("ray")
    with pytest.raises(InputError, match="HOST:PORT"):
        Pool(ray=address)
