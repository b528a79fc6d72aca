"""Choosing plans to measure that differ enough to be worth it. A search's best few are often near twins."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from placement.envs.executors.backends import kind_of
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import plan_from, plan_to_arrays, simulate

# Two plans are twins unless this share of the work moves, or one has this share more stages.
MOVED_WORK = 0.1
MORE_STAGES = 0.2
GAIN_OF_MIXING = 1.03  # a smaller one does not pay for deploying a second runtime


def _are_twins(problem: Problem, first: Plan, second: Plan) -> bool:
    fewer, more = sorted((len(first.stages), len(second.stages)))
    if more > fewer * (1 + MORE_STAGES):
        return False
    (here, _), (there, _) = plan_to_arrays(problem, first), plan_to_arrays(problem, second)
    work = problem.seconds[np.arange(len(here)), here]
    shared = np.zeros((len(problem.cluster),) * 2)
    np.add.at(shared, (here, there), work)
    # Trading two like devices for each other changes nothing.
    kinds = np.array([kind_of(device) for device in problem.cluster.devices])
    kept = (shared * (kinds[:, None] == kinds)).max(axis=1).sum()
    return bool(kept >= (1 - MOVED_WORK) * work.sum())


def varied(problem: Problem, plans: Sequence[Plan], known: Sequence[Plan] = ()) -> list[Plan]:
    """The plans in their order, without those that resemble an earlier one or a `known` one."""
    chosen: list[Plan] = []
    for plan in plans:
        if not any(_are_twins(problem, plan, other) for other in (*known, *chosen)):
            chosen.append(plan)
    return chosen


def moved_to(cluster: Cluster, plan: Plan, backend: str | None) -> Plan:
    """The plan with each set of cores under that runtime, where the cluster has such a device."""
    names = {device.cores: device.name for device in cluster.devices if device.backend == backend}

    def moved(name: str) -> str:
        device = cluster.device(name)
        return names.get(device.cores, name) if device.cores and device.backend != backend else name

    return replace(
        plan,
        stages=[replace(stage, device=moved(stage.device)) for stage in plan.stages],
        fallbacks=[each.with_devices(moved) for each in plan.fallbacks],
    )


def on_one_runtime(problem: Problem, plan: Plan) -> Plan:
    """The same placement on a single runtime, unless mixing them is predicted to be clearly better."""
    backends = dict.fromkeys(problem.cluster.device(stage.device).backend for stage in plan.stages)
    if len(backends) == 1:
        return plan
    best, seconds = plan, GAIN_OF_MIXING * simulate(problem, plan).seconds
    for backend in backends:
        if (moved := moved_to(problem.cluster, plan, backend)) != plan:
            schedule = simulate(problem, plan_from(problem, *plan_to_arrays(problem, moved)))
            if schedule.feasible and schedule.seconds < seconds:
                best, seconds = schedule.plan, schedule.seconds
    return best


def with_overheads_times(problem: Problem, factor: float) -> Problem:
    """Dearer stages and cuts leave a search only the splits that gain most; cheaper ones make it try more."""
    tables = problem.tables
    costs = replace(
        problem.costs,
        launch=factor * tables.launch,
        link_latency=factor * tables.latency[:-1, :-1],
        cut_seconds=factor * tables.cut_seconds,
    )
    return problem.with_costs(costs)
