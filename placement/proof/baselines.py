"""What a plan's time is held against: the unsplit model on each kind of device."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from placement.envs.costs.probes import is_part_of
from placement.envs.costs.sharded import original_of
from placement.envs.executors import unsplit_plan
from placement.envs.executors.backends import kind_of
from placement.envs.problem.cluster import Device
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.graphs.formats.pieces import models_of
from placement.graphs.rewrites.model_lists import SEPARATOR

CLOSE = 1.25  # a ratio that noise can account for
MAX_MIXES = 2


def _predicted(problem: Problem, preferred: str | None) -> dict[Plan, float]:
    """Pins do not count here: they limit what may be returned, and not what it is compared with."""
    problem = original_of(problem)
    graph, cluster = problem.graph, problem.cluster
    unpinned = Problem(graph, replace(cluster, pins=()), costs=problem.costs, objective=problem.objective)
    options: dict[str, tuple[Plan, float]] = {}

    def choice(device: Device) -> tuple[bool, bool]:
        return not problem.allowed[:, cluster.index(device.name)].all(), device.name != preferred

    for device in sorted(cluster.devices, key=choice):
        if device.backend is not None and kind_of(device) not in options:
            plan = unsplit_plan(graph, device.name, problem.objective)
            if (schedule := simulate(unpinned, plan)).feasible:
                options[kind_of(device)] = plan, schedule.latency
    found = dict(options.values()) | _mixes(unpinned)
    return dict(sorted(found.items(), key=lambda option: option[1]))


def _mixes(problem: Problem) -> dict[Plan, float]:
    """Several models in turn on the widest set of cores, each on one of the runtimes that suit it."""
    graph, devices = problem.graph, problem.cluster.devices
    widest = max((device.cores for device in devices), key=len)
    columns = [column for column, device in enumerate(devices) if device.cores == widest and device.backend]
    if len(models := models_of(graph)) == 1 or len(columns) < 2:
        return {}
    table = np.where(problem.allowed, problem.seconds, np.inf)[:, columns]
    seconds = np.array([table[[graph.position[op] for op in model.position]].sum(axis=0) for model in models])
    best = seconds.argmin(axis=1)
    choices = [best]
    for model, own in enumerate(seconds):  # a profile cannot part runtimes that are close
        if (second := own.argsort()[1]) != best[model] and own[second] <= CLOSE * own.min():
            choices.append(np.where(np.arange(len(models)) == model, second, best))
    names = [[devices[columns[column]].name for column in choice] for choice in choices]
    plans = [unsplit_plan(graph, SEPARATOR.join(x), problem.objective) for x in names if len(set(x)) > 1]
    schedules = {plan: simulate(problem, plan) for plan in plans[:MAX_MIXES]}
    return {plan: schedule.latency for plan, schedule in schedules.items() if schedule.feasible}


def unsplit_options(problem: Problem, preferred: str | None = None) -> list[Plan]:
    """Each model whole, on a real device of each kind that can hold and run it. Best predicted first."""
    return list(_predicted(problem, preferred))


def likely_baselines(problem: Problem, preferred: str | None = None) -> dict[Plan, float]:
    """The unsplit options with their predicted latency, less those that need no timing.

    Those are parts of a set of cores that the profile found far slower than the whole set.
    """
    problem, options = original_of(problem), _predicted(problem, preferred)
    devices = {plan: problem.cluster.device(plan.stages[0].device) for plan in options}
    if set(problem.costs.sources) != {"profiled"} or problem.cluster.pins:
        return options

    def is_beaten(plan: Plan) -> bool:
        wider = (other for other in options if is_part_of(devices[plan], devices[other]))
        return any(options[plan] > CLOSE * options[other] for other in wider)

    return {plan: seconds for plan, seconds in options.items() if not is_beaten(plan)}


def backends_of(problem: Problem, plan: Plan, ops: Collection[str]) -> set[str | None]:
    """Those that run any of these ops of the original model. Shards count whole."""
    stages = (stage for stage in plan.stages if plan.rewrites or any(op in ops for op in stage.ops))
    return {problem.cluster.device(stage.device).backend for stage in stages}
