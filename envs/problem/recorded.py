"""The costs that a graph brings along: times at speed 1, times by device, and a saved problem's figures."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from placement.envs.problem.cluster import Cluster, Device, plain_name
from placement.envs.problem.cluster_file import cluster_from_tables
from placement.envs.problem.costs import Costs
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import naming

# What decides a device's op times. Its limits, its launch cost and its link do not.
TIMING_KEYS = ["speed", "model", "backend", "target", "cores", "options", "precision", "power"]
TIMING_KEYS += ["flop_rate", "flop_rate_f16", "flop_rate_bf16", "flop_rate_int8", "memory_bandwidth"]


def own_cluster(graph: Graph) -> Cluster | None:
    """The devices that the model's file has."""
    with naming(graph.source.origin or graph.name):
        return None if graph.source.cluster is None else cluster_from_tables(graph.source.cluster)


def has_times(graph: Graph) -> bool:
    return all(op.seconds is not None for op in graph.ops)


def recorded_costs(graph: Graph, cluster: Cluster) -> Costs:
    source = "modelled" if graph.source.format == "generated" else "recorded"
    costs = with_device_times(graph, cluster, Costs(_by_speed(graph, cluster), (source,) * len(cluster)))
    if graph.source.saved is None or (own := own_cluster(graph)) is None:
        return costs
    with naming(graph.source.origin or graph.name):
        return _with_saved_figures(graph, own, cluster, costs, graph.source.saved.figures)


def follows_speeds(graph: Graph, cluster: Cluster, costs: Costs) -> bool:
    """Whether the costs are just the ops' own times over the devices' speeds."""
    is_plain = has_times(graph) and not any(op.device_seconds for op in graph.ops)
    return is_plain and np.array_equal(costs.seconds, _by_speed(graph, cluster))


def _by_speed(graph: Graph, cluster: Cluster) -> np.ndarray:
    seconds = np.tile([[op.seconds] for op in graph.ops], len(cluster)).astype(np.float64)
    if (host := cluster.host_index) >= 0:
        seconds[:, host] = [op.seconds if op.host_seconds is None else op.host_seconds for op in graph.ops]
    return seconds / [device.speed for device in cluster.devices]


def with_device_times(graph: Graph, cluster: Cluster, costs: Costs) -> Costs:
    """An op with times by device takes them as they are, and runs on no other device."""
    timed = {row: op.device_seconds for row, op in enumerate(graph.ops) if op.device_seconds}
    if not timed:
        return costs
    seconds, plain = costs.seconds.copy(), cache(plain_name)
    names = [plain(name) for name in cluster.names]
    for row, times in timed.items():
        own = {plain(name): time for name, time in times.items()}
        if own.keys() - names and (lacking := [x for x in cluster.names if plain(x) not in own]):
            raise InputError(
                f"{graph.source.origin or graph.name}: op {graph.ops[row].name!r} has times for the devices "
                f"{some(times)}, and none for the cluster's {some(lacking)}"
            )
        seconds[row] = [own.get(name, math.inf) for name in names]
    idle = [name for name, column in zip(cluster.names, seconds.T, strict=True) if np.isinf(column).all()]
    notes = [f"no op has a time for {some(idle)}, so none runs there"] * bool(idle)
    return replace(costs, seconds=seconds, notes=(*costs.notes, *notes))


def _with_saved_figures(graph: Graph, own: Cluster, cluster: Cluster, costs: Costs, saved: Any) -> Costs:
    """On another `cluster` than its `own`, they hold for the devices and links that are unchanged."""
    tables = {key: _table(saved, key, len(own)) for key in ("launch", "link_latency", "link_bandwidth")}
    if len(saved["sources"]) != len(own) or len(saved["error"]) not in (0, len(own)):
        raise InputError("the costs need a source for each device")
    stored = {plain_name(name): column for column, name in enumerate(own.names)}
    found = [stored.get(plain_name(name)) for name in cluster.names]
    shared = [(new, own.devices[x]) for new, x in zip(cluster.devices, found, strict=True) if x is not None]
    if any(op.device_seconds for op in graph.ops):
        for new, old in shared:
            _check_alike(new, old)
    cuts = saved["cut_seconds"]
    costs = replace(
        costs,
        sources=tuple(saved["sources"][column or 0] for column in found),
        cut_seconds=None if cuts is None else np.array([cuts.get(name, 0.0) for name in graph.tensors]),
    )
    if len(columns := [column for column in found if column is not None]) < len(found):
        return costs
    changes: dict[str, Any] = {"error": tuple(saved["error"][x] for x in columns) if saved["error"] else ()}
    if (launch := tables.pop("launch")) is not None:
        given = (None if new.launch == old.launch else new.launch for new, old in shared)
        changes["launch"] = np.array(
            [launch[x] if y is None else y for x, y in zip(columns, given, strict=True)]
        )
    if (cluster.link, dict(cluster.pairs)) in ((None, {}), (own.link, dict(own.pairs))):
        changes |= {key: x[np.ix_(columns, columns)] for key, x in tables.items() if x is not None}
    return replace(costs, **changes)


def _table(saved: Any, key: str, count: int) -> np.ndarray | None:
    if (rows := saved[key]) is None:
        return None
    if len(rows) != count or (key != "launch" and any(len(row) != count for row in rows)):
        raise InputError(f"the costs' {key} must be for {count} devices")
    return np.nan_to_num(np.array(rows, np.float64), nan=math.inf)


def _check_alike(new: Device, old: Device) -> None:
    bare = Device(new.name)
    for key in TIMING_KEYS:
        if getattr(new, key) not in (getattr(old, key), getattr(bare, key)):
            raise InputError(
                f"its times are for a {old.name!r} whose {key} is {getattr(old, key)!r}, and the cluster's "
                f"has {getattr(new, key)!r}; make the problem again from its model"
            )
