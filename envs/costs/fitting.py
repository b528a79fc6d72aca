"""Correcting costs so that the simulator agrees with plans that were measured."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from placement.envs.executors.backends import kind_of
from placement.envs.problem.costs import Costs
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.graphs.arrays import sum_rows
from placement.graphs.graph import Graph

# Standard deviations of logarithms: of a measurement, and of how wrong each kind of cost may be.
NOISE = 0.06  # plans on different cores meet different neighbours
SIGMA_OF_ALL_OPS = 1.0
SIGMA_OF_A_DEVICE = 0.07
SIGMA_OF_AN_OVERHEAD = 0.7
# The fit only multiplies costs, so one that is 0 starts from these.
LEAST_OVERHEAD_SECONDS = 5e-6
LEAST_CUT_SECONDS_PER_BYTE = 2e-11


def inside_fusions(graph: Graph, seconds: np.ndarray) -> np.ndarray:
    """(tensors,) bool: those read by an op that is free only while it is fused with its neighbours."""
    is_fused = (seconds == 0).any(axis=1)
    return sum_rows(graph.arrays.reader_ptr, is_fused[graph.arrays.readers].astype(float)) > 0


def correct_costs(
    problem: Problem,
    plans: Sequence[Plan],
    measured: Sequence[float],
    *,
    noise: float = NOISE,
    op_times_known: bool = False,
) -> Costs:
    """Scale a few groups of costs, each no further than the measurements call for.

    The groups are the op times of each kind of device, launches, link latencies, cuts between kernels and
    cuts through them.
    """
    from scipy.optimize import least_squares

    from placement.envs.simulator.batch import objective_seconds, write_plan

    graph, tables = problem.graph, problem.tables
    _, kind = np.unique([kind_of(device) for device in problem.cluster.devices], return_inverse=True)
    fused = inside_fusions(graph, tables.seconds)
    least_cut = graph.arrays.tensor_bytes * LEAST_CUT_SECONDS_PER_BYTE
    op_sigmas = np.array([SIGMA_OF_ALL_OPS, *[SIGMA_OF_A_DEVICE] * (kind.max() + 1)]) * (not op_times_known)
    sigmas = np.array([*[SIGMA_OF_AN_OVERHEAD] * 4, *op_sigmas])
    plans = [plan.checked(graph, problem.cluster) for plan in plans]
    states = [write_plan(problem, plan) for plan in plans]

    def scaled(deviations: np.ndarray) -> dict[str, np.ndarray]:
        launch, link, cut, fused_cut, every_op, *by_kind = np.exp(np.clip(deviations * sigmas, -30, 30))
        return {
            "seconds": tables.seconds * every_op * np.array(by_kind)[kind],
            "launch": np.maximum(tables.launch, LEAST_OVERHEAD_SECONDS) * launch,
            "latency": np.maximum(tables.latency, LEAST_OVERHEAD_SECONDS) * link,
            "cut_seconds": np.maximum(tables.cut_seconds, least_cut) * np.where(fused, fused_cut, cut),
        }

    def residuals(deviations: np.ndarray) -> np.ndarray:
        trial = tables._replace(has_cut_costs=True, **scaled(deviations))
        predicted = []
        for plan, state in zip(plans, states, strict=True):
            predicted.append(objective_seconds(graph.arrays, trial, state, len(plan.stages)))
        return np.concatenate([np.log(np.divide(predicted, measured)) / noise, deviations])

    best = scaled(least_squares(residuals, np.zeros(len(sigmas)), max_nfev=50).x)
    return replace(
        problem.costs,
        seconds=best["seconds"],
        launch=best["launch"],
        link_latency=best["latency"][:-1, :-1],
        cut_seconds=best["cut_seconds"],
    )
