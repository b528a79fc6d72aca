"""What a node looks like and where it sits in its graph, as numbers. Time and memory grow linearly."""

import math
import zlib
from collections.abc import Callable, Iterable

import numpy as np

from placement.graphs.arrays import group_by
from placement.graphs.coarsening import CoarseGraph
from placement.graphs.graph import Graph
from placement.graphs.support.loops import compiled, sized

TYPE_BUCKETS = 32
SHAPE_DIMENSIONS = 4
POSITION_WAVES = 8
# The fractal dimension is exact while a node's search follows no more edges than the larger of these allows.
EDGES_PER_SEARCH = 512
EDGES_PER_GRAPH = 2**24


def degree_features(coarse: CoarseGraph) -> np.ndarray:
    degrees = coarse.degrees.T
    return np.hstack([np.log1p(degrees), degrees == 0, degrees == 1])


def type_features(coarse: CoarseGraph) -> np.ndarray:
    """The mix of op types. They are hashed, so that a policy needs no vocabulary."""
    types = [op.type for op in coarse.graph.ops]
    bucket = {
        name: zlib.crc32(name.casefold().encode(errors="replace")) % TYPE_BUCKETS for name in set(types)
    }
    counts = np.zeros((coarse.count, TYPE_BUCKETS), np.float32)
    np.add.at(counts, (coarse.node_of, np.array([bucket[name] for name in types])), 1)
    return counts / counts.sum(axis=1, keepdims=True)


def shape_features(coarse: CoarseGraph) -> np.ndarray:
    """The last op's output: its innermost dimensions, its rank, and its bytes beside the graph's mean."""
    shapes = np.zeros((coarse.count, SHAPE_DIMENSIONS + 1))
    for node, op in enumerate(coarse.last_ops.tolist()):
        shape = _output_shape(coarse.graph, op)
        inner = shape[: -SHAPE_DIMENSIONS - 1 : -1]
        shapes[node, : len(inner)] = inner
        shapes[node, -1] = len(shape)
    size = np.log1p(coarse.graph.arrays.op_output_bytes[coarse.last_ops])
    return np.column_stack([np.log1p(shapes.clip(0)) / 4, ((size - size.mean()) / 2).clip(-4, 4)])


def _output_shape(graph: Graph, op: int) -> tuple[int, ...]:
    outputs = graph.ops[op].outputs
    return (graph.tensors[outputs[0]].shape or ()) if outputs else ()


def position_features(coarse: CoarseGraph) -> np.ndarray:
    """The topological index as a share of the graph, and as sinusoids with periods from 3 to 2,000 nodes."""
    index = np.arange(coarse.count)[:, None]
    angles = index * np.geomspace(2.0, 0.003, POSITION_WAVES)
    return np.hstack([index / coarse.count, np.sin(angles), np.cos(angles)])


def fractal_features(coarse: CoarseGraph) -> np.ndarray:
    """The slope of ln N(r) against ln r, where N(r) other nodes lie within r undirected hops."""
    ptr, neighbours = group_by(coarse.edges.ravel(), coarse.edges[::-1].ravel(), coarse.count)
    edge_limit = max(EDGES_PER_SEARCH, EDGES_PER_GRAPH // coarse.count)
    steps = coarse.count * min(edge_limit, len(neighbours))
    return sized(_fractal_dimensions, steps)(ptr, neighbours, edge_limit)[:, None]


@compiled(allocates=True)
def _fractal_dimensions(ptr: np.ndarray, neighbours: np.ndarray, edge_limit: int) -> np.ndarray:
    count = len(ptr) - 1
    slopes = np.zeros(count)
    seen_from = np.full(count, -1, np.int32)
    queue = np.empty(count, np.int32)
    for origin in range(count):
        queue[0] = seen_from[origin] = origin
        head, tail, followed, radius = 0, 1, 0, 0
        sum_x = sum_y = sum_xx = sum_xy = 0.0
        while True:
            ring_end = tail
            for node in queue[head:ring_end]:
                followed += ptr[node + 1] - ptr[node]
                if followed > edge_limit:
                    break
                for other in neighbours[ptr[node] : ptr[node + 1]]:
                    if seen_from[other] != origin:
                        seen_from[other], queue[tail] = origin, other
                        tail += 1
            if followed > edge_limit or tail == ring_end:  # a ring that was cut short would bend the slope
                break
            head, radius = ring_end, radius + 1
            x, y = math.log(radius), math.log(tail - 1)
            sum_x, sum_y, sum_xx, sum_xy = sum_x + x, sum_y + y, sum_xx + x * x, sum_xy + x * y
        if radius >= 2:
            slopes[origin] = (radius * sum_xy - sum_x * sum_y) / (radius * sum_xx - sum_x * sum_x)
    return slopes


# Each feature's columns, and the function that gives them.
FEATURES: dict[str, tuple[int, Callable[[CoarseGraph], np.ndarray]]] = {
    "degree": (6, degree_features),
    "type": (TYPE_BUCKETS, type_features),
    "shape": (SHAPE_DIMENSIONS + 2, shape_features),
    "position": (2 * POSITION_WAVES + 1, position_features),
    "fractal": (1, fractal_features),
}


def structural_features(coarse: CoarseGraph, names: Iterable[str] = FEATURES) -> np.ndarray:
    """(nodes, columns) float32: the named features side by side."""
    columns = [FEATURES[name][1](coarse).astype(np.float32) for name in names]
    return np.hstack([np.zeros((coarse.count, 0), np.float32), *columns])
