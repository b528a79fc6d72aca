"""Fitting a profile to the model as it really runs: whole on each device, and cut into many stages on one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from placement.envs.costs.fitting import correct_costs, inside_fusions
from placement.envs.costs.op_times import OpTimes, has_room
from placement.envs.costs.probes import Overheads, is_part_of
from placement.envs.executors import unsplit_plan
from placement.envs.executors.backends import kind_of
from placement.envs.measure.bench import Effort
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.costs import Costs
from placement.envs.problem.plan import Plan, Stage
from placement.envs.problem.problem import Problem
from placement.graphs.graph import Graph
from placement.graphs.support import progress

PLAIN_CUT_SHARE = 0.5  # before fitting: a cut between kernels, against one through a kernel
CUTS = 20
NOISE = 0.012  # of a ratio between two plans on the same device
# How long each plan is timed. A quick profile is enough to choose the plans that are then measured.
QUICK, THOROUGH = Effort(0.08, 3, race_after=2), Effort(0.5, 5)
LEAST_OP_SHARE = 0.1  # of a whole run, however much of it the probes put down to the launch
EVEN_SCALING = 0.75  # a model that gains this share of what more cores offer has no op that scales badly
OUTCLASSED = 1.3  # times the latency of another runtime on the same cores


def calibrate(
    graph: Graph,
    cluster: Cluster,
    counted: np.ndarray,
    count_ops: Callable[[Device], OpTimes],
    refresh: bool,
    thorough: bool,
) -> Costs:
    """Costs whose op times add up to each device's measured latency.

    `counted` is (ops, devices) seconds from the runtimes' counters. A set of cores may hold a wider set's,
    and `count_ops` gives its own where those do not serve.
    """
    overheads = Overheads(cluster.devices, refresh)
    whole, chopped = _time_model(graph, cluster, counted, thorough)
    seconds = counted.copy()
    for column, device in enumerate(cluster.devices):
        if not (_scales_evenly(device, whole) or _is_outclassed(device, whole)):
            seconds[:, column] = count_ops(device).seconds
        if device in whole:
            in_ops = max(whole[device] - overheads.launch[column], LEAST_OP_SHARE * whole[device])
            seconds[:, column] *= in_ops / (seconds[:, column].sum() or 1.0)
    share = np.where(inside_fusions(graph, seconds), 1.0, PLAIN_CUT_SHARE)
    costs = Costs(
        seconds,
        ("profiled",) * len(cluster),
        overheads.launch,
        overheads.latency,
        overheads.bandwidth,
        graph.arrays.tensor_bytes * overheads.cut_rate.mean() * share,
        tuple(overheads.notes),
    )
    if not chopped:
        return costs
    problem = Problem(graph, cluster, costs=costs)
    fitted = correct_costs(problem, list(chopped), list(chopped.values()), noise=NOISE, op_times_known=True)
    return replace(fitted, seconds=seconds)


def _scales_evenly(device: Device, whole: dict[Device, float]) -> bool:
    return device in whole and all(
        whole[device] * len(device.cores) >= EVEN_SCALING * seconds * len(wide.cores)
        for wide, seconds in whole.items()
        if is_part_of(device, wide)
    )


def _is_outclassed(device: Device, whole: dict[Device, float]) -> bool:
    """Whether another runtime is so much faster on the same cores that rough op times will do."""
    rivals = [seconds for other, seconds in whole.items() if device.cores and other.cores == device.cores]
    return device in whole and whole[device] > OUTCLASSED * min(rivals, default=np.inf)


def _time_model(
    graph: Graph, cluster: Cluster, counted: np.ndarray, thorough: bool
) -> tuple[dict[Device, float], dict[Plan, float]]:
    """The latency on each device that runs the model whole and, if `thorough`, that of chopped plans."""
    ops_on = dict(zip(cluster.devices, counted.T, strict=True))
    able = [
        device for device, seconds in ops_on.items() if np.isfinite(seconds).all() and has_room(graph, device)
    ]
    if not able:
        return {}, {}
    able.sort(key=lambda device: (ops_on[device].sum(), -len(device.cores)))
    wholes: dict[str, Plan] = {}
    for device in able:
        wholes.setdefault(kind_of(device), unsplit_plan(graph, device.name))
    chopped = _chopped(graph, able[0].name, ops_on[able[0]]) if thorough else []
    measured = _measure(graph, cluster, [*wholes.values(), *chopped], THOROUGH if thorough else QUICK)
    return (
        {device: measured[plan] for device in able if (plan := wholes[kind_of(device)]) in measured},
        {plan: measured[plan] for plan in chopped if plan in measured},
    )


def _chopped(graph: Graph, device: str, seconds: np.ndarray) -> list[Plan]:
    """One plan cut between kernels, and one cut through them, each at even steps."""
    ops, plans = list(graph.position), []
    for places in (np.flatnonzero(seconds[1:] > 0) + 1, np.flatnonzero(seconds[1:] == 0) + 1):
        if len(places):
            cuts = np.unique(places[((np.arange(CUTS) + 0.5) * len(places) / CUTS).astype(int)])
            plans.append(Plan([Stage(device, tuple(ops[a:b])) for a, b in pairwise([0, *cuts, len(ops)])]))
    return plans


def _measure(graph: Graph, cluster: Cluster, plans: Sequence[Plan], effort: Effort) -> dict[Plan, float]:
    ratios: dict[Plan, float] = {}
    anchor_samples: list[float] = []
    with Stopwatch(graph, cluster) as stopwatch:
        for heat in stopwatch.heats(plans[0], plans):
            progress.report(f"profiling: timing the whole model in {len(plans)} ways, {len(ratios)} done")
            timed = stopwatch.measure(
                heat, effort.seconds * len(heat), effort.min_rounds, race_after=effort.race_after
            )
            if timed[0].ok:
                anchor_samples += timed[0].samples
                ratios |= {
                    plan: timed[0].speedup_over(m) for plan, m in zip(heat, timed, strict=True) if m.ok
                }
    return {plan: ratio * float(np.median(anchor_samples)) for plan, ratio in ratios.items()}
