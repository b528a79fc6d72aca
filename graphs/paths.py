"""Longest paths through a graph whose nodes are numbered in topological order.

`edges` is (2, edges), each producer above its consumer, sorted by consumer or by producer.
"""

import numpy as np

from placement.graphs.support.loops import compiled, sized


@compiled
def relax_edges(
    tails: np.ndarray, heads: np.ndarray, edge_cost: np.ndarray, node_cost: np.ndarray, length: np.ndarray
) -> None:
    """Raise each node's `length` to the longest path up to it, without its own cost.

    A node's edges in must come before its edges out.
    """
    for edge in range(len(tails)):
        tail = tails[edge]
        through = length[tail] + node_cost[tail] + edge_cost[edge]
        if through > length[heads[edge]]:
            length[heads[edge]] = through


def paths_before(edges: np.ndarray, node_cost: np.ndarray, edge_cost: np.ndarray | float = 0.0) -> np.ndarray:
    """For each node, the longest path from an input to its start."""
    tails, heads = (np.array(ends, np.int32) for ends in edges)
    costs = np.array(np.broadcast_to(edge_cost, len(tails)), np.float64), np.array(node_cost, np.float64)
    length = np.zeros(len(node_cost))
    sized(relax_edges, len(tails) / 8)(tails, heads, *costs, length)
    return length


def paths_after(edges: np.ndarray, node_cost: np.ndarray, edge_cost: np.ndarray | float = 0.0) -> np.ndarray:
    """For each node, the longest path from its start to an output."""
    backwards = np.broadcast_to(edge_cost, edges.shape[1])[::-1]
    return paths_before(edges[::-1, ::-1], node_cost, backwards) + node_cost


def longest_path(edges: np.ndarray, edge_cost: np.ndarray) -> np.ndarray:
    """The numbers of the edges of one longest path, from first to last."""
    tails, heads = edges
    length = paths_before(edges, np.zeros(heads.max(initial=0) + 1), edge_cost)
    tight = np.flatnonzero(length[tails] + edge_cost == length[heads])
    entry = dict(zip(heads[tight].tolist(), tight.tolist(), strict=True))
    path, node = [], int(length.argmax())
    while node in entry:
        path.append(entry[node])
        node = int(tails[path[-1]])
    return np.array(path[::-1], np.int64)
