"""Hard limits hold for every method, learned ones too."""

import numpy as np
import pytest

import placement as pl
from placement.placers.methods import METHODS
from tests.builders import MB, MS, chain, diamond, two_devices

every_method = pytest.mark.parametrize("method", METHODS)
splitting_methods = pytest.mark.parametrize("method", [name for name in METHODS if name != "single"])


def place(problem, method):
    plan = pl.place(problem, method, budget=200)
    assert pl.simulate(problem, plan).feasible
    assert plan.results["evaluations"] <= 200
    return plan


def used(plan):
    return set(plan.devices.values())


@splitting_methods
def test_state_counts_against_memory(method):
    layers = chain(4, weight_bytes=20 * MB, state_bytes=10 * MB)
    assert used(place(pl.Problem(layers, two_devices(memory=100 * MB)), method)) == {"A", "B"}


def test_without_state_one_device_is_enough():
    layers = chain(4, weight_bytes=20 * MB)
    assert len(used(place(pl.Problem(layers, two_devices(memory=100 * MB)), "auto"))) == 1


@every_method
def test_ops_that_only_one_device_supports(method):
    costs = np.array([[1, 0.5], [1, np.inf], [1, 0.5], [1, np.inf], [1, 0.5]]) * MS
    plan = place(pl.Problem(chain(5), two_devices(2), costs=costs), method)
    assert plan.devices["op2"] == plan.devices["op4"] == "A"
    if method in ("auto", "exact", "single", "anneal"):
        assert used(plan) == {"A"}
        assert plan.results["predicted_seconds"] == pytest.approx(5 * MS)


@every_method
def test_pins_and_groups(method):
    pins = [pl.Rule(ops=("a",), devices=("A",)), pl.Rule(pattern=("[b]",), devices=("B",))]
    devices = place(
        pl.Problem(diamond(), two_devices(pins=pins, together=[pl.Rule(ops=("b", "c"))])), method
    ).devices
    assert (devices["a"], devices["b"], devices["c"]) == ("A", "B", "B")


@splitting_methods
def test_activations_count_against_memory(method):
    layers = chain(4, weight_bytes=10 * MB, output_bytes=4 * MB)
    assert used(place(pl.Problem(layers, two_devices(memory=45 * MB)), method)) == {"A", "B"}


def test_one_device_is_rejected_with_its_peak():
    layers = chain(4, weight_bytes=10 * MB, output_bytes=4 * MB)
    with pytest.raises(pl.InfeasibleError, match="needs 48 MB and has 45 MB: over by 3 MB"):
        pl.place(pl.Problem(layers, two_devices(memory=45 * MB)), "single")


def test_the_reserve_is_kept_free():
    devices = [pl.Device(name, memory=45 * MB, reserve=10 * MB) for name in "AB"]
    plan = place(pl.Problem(chain(4, weight_bytes=10 * MB), pl.Cluster(devices, pl.Link(latency=MS))), "auto")
    assert used(plan) == {"A", "B"}


@every_method
def test_too_many_weights_are_refused_with_the_shortfall(method):
    with pytest.raises(
        pl.InfeasibleError, match=r"does not fit.*need 4 MB.*have 3 MB.*1 MB too little.*'op1'"
    ):
        pl.place(pl.Problem(chain(4, weight_bytes=MB), two_devices(memory=1.5 * MB)), method)


def test_an_op_too_large_for_any_device_is_named():
    with pytest.raises(pl.InfeasibleError, match="'op1' alone needs 4 MB"):
        pl.place(pl.Problem(chain(1, weight_bytes=4 * MB), two_devices(memory=3 * MB)))


def test_weights_that_fit_in_sum_but_not_in_parts():
    with pytest.raises(pl.InfeasibleError, match=r"over by 1 MB.*largest ops"):
        pl.place(pl.Problem(chain(3, weight_bytes=2 * MB), two_devices(memory=3 * MB)))


@every_method
def test_a_cap_on_stages(method):
    cluster = pl.Cluster([pl.Device(name, max_stages=1) for name in "AB"], pl.Link(latency=MS))
    assert len(place(pl.Problem(diamond(), cluster), method).stages) <= 2
