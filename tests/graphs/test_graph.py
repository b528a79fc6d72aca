import networkx as nx
import numpy as np
import pytest

import placement as pl
from tests.builders import diamond, graph_of, random_graph


def test_ops_come_after_what_they_read():
    graph = graph_of({"c": 1, "b": 1, "a": 1}, ["ab", "bc"])
    assert [op.name for op in graph.ops] == ["a", "b", "c"]


def test_a_cycle_is_named():
    with pytest.raises(pl.InputError, match=r"cycle through the ops '[bc]', '[bc]'$"):
        graph_of(dict.fromkeys("abc", 1), ["ab", "bc", "cb"])


def test_networkx_there_and_back():
    graph = random_graph(np.random.default_rng(0), 30)
    again = pl.Graph.from_networkx(graph.to_networkx())
    assert (again.fingerprint, again.ops, again.outputs) == (graph.fingerprint, graph.ops, graph.outputs)
    assert nx.is_directed_acyclic_graph(graph.to_networkx())


def test_pyg_has_the_same_edges():
    graph = diamond()
    edges = {graph.ops[a].name + graph.ops[b].name for a, b in graph.to_pyg().edge_index.T.tolist()}
    assert edges == {"ab", "ac", "bd", "cd"}


def test_the_fingerprint_follows_structure_and_not_times():
    def of(ms, edges):
        return graph_of(dict.fromkeys("abc", ms), edges).fingerprint

    assert of(1, ["ab", "bc"]) == of(2, ["ab", "bc"]) != of(1, ["ab", "ac"])


def test_an_op_that_is_not_understood_is_not_free():
    tensors = [pl.Tensor("x", 4000), pl.Tensor("y", 4000)]
    graph = pl.Graph([pl.Op("odd", "Mystery", ("x",), ("y",))], tensors)
    problem = pl.Problem(graph, pl.Cluster([pl.Device("A")]))
    assert problem.seconds[0, 0] > 0
    assert any("'Mystery'" in note for note in problem.notes)


def test_a_graph_past_the_size_limit_is_refused():
    with pytest.raises(pl.InputError, match="over the limit of 1,000,000"):
        pl.Graph([pl.Op("a", "Op")] * 1_000_001, [])
