"""Path lengths through a graph, and the orders of its ops that placers start from."""

import numpy as np

from placement.envs.problem import Problem
from placement.envs.simulator.state import lean_kernel
from placement.graphs.arrays import GraphArrays, group_by


@lean_kernel
def _paths(
    g: GraphArrays, op_cost: np.ndarray, tensor_cost: np.ndarray, up: np.ndarray, down: np.ndarray
) -> None:
    for op in range(len(op_cost)):
        for i in range(g.input_ptr[op], g.input_ptr[op + 1]):
            tensor = g.inputs[i]
            maker = g.producer[tensor]
            if maker >= 0:
                down[op] = max(down[op], down[maker] + op_cost[maker] + tensor_cost[tensor])
    for op in range(len(op_cost) - 1, -1, -1):
        up[op] += op_cost[op]
        for i in range(g.input_ptr[op], g.input_ptr[op + 1]):
            tensor = g.inputs[i]
            maker = g.producer[tensor]
            if maker >= 0:
                up[maker] = max(up[maker], up[op] + tensor_cost[tensor])


def longest_paths(
    g: GraphArrays, op_cost: np.ndarray, tensor_cost: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each op, the longest path from its start to an output, and from an input to its start."""
    up, down = np.zeros(len(op_cost)), np.zeros(len(op_cost))
    _paths(g, op_cost, tensor_cost, up, down)
    return up, down


def fastest_seconds(problem: Problem) -> np.ndarray:
    return np.where(problem.allowed, problem.seconds, np.inf).min(axis=1)


def mean_transfer_seconds(problem: Problem) -> np.ndarray:
    """(tensors,) over all pairs of devices."""
    t, count = problem.tables, len(problem.cluster)
    pairs = np.nonzero(~np.eye(max(count, 2), dtype=np.bool_))
    by_link = t.latency[pairs].mean() + problem.graph.arrays.tensor_bytes * t.seconds_per_byte[pairs].mean()
    return np.where(t.copy_seconds >= 0, t.copy_seconds, by_link)


def ranks(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """HEFT's upward and downward ranks: longest paths at mean op and transfer times."""
    mean_seconds = problem.seconds.mean(axis=1, where=problem.allowed)
    return longest_paths(problem.graph.arrays, mean_seconds, mean_transfer_seconds(problem))


def upward_order(problem: Problem) -> np.ndarray:
    """Ops by falling upward rank, which is a topological order."""
    return np.argsort(-ranks(problem)[0], kind="stable").astype(np.int32)


def block_order(problem: Problem, rng: np.random.Generator | None = None) -> tuple[np.ndarray, np.ndarray]:
    """A depth-first order that keeps each group whole, and the positions at which it may be cut.

    A block is a keep-together group with every op that lies on a path between its members.
    With `rng`, branches are taken in a random order.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    g, count = problem.graph.arrays, len(problem.graph)
    parent, child = problem.groups[g.edges]
    between = coo_array((np.ones(len(parent)), (parent, child)), shape=(problem.groups.max() + 1,) * 2)
    blocks, of_group = connected_components(between, connection="strong")
    block, parent, child = of_group[problem.groups], of_group[parent], of_group[child]
    key = np.zeros(blocks)
    key[block] = np.arange(count) if rng is None else rng.random(count)
    by_key = np.argsort(key[parent], kind="stable")
    ptr, parents = group_by(child[by_key], parent[by_key], blocks)
    is_read = np.isin(np.arange(blocks), parent[parent != child])
    turn = np.full(blocks, -1, np.int32)
    roots = np.lexsort((key, is_read)).astype(np.int32)
    _number_depth_first(ptr, parents, roots, turn, ptr[:-1].copy(), np.zeros(blocks, np.int32))
    member_ptr, order = group_by(turn[block], np.arange(count), blocks)
    return order, member_ptr


@lean_kernel
def _number_depth_first(
    ptr: np.ndarray,
    parents: np.ndarray,
    roots: np.ndarray,
    turn: np.ndarray,
    cursor: np.ndarray,
    stack: np.ndarray,
) -> None:
    done = 0
    for root in roots:
        stack[0] = root
        depth = 0 if turn[root] < 0 else -1
        while depth >= 0:
            node = stack[depth]
            if cursor[node] == ptr[node + 1]:
                turn[node] = done
                done += 1
                depth -= 1
                continue
            parent = parents[cursor[node]]
            cursor[node] += 1
            if parent != node and turn[parent] < 0:
                depth += 1
                stack[depth] = parent
