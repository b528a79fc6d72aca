"""Timing many plans of one model side by side, with what a user could run with no placer at all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from placement.envs.executors.backends import is_accelerator
from placement.envs.executors.entries import hetero_device
from placement.envs.executors.state import gather_state
from placement.envs.measure.timer import Measurement
from placement.envs.measure.workload import Workload
from placement.envs.problem.cluster import Device
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.graphs.formats.dims import ranges_in
from placement.graphs.formats.pieces import FORMATS, models_of, openvino_hazards
from placement.proof.race import Race
from placement.proof.reference import Reference
from placement.proof.replay import ROUNDS


def hetero_devices(problem: Problem) -> list[Device]:
    """OpenVINO's HETERO over the cluster's plugins, once with each of them first in its priorities.

    With no accelerator, two CPU devices that share no core serve as two plugins.
    """
    graph = problem.graph
    is_right = all(hazard.can_be_checked for hazard in openvino_hazards(graph).values())
    if graph.source.format not in FORMATS or len(models_of(graph)) > 1 or not is_right:
        return []
    devices = [device for device in problem.cluster.devices if device.backend == "openvino"]
    cpus = sorted((x for x in devices if not is_accelerator(x)), key=lambda x: -(len(x.cores) or np.inf))
    plugins = list({str(x.target).upper(): x for x in devices if is_accelerator(x)}.values()) + cpus[:1]
    if len(plugins) < 2:
        plugins = next(_pairs_apart(cpus), [])
    return [hetero_device([first, *(x for x in plugins if x is not first)]) for first in plugins]


def _pairs_apart(cpus: Sequence[Device]) -> Iterator[list[Device]]:
    for number, one in enumerate(cpus):
        yield from ([one, other] for other in cpus[number + 1 :] if set(one.cores).isdisjoint(other.cores))


def time_side_by_side(
    problem: Problem, plans: Sequence[Plan], seconds: float, ray: str | None = None
) -> list[Measurement]:
    """Check each plan's outputs, and time it for about `seconds`. Plans may use the `hetero_devices`.

    They take turns in heats that fit in memory. Each heat has the first plan, and is put on the scale of the
    first heat through it, which cancels changes in the machine's speed.
    """
    graph, added = problem.graph, hetero_devices(problem)
    cluster = replace(problem.cluster, devices=[*problem.cluster.devices, *added])
    costs = np.pad(problem.seconds, ((0, 0), (0, len(added))), constant_values=np.inf)
    problem = Problem(graph, cluster, costs=costs, objective=problem.objective)
    plans = [gather_state(graph, Plan(plan.stages, objective=problem.objective)) for plan in plans]
    # Predictions are for the top of a range.
    workload = Workload(tuple((name, high) for name, (_, high) in ranges_in(graph.source.dims).items()))
    found: dict[Plan, Measurement] = {}
    with Reference(problem, ray) as reference:
        race, waiting = Race(problem, reference, workload), list(dict.fromkeys(plans))
        while waiting:
            heat = list(found)[:1]
            while waiting and len(heat) < reference.stopwatch.room:
                if race.check(plan := waiting.pop(0), workload, heat):
                    heat.append(plan)
            if not found.keys() >= set(heat):
                found = _on_one_scale(found, race.time(heat, workload, seconds * len(heat), ROUNDS))
    return [found.get(plan) or Measurement(error=race.failures[plan]) for plan in plans]


def _on_one_scale(earlier: dict[Plan, Measurement], heat: dict[Plan, Measurement]) -> dict[Plan, Measurement]:
    scale = next((earlier[plan].seconds / heat[plan].seconds for plan in earlier if plan in heat), 1.0)
    new = {plan: timed for plan, timed in heat.items() if plan not in earlier}
    return earlier | {
        plan: replace(x, samples=tuple(scale * s for s in x.samples)) for plan, x in new.items()
    }
