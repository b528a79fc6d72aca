import tracemalloc

import networkx as nx
import numpy as np
import pytest

from placement.graphs.coarsening import coarsen
from placement.graphs.features import FEATURES, structural_features
from placement.graphs.graph import Graph, Op, Tensor
from tests.builders import chain, diamond, random_graph


def feature(graph, name, rule="none"):
    return structural_features(coarsen(graph, rule), [name])


def test_the_fractal_dimension_follows_its_definition():
    graph = random_graph(np.random.default_rng(1), 80)
    undirected = graph.to_networkx().to_undirected()
    for name, found in zip(graph.position, feature(graph, "fractal")[:, 0], strict=True):
        within = np.cumsum(np.bincount(list(nx.shortest_path_length(undirected, name).values()))[1:])
        radii = np.arange(1, len(within) + 1)
        expected = np.polyfit(np.log(radii), np.log(within), 1)[0] if len(within) > 1 else 0
        assert found == pytest.approx(expected, abs=1e-5)


def test_a_large_graph_needs_little_memory_and_a_chain_has_dimension_one():
    graph = chain(20_000)
    assert graph.arrays
    tracemalloc.start()
    features = structural_features(coarsen(graph, "none"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * len(graph)
    assert features[[0, 10_000], -1] == pytest.approx(1)


def test_degrees():
    children, parents = np.expm1(feature(diamond(), "degree")[:, :2]).round().T
    assert (children.tolist(), parents.tolist()) == ([2, 1, 1, 0], [0, 1, 1, 2])


def test_types_and_shapes():
    ops = [Op("a", "Conv", (), ("a",)), Op("b", "Relu", ("a",), ("b",)), Op("c", "conv", ("b",), ("c",))]
    graph = Graph(ops, [Tensor("a", 8, (1, 2, 3, 4, 5)), Tensor("b", 8), Tensor("c", 8, (7,))])
    a, b, c = feature(graph, "type")
    assert (a == c).all() and a @ b == 0
    assert feature(graph, "type", "chains")[0] == pytest.approx((a + b + c) / 3)
    shapes = np.expm1(4 * feature(graph, "shape")[:, :5]).round().tolist()
    assert shapes == [[5, 4, 3, 2, 5], [0, 0, 0, 0, 0], [7, 0, 0, 0, 1]]


def test_positions_tell_all_nodes_apart():
    positions = feature(chain(500), "position")
    distances = np.linalg.norm(positions[:, None] - positions, axis=2) + np.eye(500)
    assert distances.min() > 0.5


@pytest.mark.parametrize("name", FEATURES)
def test_a_graph_of_one_bare_op(name):
    values = feature(Graph([Op("a", "Op")], []), name)
    assert values.shape == (1, FEATURES[name][0]) and np.isfinite(values).all()
