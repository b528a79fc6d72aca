"""Predicting a plan for many devices from one: its stages are timed, and the simulator adds communication."""

from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from placement.envs.costs.costing import default_cluster
from placement.envs.costs.probes import probe_link
from placement.envs.costs.profile import ASSUMED_LINK_NOTE, gives_link
from placement.envs.executors import make_executor
from placement.envs.executors.cores import thread_count
from placement.envs.executors.traced.timing import time_pieces
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.costs import Costs
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import link_tables
from placement.envs.simulator import Schedule, simulate
from placement.graphs.formats.traced.program import TracedProgram
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError


def predict_from_stages(
    graph: Graph, plan: Plan, cluster: Cluster | None = None, *, seconds: float = 1.0
) -> Schedule:
    """The schedule of a JAX or PyTorch plan, with each stage compiled and timed on one device of its kind.

    A described device counts as the first real one, times its `speed`. Links that the cluster does not
    give are fitted to measured transfers. `seconds` is spent on timing, once the stages are compiled.
    """
    cluster = cluster or plan.cluster or default_cluster(graph)
    return simulate(time_stages(graph, plan, cluster, seconds), plan)


def time_stages(graph: Graph, plan: Plan, cluster: Cluster, seconds: float = 1.0) -> Problem:
    """A problem whose costs hold for this plan only."""
    program = graph.source.model
    if not isinstance(program, TracedProgram):
        raise InputError(f"stages are timed for JAX and PyTorch models, and {graph.name} is neither")
    if not (real := [device for device in cluster.devices if device.backend is not None]):
        raise InputError("timing stages needs one real device in the cluster: give it a backend and a target")
    plan = plan.checked(graph, cluster)
    first_of = {_kind(device): device for device in reversed(real)}
    executor: Any = make_executor(graph, Cluster(list(first_of.values())))
    devices = [cluster.device(stage.device) for stage in plan.stages]
    sites = [executor.sites[(first_of[_kind(d)] if d.backend else real[0]).name] for d in devices]
    pieces = [program.cut(stage.ops) for stage in plan.stages]
    taken = time_pieces(graph, list(zip(sites, pieces, strict=True)), seconds / len(pieces))

    table = np.zeros((len(graph), len(cluster)))
    for stage, device, total in zip(plan.stages, devices, taken, strict=True):
        share = total / len(stage.ops) / (1.0 if device.backend else device.speed)
        table[[graph.position[op] for op in stage.ops]] = share
    launch = np.zeros(len(cluster))  # it is part of what was timed
    costs = _with_links(Costs(table, ("profiled",) * len(cluster), launch), cluster, set(devices))
    return Problem(graph, cluster, costs=costs, objective=plan.objective)


def _kind(device: Device) -> tuple[object, ...]:
    return (device.target or "").lower().partition(":")[0], thread_count(device)


def _with_links(costs: Costs, cluster: Cluster, used: set[Device]) -> Costs:
    latency, bandwidth = (table[:-1, :-1] for table in link_tables(cluster))
    notes: tuple[str, ...] = ()
    for (i, a), (j, b) in permutations(enumerate(cluster.devices), 2):
        if not {a, b} <= used or gives_link(cluster, i, j):
            continue
        if a.backend and b.backend:
            latency[i, j], bandwidth[i, j] = probe_link(*((a, b) if i < j else (b, a)))
        elif cluster.known_link(i, j) is None:
            notes = (ASSUMED_LINK_NOTE,)
    return replace(costs, link_latency=latency, link_bandwidth=bandwidth, notes=notes)
