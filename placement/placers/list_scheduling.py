"""HEFT and CPoP (Topcuoglu et al., 2002), Baechi's memory-aware ETF, and the repair of a wished placement."""

import numpy as np

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator.orders import block_order, ranks
from placement.placers.budget import Budget
from placement.placers.greedy import EARLIEST_START, FILL_IN_TURN, NO_WISH, Placed, place_greedily


def heft(problem: Problem, budget: Budget) -> Plan:
    """Ops by upward rank, each on the device that finishes it first, in an idle gap if one is long enough."""
    return _fill_gaps(problem, budget, ranks(problem)[0])


def heft_links(problem: Problem, budget: Budget) -> Plan:
    """HEFT that sees busy links. It fills no gaps, since that would change their queues."""
    budget.evaluate(*place_greedily(problem, ranks(problem)[0], queued_links=True)[:2])
    return or_packed(problem, budget)


def cpop(problem: Problem, budget: Budget) -> Plan:
    """The critical path on the device that runs it fastest, and the rest as in HEFT."""
    up, down = ranks(problem)
    critical = np.isclose(up + down, (up + down).max(), rtol=1e-9, atol=0)
    path_seconds = np.where(problem.allowed, problem.seconds, up.max())[critical].sum(axis=0)
    wish = np.where(critical, path_seconds.argmin(), NO_WISH)
    return _fill_gaps(problem, budget, up + down, wish)


def etf(problem: Problem, budget: Budget) -> Plan:
    """The pair of a ready op and a device with room for it that can start first."""
    budget.evaluate(*place_greedily(problem, ranks(problem)[0], EARLIEST_START)[:2])
    return or_packed(problem, budget)


def _fill_gaps(
    problem: Problem, budget: Budget, priority: np.ndarray, wish: np.ndarray | None = None
) -> Plan:
    scores = budget.evaluate(*place_greedily(problem, priority, wish=wish, fill_gaps=True)[:2])
    if not (scores.feasible[0] or problem.tables.prefers_few_cuts) and budget.evaluations_left:
        budget.evaluate(*place_greedily(problem, priority, wish=wish)[:2])
    return or_packed(problem, budget)


def or_packed(problem: Problem, budget: Budget) -> Plan:
    """The budget's best plan. If nothing fits so far, `pack` is tried first."""
    if not (budget.candidates and budget.candidates[0].feasible) and budget.evaluations_left:
        budget.evaluate(*pack(problem)[:2])
    return budget.best_plan()


def _priority(order: np.ndarray) -> np.ndarray:
    priority = np.zeros(len(order))
    priority[order] = -np.arange(len(order))
    return priority


def pack(problem: Problem) -> Placed:
    """Fill one device after another, depth first: the surest way to fit, whatever the time."""
    return place_greedily(problem, _priority(block_order(problem)[0]), FILL_IN_TURN)


def grant(problem: Problem, devices: np.ndarray, order: np.ndarray) -> Placed:
    """Each op on its wished device where that still fits, and else where it finishes first."""
    return place_greedily(problem, _priority(order), wish=devices)


def repair(
    problem: Problem, devices: np.ndarray, order: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The wished placement, with ops moved where they break a hard limit. It runs no simulation.

    Support, pins and groups always hold afterwards; memory and stage caps hold if a greedy pass finds a way.
    """
    placed = grant(problem, devices, np.arange(len(problem.graph)) if order is None else order)
    if not placed.fits and (packed := pack(problem)).fits:
        placed = packed
    return placed.devices, placed.order
