"""Merging ops into fewer nodes, without making a cycle.

| Rule | Merges |
|---|---|
| `cuts` | along a chain, except where the tensor has just shrunk or the node holds enough work |
| `chains` | whole chains, as HSDAG does |
| `colocation` | each op that one other reads into that reader, and then as `outputs` |
| `outputs` | nothing at first, and then the smallest outputs into their readers, as Placeto does |
| `none` | nothing |
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from placement.graphs.arrays import row_numbers
from placement.graphs.graph import Graph

# Under `cuts` a node stops growing at this share of the work or weights, so that long chains can be cut.
NODE_SHARE = 1 / 128


@dataclass(frozen=True, eq=False)
class CoarseGraph:
    """Nodes are numbered in topological order."""

    graph: Graph
    node_of: np.ndarray  # (ops,)
    edges: np.ndarray  # (2, edges): sources above targets, sorted by target
    edge_bytes: np.ndarray  # (edges,) of the distinct tensors that cross

    @cached_property
    def count(self) -> int:
        return int(self.node_of.max()) + 1

    @cached_property
    def degrees(self) -> np.ndarray:
        """(2, nodes): how many children, and how many parents."""
        return np.stack([np.bincount(ends, minlength=self.count) for ends in self.edges])

    @cached_property
    def last_ops(self) -> np.ndarray:
        last = np.zeros(self.count, np.int64)
        np.maximum.at(last, self.node_of, np.arange(len(self.node_of)))
        return last

    def total(self, by_op: np.ndarray) -> np.ndarray:
        return np.bincount(self.node_of, by_op, self.count)

    def relabelled(self, labels: np.ndarray) -> "CoarseGraph":
        """Merge the nodes of each label. No edge may lead to a lower label."""
        return _contract(self.graph, labels[self.node_of])


def coarsen(
    graph: Graph,
    rule: str = "cuts",
    *,
    most: int | None = None,
    work: np.ndarray | None = None,
    kinds: np.ndarray | None = None,
) -> CoarseGraph:
    """Apply a rule, then merge further until there are at `most` that many nodes.

    `work` is each op's time. The rule itself never merges ops of different `kinds`.
    """
    coarse = _contract(graph, np.arange(len(graph)))
    load = _share(np.ones(len(graph)) if work is None or not work.any() else work)
    load = np.maximum(load, _share(graph.arrays.op_weight_bytes + graph.arrays.state_bytes))
    if rule not in ("outputs", "none"):
        source, target = coarse.edges
        joins = coarse.degrees[0, source] == 1
        if rule != "colocation":
            joins &= coarse.degrees[1, target] == 1
        if kinds is not None:
            joins &= kinds[source] == kinds[target]
        if rule == "cuts":
            joins = _keep_cheap_cuts(coarse, joins, load)
        coarse = coarse.relabelled(_last_of_each_tree(coarse.count, coarse.edges[:, joins]))
    if most is None or coarse.count <= most:
        return coarse
    by_outputs = rule in ("colocation", "outputs")
    while coarse.count > most:
        coarse = _merge_roughly(coarse, _pair_up(coarse, most, coarse.total(load), by_outputs))
    return _contract(graph, coarse.node_of)


def _share(amounts: np.ndarray) -> np.ndarray:
    return amounts / (amounts.sum() or 1.0)


def _contract(graph: Graph, labels: np.ndarray) -> CoarseGraph:
    arrays = graph.arrays
    distinct, node_of = np.unique(labels, return_inverse=True)
    count = len(distinct)
    read = np.unique(arrays.inputs.astype(np.int64) * count + node_of[row_numbers(arrays.input_ptr)])
    tensor, target = np.divmod(read, count)
    made = arrays.producer[tensor] >= 0
    ends = np.stack([node_of[arrays.producer[tensor]], target])[:, made]
    return CoarseGraph(graph, node_of, *_distinct_edges(ends, arrays.tensor_bytes[tensor[made]], count))


def _merge_roughly(coarse: CoarseGraph, labels: np.ndarray) -> CoarseGraph:
    """As `relabelled`, without reading the ops' tensors again, so one with two readers may count twice."""
    distinct, merged = np.unique(labels, return_inverse=True)
    edges = _distinct_edges(merged[coarse.edges], coarse.edge_bytes, len(distinct))
    return CoarseGraph(coarse.graph, merged[coarse.node_of], *edges)


def _distinct_edges(ends: np.ndarray, nbytes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    source, target = ends
    crosses = source != target
    pairs, edge_of = np.unique((target * count + source)[crosses], return_inverse=True)
    totals = np.bincount(edge_of, nbytes[crosses], len(pairs)).astype(np.float64)
    return np.stack(np.divmod(pairs, count)[::-1]), totals


def _keep_cheap_cuts(ops: CoarseGraph, in_chain: np.ndarray, load: np.ndarray) -> np.ndarray:
    """The cheapest place to change device is often a small tensor in the middle of a chain."""
    source, target = ops.edges
    joins = in_chain & (ops.edge_bytes >= ops.graph.arrays.op_input_bytes[source])
    held = load.tolist()
    for edge, before, after in np.stack([np.arange(len(joins)), source, target])[:, joins].T.tolist():
        if held[before] + held[after] > NODE_SHARE:
            joins[edge] = False
        else:
            held[after] += held[before]
    return joins


def _last_of_each_tree(count: int, edges: np.ndarray) -> np.ndarray:
    """Where following the edges ends. No node may be the source of two."""
    last = np.arange(count)
    last[edges[0]] = edges[1]
    while not np.array_equal(further := last[last], last):
        last = further
    return last


def _pair_up(coarse: CoarseGraph, most: int, load: np.ndarray, smallest_outputs: bool) -> np.ndarray:
    """Labels that merge some disjoint pairs of nodes."""
    source, target = coarse.edges
    only_child = coarse.degrees[0, source] == 1
    safe = only_child | (coarse.degrees[1, target] == 1)  # no other path can join the two
    if smallest_outputs:
        turn = np.argsort(coarse.edge_bytes, kind="stable")
    else:
        safe &= load[source] + load[target] <= 4 / most
        turn = np.lexsort((load[source] + load[target], -coarse.edge_bytes))
    turn = turn[safe[turn]]
    wanted = min(coarse.count - most, max(1, coarse.count // 4))
    taken = turn[_disjoint(coarse.edges[:, turn], coarse.count, wanted)]
    if 8 * len(taken) >= wanted:
        pairs, place = coarse.edges[:, taken], np.where(only_child, target, source)[taken]
    else:  # a grid or a wide fan has few safe edges, but neighbours in the order can always merge
        first = np.argsort(load[:-1] + load[1:], kind="stable")
        pairs = np.stack([first, first + 1])
        pairs = pairs[:, _disjoint(pairs, coarse.count, wanted)]
        place = pairs[0]
    labels = np.arange(coarse.count)
    labels[pairs] = place
    return labels


def _disjoint(pairs: np.ndarray, count: int, wanted: int) -> np.ndarray:
    """The first pairs that share no node."""
    used = bytearray(count)
    taken: list[int] = []
    for number, (one, other) in enumerate(zip(*pairs.tolist(), strict=True)):
        if len(taken) == wanted:
            break
        if not (used[one] or used[other]):
            used[one] = used[other] = 1
            taken.append(number)
    return np.array(taken, np.int64)
