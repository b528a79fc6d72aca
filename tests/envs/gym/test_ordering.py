"""The orders that an environment gives to a placement's ops."""

import numpy as np
import pytest

import placement as pl
from placement.envs.gym.ordering import longest_path_first, ready_first
from tests.builders import MS, graph_of, random_problem, two_devices


def test_a_device_runs_a_ready_op_while_a_more_urgent_one_waits_for_its_input():
    graph = graph_of({"far": 10, "urgent": 10, "idle": 8}, [("far", "urgent")])
    problem = pl.Problem(graph, two_devices(1))
    devices = np.array([[op.name == "far" for op in graph.ops]], np.int32)
    for ordering, ms in ((longest_path_first, 29), (ready_first, 21)):
        assert pl.evaluate(problem, devices, ordering(problem, devices)).seconds == pytest.approx(ms * MS)


@pytest.mark.parametrize("seed", range(8))
def test_each_op_comes_once_and_after_its_inputs(seed):
    rng = np.random.default_rng(seed)
    problem = random_problem(rng, 60, 3)
    source, target = problem.graph.arrays.edges
    for order in ready_first(problem, rng.integers(3, size=(4, 60))):
        turn = np.argsort(order)
        assert sorted(order) == list(range(60)) and (turn[source] < turn[target]).all()
