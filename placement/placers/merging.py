"""Joining stages where that is no slower. Staging cuts wherever it may overlap, but a cut has a price."""

import numpy as np

from placement.budget import Budget, Candidate
from placement.envs.problem import Problem
from placement.envs.simulator.batch import read_plan, write_plan
from placement.envs.simulator.memory import measure_memory
from placement.envs.simulator.state import State
from placement.envs.simulator.timing import period_of, run_stages

SIMULATED_OPS = 3e6


def merge_trials(problem: Problem) -> int:
    """The most evaluations that merging spends."""
    t = problem.tables
    return int(SIMULATED_OPS / (len(problem.graph) + 1000)) if t.launch.any() or t.has_cut_costs else 0


def merge_stages(problem: Problem, budget: Budget) -> None:
    """Try to join each stage of the budget's best plan with the one before it on its device."""
    best, trials = budget.candidates[0], min(merge_trials(problem), budget.evaluations_left)
    if not (trials and best.feasible):
        return
    state = write_plan(problem, best.to_plan(problem))
    parents, children = problem.graph.arrays.edges
    label, order, seconds = state.stage_of.copy(), state.ops.copy(), best.seconds
    latest: dict[int, int] = {}
    for stage, here in enumerate(state.stage_device[: label.max() + 1].tolist()):
        earlier, latest[here] = latest.get(here), stage
        for joined in () if earlier is None else (earlier, stage):
            tried = np.where((label == stage) | (label == earlier), np.int32(joined), label)
            if (tried[parents] > tried[children]).any():
                continue
            budget.count(1)
            trials -= 1
            if (result := _score(problem, state, tried, order, best.devices)[0]) <= seconds:
                label, seconds, latest[here] = tried, result, joined
                break
            if not trials:
                break
        if not trials or budget.exhausted:
            break
    plan = read_plan(problem, state, _score(problem, state, label, order, best.devices)[1])
    budget.keep(Candidate(seconds, 0.0, 0, best.devices, state.ops, plan))


def _score(
    problem: Problem, s: State, label: np.ndarray, order: np.ndarray, devices: np.ndarray
) -> tuple[float, int]:
    """Ops of equal label form a stage. Returns the seconds, inf if it does not fit, and the stages."""
    g, t = problem.graph.arrays, problem.tables
    _, s.stage_of[:], sizes = np.unique(label, return_inverse=True, return_counts=True)
    s.ops[:] = order[np.argsort(label[order], kind="stable")]
    s.stage_ptr[1 : len(sizes) + 1] = np.cumsum(sizes)
    s.stage_device[s.stage_of] = devices
    seconds = run_stages(g, t, s, len(sizes))
    if t.throughput:
        seconds = period_of(t, s, seconds)
    return np.inf if t.has_memory_limit and measure_memory(g, t, s) else seconds, len(sizes)
