"""A profile as a file, which can be taken to another machine to plan there."""

import json
import math
from dataclasses import replace
from typing import Any

import numpy as np

from placement.envs.costs.cache import machine_of
from placement.envs.costs.profile import for_cluster
from placement.envs.executors.backends import installed_backends
from placement.envs.measure.machine import describe_machine
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.cluster_file import cluster_from_tables, cluster_to_tables
from placement.envs.problem.costs import Costs
from placement.envs.problem.plan import Plan, Stage
from placement.envs.problem.problem import Problem
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import PathLike, check_version, naming, read_json, write_atomically

VERSION = 1


def _listed(table: np.ndarray) -> Any:
    """JSON has no infinity: null stands for it."""
    return np.where(np.isinf(table), None, table).tolist()  # type: ignore[call-overload]


def save_profile(path: PathLike, problem: Problem) -> None:
    graph, tables = problem.graph, problem.tables
    with np.errstate(divide="ignore"):
        bandwidth = 1 / tables.seconds_per_byte[:-1, :-1]
    document = {
        "version": VERSION,
        "model": graph.name,
        "fingerprint": graph.fingerprint,
        "shapes": dict(graph.source.dims),
        "machine": machine_of(problem.cluster.devices),
        "cluster": cluster_to_tables(problem.cluster),
        "sources": problem.costs.sources,
        "notes": problem.costs.notes,
        "launch": _listed(tables.launch),
        "link_latency": _listed(tables.latency[:-1, :-1]),
        "link_bandwidth": _listed(bandwidth),
        "op_seconds": dict(zip(graph.position, _listed(problem.seconds), strict=True)),
        "cut_seconds": dict(zip(graph.tensors, _listed(tables.cut_seconds), strict=True)),
        "digests": dict(graph.digests),
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")


def _field(document: dict[str, Any], key: str, kind: type) -> Any:
    if type(document.get(key)) is not kind:
        raise InputError(f"not a profile: it needs {key!r}, of type {kind.__name__}")
    return document[key]


def _table(rows: Any, key: str, shape: tuple[int, ...], unlimited: bool = False) -> np.ndarray:
    cells = np.array(rows, object)
    numbers = [math.inf if cell is None and unlimited else cell for cell in cells.flat]
    if cells.shape != shape or not all(
        type(number) in (int, float) and (0 <= number < 1e300 or (unlimited and number == math.inf))
        for number in numbers
    ):
        raise InputError(f"{key!r} must hold {' x '.join(map(str, shape))} numbers of 0 or more")
    return np.array(numbers, float).reshape(shape)


def _check_model(document: dict[str, Any], graph: Graph) -> None:
    ops = Stage("any", tuple(_field(document, "op_seconds", dict)))
    facts = {
        "fingerprint": _field(document, "fingerprint", str),
        "digests": _field(document, "digests", dict),
    }
    try:
        Plan([ops], **facts).for_model(graph)
    except InputError as error:
        raise InputError(
            str(error).replace("the plan does not place", "it lacks").replace("the plan", "the profile", 1)
        ) from None


def _upgrade(document: dict[str, Any], graph: Graph, count: int) -> dict[str, Any]:
    """A profile of several models may be of their conversion to one opset. Ops that it lacks cost nothing."""
    free = {op: [0] * count for op in graph.position}
    return document | {"op_seconds": free | document["op_seconds"]}


def _stored_costs(document: dict[str, Any], graph: Graph, count: int) -> Costs:
    """For the `count` devices of the profile's own cluster."""
    rows = [document["op_seconds"][op] for op in graph.position]
    seconds = _table(rows, "op_seconds", (len(graph), count), unlimited=True)
    cuts = _field(document, "cut_seconds", dict)
    cut_seconds = _table([cuts.get(name, 0) for name in graph.tensors], "cut_seconds", (len(graph.tensors),))
    launch = _table(_field(document, "launch", list), "launch", (count,))
    latency = _table(_field(document, "link_latency", list), "link_latency", (count, count))
    bandwidth = _table(_field(document, "link_bandwidth", list), "link_bandwidth", (count, count), True)
    sources = tuple(map(str, _field(document, "sources", list)))
    if len(sources) != count or not bandwidth.all():
        raise InputError("a profile needs a source for each device, and bandwidths above 0")
    return Costs(seconds, sources, launch, latency, bandwidth, cut_seconds)


def _columns(own: Cluster, cluster: Cluster) -> dict[str, int]:
    """Where the profile's `own` cluster has each device of `cluster`. Only a described one may be absent."""
    stored = {"".join(name.split()).casefold(): column for column, name in enumerate(own.names)}
    found = {name: stored.get("".join(name.split()).casefold()) for name in cluster.names}
    shared = {name: column for name, column in found.items() if column is not None}
    if absent := [d.name for d in cluster.devices if d.name not in shared and (d.backend or not shared)]:
        raise InputError(f"the profile has no devices {some(absent)}; it has {some(own.names, 20)}")
    return shared


def _selected(costs: Costs, columns: list[int]) -> Costs:
    assert costs.launch is not None and costs.link_latency is not None and costs.link_bandwidth is not None
    between = np.ix_(columns, columns)
    return replace(
        costs,
        seconds=costs.seconds[:, columns],
        sources=tuple(costs.sources[column] for column in columns),
        launch=costs.launch[columns],
        link_latency=costs.link_latency[between],
        link_bandwidth=costs.link_bandwidth[between],
    )


def _is_elsewhere(machine: dict[str, Any], cluster: Cluster) -> bool:
    installed = installed_backends()
    differs = any(machine.get(key) != value for key, value in describe_machine().items())
    return differs or any(device.backend not in (None, *installed) for device in cluster.devices)


def load_profile(path: PathLike, graph: Graph, cluster: Cluster | None = None) -> tuple[Cluster, Costs]:
    """The profile's own cluster and its costs, or those for `cluster`, whose devices it must have by name."""
    with naming(path):
        document = read_json(path)
        check_version(document.get("version"), VERSION, "profile")
        _check_model(document, graph)
        own = cluster_from_tables(_field(document, "cluster", dict))
        stored = _stored_costs(_upgrade(document, graph, len(own)), graph, len(own))
        cluster = cluster or own
        columns = _columns(own, cluster)
        costs = for_cluster(graph, cluster, list(columns), _selected(stored, list(columns.values())))
        notes = [*map(str, _field(document, "notes", list)), *costs.notes]
        machine = _field(document, "machine", dict)
        if elsewhere := _is_elsewhere(machine, cluster):
            processor = machine.get("processor")
            notes.append(f"the profile is from another machine ({processor}), and predicts for that")
        return cluster, replace(costs, notes=tuple(notes), elsewhere=elsewhere)
