"""A METIS partition: work in proportion to each device's speed, with the least transfer time across parts."""

from typing import Any

import numpy as np

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator.orders import fastest_seconds, mean_transfer_seconds, upward_order
from placement.graphs.arrays import row_numbers
from placement.graphs.support.errors import InputError
from placement.placers.budget import Budget
from placement.placers.list_scheduling import grant, or_packed

WEIGHT_TOTAL = 1e7  # METIS takes whole numbers


def metis(problem: Problem, budget: Budget) -> Plan:
    with budget.paused():
        try:
            import pymetis  # noqa: F401
        except ImportError as error:
            raise InputError("the method metis needs pymetis: pip install pymetis") from error
        from scipy.sparse import coo_array

    g, fastest = problem.graph.arrays, fastest_seconds(problem)
    seconds = np.where(problem.allowed, problem.seconds, 2 * fastest[:, None]).sum(axis=0) + 1e-12
    chosen = _side_by_side(problem, seconds)
    made = g.producer[g.inputs] >= 0
    ends = g.producer[g.inputs][made], row_numbers(g.input_ptr)[made]
    edges = coo_array((_whole(mean_transfer_seconds(problem)[g.inputs][made]), ends), (len(fastest),) * 2)
    parts = _bisect((edges + edges.T).tocsr(), _whole(fastest), 1 / seconds[chosen], budget.seed % 2**31)
    budget.evaluate(*grant(problem, np.array(chosen)[parts], upward_order(problem))[:2])
    return or_packed(problem, budget)


def _side_by_side(problem: Problem, seconds: np.ndarray) -> list[int]:
    """Devices that can all run at once. Of those that share cores, the small ones."""
    devices = problem.cluster.devices
    chosen: list[int] = []
    cores: set[int] = set()
    for here in sorted(range(len(devices)), key=lambda d: (len(devices[d].cores), seconds[d])):
        if cores.isdisjoint(devices[here].cores):
            chosen.append(here)
            cores.update(devices[here].cores)
    return chosen


def _bisect(edges: Any, work: np.ndarray, speeds: np.ndarray, seed: int) -> np.ndarray:
    """Each op's index in `speeds`. METIS's own recursion prints to stdout when a half comes out empty."""
    import pymetis

    if len(speeds) == 1 or len(work) < 2:
        return np.full(len(work), speeds.argmax())
    middle = len(speeds) // 2
    share = float(np.clip(speeds[:middle].sum() / speeds.sum(), 1e-6, 1 - 1e-6))
    adjacency, options = pymetis.CSRAdjacency(edges.indptr, edges.indices), pymetis.Options(seed=seed)
    weights = {"vweights": work, "eweights": edges.data, "tpwgts": [share, 1 - share]}
    sides = np.asarray(pymetis.part_graph(2, adjacency, options=options, **weights)[1])
    parts = np.zeros(len(work), np.int64)
    for side, (first, last) in enumerate(((0, middle), (middle, len(speeds)))):
        ops = np.flatnonzero(sides == side)
        parts[ops] = first + _bisect(edges[ops][:, ops], work[ops], speeds[first:last], seed)
    return parts


def _whole(amounts: np.ndarray) -> np.ndarray:
    return 1 + (amounts / (amounts.sum() or 1) * WEIGHT_TOTAL).astype(np.int64)
