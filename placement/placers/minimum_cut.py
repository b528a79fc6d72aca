"""Two devices that take turns, by minimum cut (Stone, 1977).

The latency is then a sum, and each op and tensor becomes a few arcs that are cut when its cost is paid.
What is paid for each stage cannot all be written so. The cut leaves that part out, along with the limits on
memory and stages, so its value is always a lower bound. A plan that meets the bound is optimal.
"""

from collections.abc import Iterator

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.simulator.cost_model import copy_in_seconds, copy_out_seconds, transfer_seconds
from placement.envs.simulator.orders import fastest_seconds
from placement.graphs.arrays import row_numbers
from placement.graphs.paths import longest_path, paths_after, paths_before
from placement.graphs.support import progress
from placement.placers.baselines import single
from placement.placers.budget import Budget

SOURCE, SINK = 0, 1  # the nodes of the two devices, numbered as the devices are
TOTAL_CAPACITY = 2.0**61  # the solver takes whole numbers
LAUNCH_ROUNDS = 12
TIE_BREAK = (
    1e-10  # of the least work, shared among the tensors: of equal cuts, the one that crosses fewest wins
)

Arcs = tuple[np.ndarray | int, np.ndarray | int, np.ndarray | float]  # tails, heads, seconds


def takes_turns(problem: Problem) -> bool:
    return len(problem.cluster) == 2 and problem.tables.sequential


def minimum_cut(problem: Problem, budget: Budget) -> bool:
    """Score the cut's plan and the unsplit ones, and raise the budget's bound.

    Returns whether some cut's plan kept the limits on memory and stages.
    """
    with budget.paused():
        import ortools.graph.python.max_flow  # noqa: F401

    fits = False
    for number, (bound, devices) in enumerate(_cuts(problem)):
        budget.bound = max(budget.bound, bound * (1 - TIE_BREAK))
        for order in _orders(problem, devices):
            if budget.evaluations_left:
                fits |= bool(budget.evaluate(devices, order).feasible[0])
        if number == 0 and budget.evaluations_left:
            single(problem, budget)
        if budget.solved or budget.exhausted:
            break
    return fits


def _cuts(problem: Problem) -> Iterator[tuple[float, np.ndarray]]:
    """Lower bounds, each with the devices of its cut.

    Along any path of the graph, each change of device launches a stage. So with launch costs, later rounds
    charge them on the paths along which the earlier cuts changed device most, an equal share on each.
    """
    launch, edges = problem.tables.launch, problem.graph.arrays.edges
    node = _nodes(problem)
    arcs = [*_unary_arcs(node, np.where(problem.allowed, problem.seconds, 0)), *_tensor_arcs(problem, node)]
    seconds, devices = _solve(arcs, node)
    unsplit = np.where(problem.allowed, problem.seconds, np.inf).sum(axis=0) + launch
    yield min(unsplit.min(), seconds + launch.sum()), devices  # a split launches a stage on each device

    starts, uses = np.zeros(len(node)), np.zeros(edges.shape[1])
    for paths in range(1, LAUNCH_ROUNDS if launch.any() and len(uses) else 0):
        # Of the paths with most changes, one of most edges leaves the next cut least room to dodge it.
        path = longest_path(edges, (devices[edges[0]] != devices[edges[1]]) * len(node) + 1.0)
        starts[edges[0, path[0]]] += 1
        uses[path] += 1
        parents, children = node[edges]
        changes = [
            (parents, children, uses / paths * launch[SINK]),
            (children, parents, uses / paths * launch[SOURCE]),
        ]
        seconds, devices = _solve(
            [*arcs, *changes, *_unary_arcs(node, np.outer(starts / paths, launch))], node
        )
        yield seconds, devices


def _nodes(problem: Problem) -> np.ndarray:
    """Each op's node: its group's, or that of the one device on which it may run."""
    return np.where(problem.allowed.all(axis=1), problem.groups + 2, problem.allowed.argmax(axis=1))


