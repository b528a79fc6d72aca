"""Cutting a graph down to what a network sees in one step: pruning, and segments."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from placement.graphs.support.errors import InputError
from placement.rank.configs import ConfigGraph
from placement.rank.settings import RankerSettings


class Segment(NamedTuple):
    features: Tensor  # (nodes, columns), as in the file
    opcodes: Tensor  # (nodes,)
    edges: Tensor  # (2, edges): producers above their readers, numbered within the segment
    config_nodes: Tensor  # the segment's configurable nodes; empty in tile data
    slots: Tensor  # where each of those is in a configuration


def pruned(graph: ConfigGraph) -> ConfigGraph:
    """Only the configurable nodes and their neighbours. In tile data, every node is configured."""
    if graph.config_nodes is None:
        return graph
    touching = graph.edges[np.isin(graph.edges, graph.config_nodes).any(1)]
    kept = np.union1d(graph.config_nodes, touching)
    return replace(
        graph,
        node_features=graph.node_features[kept],
        opcodes=graph.opcodes[kept],
        edges=np.searchsorted(kept, touching),
        config_nodes=np.searchsorted(kept, graph.config_nodes),
    )


def _topological_parts(graph: ConfigGraph, count: int) -> np.ndarray:
    nodes = len(graph.opcodes)
    place = np.arange(nodes)
    if (graph.edges[:, 0] <= graph.edges[:, 1]).any():
        import networkx as nx

        digraph = nx.DiGraph()
        digraph.add_nodes_from(range(nodes))
        digraph.add_edges_from(graph.edges[:, ::-1].tolist())
        try:
            place = np.argsort(list(nx.lexicographical_topological_sort(digraph)))
        except nx.NetworkXUnfeasible:
            raise InputError(
                f"{graph.name}: the graph has a cycle, so no topological order; use the metis partition"
            ) from None
    return place * count // nodes


def _metis_parts(graph: ConfigGraph, count: int) -> np.ndarray:
    try:
        import pymetis
    except ImportError:  # it is not installed on Windows or on Linux on Arm
        raise InputError("the metis partition needs pymetis: pip install pymetis") from None

    neighbours: list[set[int]] = [set() for _ in graph.opcodes]
    for reader, producer in graph.edges[graph.edges[:, 0] != graph.edges[:, 1]].tolist():
        neighbours[reader].add(producer)
        neighbours[producer].add(reader)
    return np.array(pymetis.part_graph(count, [sorted(others) for others in neighbours])[1])


def partition(graph: ConfigGraph, size: int | None, method: str) -> np.ndarray:
    """Each node's segment, with about `size` nodes or fewer in each."""
    count = 1 if size is None else -(-len(graph.opcodes) // size)
    if count == 1:
        return np.zeros(len(graph.opcodes), np.int64)
    return (_metis_parts if method == "metis" else _topological_parts)(graph, count)


def cut(graph: ConfigGraph, settings: RankerSettings) -> list[Segment]:
    """Edges between segments are dropped, in training and in scoring alike."""
    graph = pruned(graph) if settings.prunes else graph
    part = partition(graph, settings.segment_size, settings.partition)
    config_nodes = np.zeros(0, np.int64) if graph.config_nodes is None else graph.config_nodes
    edge_parts = part[graph.edges]
    segments = []
    for number in np.unique(part):
        nodes = np.flatnonzero(part == number)
        edges = graph.edges[(edge_parts == number).all(1)]
        slots = np.flatnonzero(part[config_nodes] == number)
        arrays = (
            graph.node_features[nodes].astype(np.float32),
            graph.opcodes[nodes],
            np.ascontiguousarray(np.searchsorted(nodes, edges.T[::-1])),
            np.searchsorted(nodes, config_nodes[slots]),
            slots,
        )
        segments.append(Segment(*map(torch.from_numpy, arrays)))
    return segments
