import numpy as np
import pytest

import placement as pl
from placement.envs.costs import stages
from tests.builders import MS, chain, plan_of, two_devices
from tests.placing import real_cluster

jax = pytest.importorskip("jax")

PLAN = plan_of("A: neg", "B: sin", "A: cos", "B: add")


@pytest.fixture(scope="module")
def graph():
    return pl.trace(lambda x: jax.lax.sin(y := -x) + jax.lax.cos(y), np.ones(250, np.float32))


def test_absent_devices_are_predicted_from_the_one_that_is_here(graph, monkeypatch):
    timed_on, time_pieces = [], stages.time_pieces

    def fixed_clock(graph, pieces, seconds):
        timed_on.extend(site.name for site, _ in pieces)
        return (time_pieces(graph, pieces, 0) > 0) * np.array([1, 20, 10, 2]) * MS

    monkeypatch.setattr(stages, "time_pieces", fixed_clock)
    cluster = pl.Cluster([pl.Device("A", backend="jax"), pl.Device("B", speed=2)], pl.Link(bandwidth=1e6))
    schedule = pl.predict_from_stages(graph, PLAN, cluster)
    assert timed_on == ["A"] * 4
    assert schedule.ends / MS == pytest.approx([1, 12, 11, 13])  # a tensor of 1 kB takes 1 ms


def test_links_between_real_devices_are_measured(graph):
    cluster = real_cluster("jax", "cpu:0", "cpu:1")
    schedule = pl.predict_from_stages(graph, PLAN, cluster, seconds=0.01)
    latency, bandwidth = stages.probe_link(*cluster.devices)
    assert [t.end - t.start for t in schedule.transfers] == pytest.approx([latency + 1000 / bandwidth] * 2)


def test_it_needs_a_traced_model_and_a_real_device(graph):
    with pytest.raises(pl.InputError, match="one real device"):
        pl.predict_from_stages(graph, PLAN, two_devices())
    with pytest.raises(pl.InputError, match="is neither"):
        pl.predict_from_stages(chain(1), plan_of("A: op1"), two_devices())
