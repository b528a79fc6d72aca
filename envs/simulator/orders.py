"""Path lengths through a graph, and the orders of its ops that placers start from."""

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.simulator.cost_model import seconds_over_link
from placement.graphs.arrays import group_by, row_numbers
from placement.graphs.paths import paths_after, paths_before
from placement.graphs.support.loops import compiled, sized


def fastest_seconds(problem: Problem) -> np.ndarray:
    return np.where(problem.allowed, problem.seconds, np.inf).min(axis=1)


def mean_transfer_seconds(problem: Problem) -> np.ndarray:
    """(tensors,) over all pairs of devices."""
    t, count = problem.tables, len(problem.cluster)
    pairs = np.nonzero(~np.eye(max(count, 2), dtype=np.bool_))
    link = t.latency[pairs].mean(), t.seconds_per_byte[pairs].mean()
    return seconds_over_link(problem.graph.arrays.tensor_bytes, t.copy_seconds, *link)


def ranks(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """HEFT's upward and downward ranks: longest paths at mean op and transfer times."""
    g, mean_seconds = problem.graph.arrays, problem.seconds.mean(axis=1, where=problem.allowed)
    made = g.producer[g.inputs] >= 0
    edges = np.stack([g.producer[g.inputs], row_numbers(g.input_ptr)])[:, made]
    transfers = mean_transfer_seconds(problem)[g.inputs[made]]
    return paths_after(edges, mean_seconds, transfers), paths_before(edges, mean_seconds, transfers)


def upward_order(problem: Problem) -> np.ndarray:
    """Ops by falling upward rank, which is a topological order."""
    return np.argsort(-ranks(problem)[0], kind="stable").astype(np.int32)


def block_order(
    problem: Problem, rng: np.random.Generator | None = None, last_first: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """A depth-first order that keeps each group whole, and the positions at which it may be cut.

    A block is a keep-together group with every op that lies on a path between its members.
    Branches are taken in the graph's order, or from the last, or with `rng` in a random one.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    g, count = problem.graph.arrays, len(problem.graph)
    parent, child = problem.groups[g.edges]
    between = coo_array((np.ones(len(parent)), (parent, child)), shape=(problem.groups.max() + 1,) * 2)
    blocks, of_group = connected_components(between, connection="strong")
    block, parent, child = of_group[problem.groups], of_group[parent], of_group[child]
    key = np.zeros(blocks)
    key[block] = np.arange(count) * (-1 if last_first else 1) if rng is None else rng.random(count)
    by_key = np.argsort(key[parent], kind="stable")
    ptr, parents = group_by(child[by_key], parent[by_key], blocks)
    is_read = np.isin(np.arange(blocks), parent[parent != child])
    turn = np.full(blocks, -1, np.int32)
    roots = np.lexsort((key, is_read)).astype(np.int32)
    sized(_number_depth_first, len(parents) / 3)(
        ptr, parents, roots, turn, ptr[:-1].copy(), np.zeros(blocks, np.int32)
    )
    member_ptr, order = group_by(turn[block], np.arange(count), blocks)
    return order, member_ptr


@compiled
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
