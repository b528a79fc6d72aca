import networkx as nx
import numpy as np
import pytest

from placement.envs.gym.options import CHOICES, EnvOptions
from placement.graphs.coarsening import coarsen
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError
from tests.builders import MB, chain, graph_of, random_graph


def groups(coarse):
    names = np.array(list(coarse.graph.position))
    return {"".join(sorted(names[coarse.node_of == node])) for node in range(coarse.count)}


def block():
    """a forks into the chains bc and de, which join in f; then g."""
    return graph_of(dict.fromkeys("abcdefg", 1), ["ab", "bc", "ad", "de", "cf", "ef", "fg"], output_bytes=MB)


def test_each_papers_rule():
    assert groups(coarsen(block(), "chains")) == {"a", "bc", "de", "fg"}
    assert groups(coarsen(block(), "colocation")) == {"a", "bcdefg"}
    assert groups(coarsen(block(), "none")) == set("abcdefg")


def test_the_default_keeps_the_cut_after_a_tensor_shrinks():
    digraph = nx.path_graph("abcdef", nx.DiGraph)
    nx.set_node_attributes(digraph, dict(zip("abcdef", [9, 9, 1, 1, 9, 9], strict=True)), "output_bytes")
    coarse = coarsen(Graph.from_networkx(digraph), work=np.array([1, 1, 1, 1, 1, 1000.0]))
    assert groups(coarse) == {"abc", "de", "f"}
    assert coarse.edge_bytes.tolist() == [1, 9]


def test_the_default_leaves_a_long_chain_places_to_cut():
    assert 100 <= coarsen(chain(2000, output_bytes=MB)).count <= 256


def test_ops_of_different_kinds_stay_apart():
    assert groups(coarsen(chain(3), "chains", kinds=np.array([0, 0, 1]))) == {"op1op2", "op3"}


def test_a_tensor_that_two_ops_of_a_node_read_crosses_once():
    assert coarsen(block(), "colocation").edge_bytes.tolist() == [MB]


@pytest.mark.parametrize("rule", CHOICES["coarsening"])
@pytest.mark.parametrize("most", [None, 1, 7, 30])
def test_nodes_are_in_topological_order_and_within_the_limit(rule, most):
    rng = np.random.default_rng(0)
    grid = nx.DiGraph(list(nx.grid_2d_graph(9, 9).edges))
    fan = nx.DiGraph([edge for i in range(2, 80) for edge in ((0, i), (i, 1))])
    for graph in [*map(Graph.from_networkx, (grid, fan)), *(random_graph(rng, 60) for _ in range(10))]:
        coarse = coarsen(graph, rule, most=most)
        assert coarse.count <= (most or len(graph))
        ends = coarse.node_of[graph.arrays.edges]
        assert (ends[0] <= ends[1]).all()
        assert set(map(tuple, coarse.edges.T)) == {(u, v) for u, v in ends.T if u != v}


def test_merging_down_keeps_towers_apart_and_balanced():
    towers = nx.DiGraph([((side, i), (side, i + 1)) for i in range(3000) for side in "ab"])
    coarse = coarsen(Graph.from_networkx(towers), "none", most=40)
    on_a = coarse.total(np.array(["a" in name for name in coarse.graph.position], float))
    sizes = np.bincount(coarse.node_of)
    assert ((on_a == 0) | (on_a == sizes)).all()
    assert sizes.max() <= 4 * sizes.mean()


def test_an_unknown_rule():
    with pytest.raises(InputError, match="did you mean 'chains'"):
        EnvOptions(coarsening="chain")
