"""What no plan can beat, in time and in memory."""

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.simulator.orders import fastest_seconds
from placement.graphs.paths import paths_after
from placement.graphs.support.errors import InfeasibleError
from placement.graphs.support.text import format_bytes

LARGEST_NAMED = 3
BELOW_ROUNDING = 1 - 1e-11  # the simulator adds the same times in another order


def lower_bound(problem: Problem) -> float:
    """The critical path or the shared-out work, whichever is longer, with free transfers."""
    g, t, fastest = problem.graph.arrays, problem.tables, fastest_seconds(problem)
    launch = t.launch[problem.allowed.any(axis=0)].min()
    if t.sequential:
        return float(fastest.sum() + launch) * BELOW_ROUNDING
    path = fastest if t.throughput else paths_after(g.edges, fastest)
    return float(max(path.max() + launch, _work_bound(problem))) * BELOW_ROUNDING


def _work_bound(problem: Problem) -> float:
    """Price the devices and cores so that the prices sum to 1: the busiest then costs at least the mean."""
    t = problem.tables
    seconds = np.where(problem.allowed, problem.seconds, 0.0)
    # A device that runs many stages at once is never the one that a request waits for.
    resources = t.resources & (t.throughput | ~t.parallel)
    speed = (fastest_seconds(problem) @ problem.allowed) / np.maximum(seconds.sum(axis=0), 1e-300)
    within = (resources @ ~resources.T) == 0  # row i is a subset of row j
    is_widest = ~(within & ~within.T).any(axis=1)
    share = (resources * speed / np.maximum(resources[is_widest].sum(axis=0), 1)).max(axis=1)
    bound = 0.0
    for prices in (share * is_widest, is_widest):
        if prices.any():
            cost = np.where(problem.allowed, seconds * (prices @ (1.0 * resources)), np.inf)
            bound = max(bound, cost.min(axis=1).sum() / prices.sum())
    return bound


def check_room(problem: Problem) -> None:
    """Refuse at once a model that no search could fit."""
    g, t = problem.graph.arrays, problem.tables
    if not t.has_memory_limit:
        return
    needed = g.weight_bytes[np.unique(g.weights)].sum() + g.state_bytes.sum()
    room = t.capacity[problem.allowed.any(axis=0)].sum()
    if needed > room:
        raise InfeasibleError(
            f"the model does not fit: its weights and state need {format_bytes(needed)} and the devices have "
            f"{format_bytes(room)}, which is {format_bytes(needed - room)} too little. {largest_ops(problem)}"
        )
    footprint, roomiest = _footprints(problem), np.where(problem.allowed, t.capacity, 0).max(axis=1)
    if footprint[op := (footprint - roomiest).argmax()] > roomiest[op]:
        raise InfeasibleError(
            f"the model does not fit: op {problem.graph.ops[op].name!r} alone needs "
            f"{format_bytes(footprint[op])} and the largest device that may run it has "
            f"{format_bytes(roomiest[op])}, which is {format_bytes(footprint[op] - roomiest[op])} "
            f"too little. {largest_ops(problem)}"
        )


def _footprints(problem: Problem) -> np.ndarray:
    g = problem.graph.arrays
    return g.op_weight_bytes + g.state_bytes + g.op_working_bytes


def largest_ops(problem: Problem) -> str:
    footprint = _footprints(problem)
    largest = np.argsort(-footprint, kind="stable")[:LARGEST_NAMED]
    listed = ", ".join(f"{problem.graph.ops[op].name!r} ({format_bytes(footprint[op])})" for op in largest)
    return f"The largest ops, with their weights, state and tensors: {listed}"