def _unary_arcs(node: np.ndarray, seconds: np.ndarray) -> list[Arcs]:
    """An op that ends on a device's side pays its `seconds` there."""
    return [(node, SINK, seconds[:, SOURCE]), (SOURCE, node, seconds[:, SINK])]


def _tensor_arcs(problem: Problem, node: np.ndarray) -> Iterator[Arcs]:
    """A tensor is paid for once, however many read it across the cut: it has a node for each direction."""
    g = problem.graph.arrays
    tensors, readers = row_numbers(g.reader_ptr), node[g.readers]
    tie_break = TIE_BREAK * fastest_seconds(problem).sum() / max(1, len(g.producer)) * (g.producer >= 0)
    for target in (SOURCE, SINK):
        seconds = _crossing_seconds(problem, target) + tie_break
        makers = np.where(g.producer >= 0, node[g.producer], 1 - target)
        own = 2 + len(node) + target * len(seconds) + np.arange(len(seconds))
        for tails, heads, cost in ((makers, own, seconds), (own[tensors], readers, seconds[tensors])):
            yield (tails, heads, cost) if target == SINK else (heads, tails, cost)


def _crossing_seconds(problem: Problem, target: int) -> np.ndarray:
    """(tensors,) the least that each costs if it is read on `target` and was not made there."""
    g, t, source = problem.graph.arrays, problem.tables, 1 - target
    tensors, is_made = np.arange(len(g.producer)), g.producer >= 0
    if t.via_host:
        leaving = t.cut_seconds + copy_out_seconds(g, t, tensors, source)
        return is_made * leaving + copy_in_seconds(g, t, tensors, target)
    return is_made * (t.cut_seconds + transfer_seconds(g, t, tensors, source, target))


def _solve(arcs: list[Arcs], node: np.ndarray) -> tuple[float, np.ndarray]:
    """The value of a minimum cut, and each op's side."""
    from ortools.graph.python.max_flow import SimpleMaxFlow

    progress.report(f"finding the minimum cut of {len(node):,} ops")
    parts = zip(*(np.broadcast_arrays(*part) for part in arcs), strict=True)
    tails, heads, seconds = map(np.concatenate, parts)
    kept = (seconds > 0) & (tails != heads)
    tick = (seconds[kept].sum() or 1.0) / TOTAL_CAPACITY
    solver = SimpleMaxFlow()
    solver.add_arc_with_capacity(SOURCE, SINK, 0)
    # Capacities are rounded down, so that the bound holds.
    solver.add_arcs_with_capacity(tails[kept], heads[kept], (seconds[kept] / tick).astype(np.int64))
    if (status := solver.solve(SOURCE, SINK)) != solver.OPTIMAL:
        raise RuntimeError(f"the maximum flow was not found: {status}")
    return solver.optimal_flow() * tick, np.isin(node, solver.get_source_side_min_cut(), invert=True) * SINK


def _orders(problem: Problem, devices: np.ndarray) -> Iterator[np.ndarray]:
    """Orders that give few stages: each device runs all that it can before the other's turn.

    Where stages cost something, either device may go first, or last.
    """
    t, edges = problem.tables, problem.graph.arrays.edges
    changes, nothing = devices[edges[0]] != devices[edges[1]], np.zeros(len(devices))
    earliest, latest = paths_before(edges, nothing, changes), -paths_after(edges, nothing, changes)
    turns = [earliest + (earliest + devices + first) % 2 for first in (0, 1)]
    turns += [latest - (latest + devices + last) % 2 for last in (0, 1)]
    turns.sort(key=np.ptp)
    stages_cost = t.launch.any() or t.has_cut_costs or t.via_host or t.has_memory_limit
    for turn in turns[: 4 if stages_cost and changes.any() else 1]:
        yield np.argsort(turn, kind="stable")
