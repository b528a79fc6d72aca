"""A cluster's costs: measured on its real devices, and estimated on its described ones."""

from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from placement.envs.costs.cache import cached
from placement.envs.costs.calibration import calibrate
from placement.envs.costs.estimate import estimate_costs
from placement.envs.costs.op_times import OpTimes, has_room, model_key, op_times
from placement.envs.costs.probes import is_part_of, shares_thread
from placement.envs.executors.backends import kind_of
from placement.envs.executors.cores import check_cores
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.costs import Costs
from placement.envs.problem.rules import computes_rightly
from placement.envs.problem.tables import link_tables
from placement.graphs.formats.pieces import openvino_hazards
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError, some

TABLES = ("seconds", "launch", "link_latency", "link_bandwidth", "cut_seconds")
ASSUMED_LINK_NOTE = "the cluster has no [link]; 16 GB/s and 10 us are assumed to and from described devices"


@dataclass(frozen=True, eq=False)
class ProfiledCosts(Costs):
    """Costs that were measured on this machine, and can be measured again."""

    from_cache: bool = False


def profile_costs(graph: Graph, cluster: Cluster, refresh: bool = False, thorough: bool = False) -> Costs:
    """Measurements are cached for each model and machine; `refresh` takes them again.

    A `thorough` profile times every kind of device op by op, and the whole model for longer.
    """
    real = [device for device in cluster.devices if device.backend is not None]
    if not real:
        return estimate_costs(graph, cluster)
    computes_rightly(graph, cluster)  # a model that no device gets right should not wait for a profile
    counters = _Counters(graph, real, refresh)
    times = {device.name: counters.own(device) if thorough else counters.rough(device) for device in real}
    working = [device for device in real if times[device.name].error is None]
    stranded = np.isinf([found.seconds for found in times.values()]).all(axis=0).any()
    if not working or (stranded and cluster.is_real):
        raise InputError(_nothing_runs(graph, times))
    from_cache = True

    def measure() -> dict[str, Any]:
        nonlocal from_cache
        from_cache = False
        # Limits and given figures are left out: these are the costs of the devices themselves.
        plain = Cluster(
            [replace(d, launch=None, unsupported=()) for d in working], execution=cluster.execution
        )
        counted = np.stack([times[device.name].seconds for device in working], axis=1)
        costs = calibrate(graph, plain, counted, counters.own, refresh, thorough)
        return {key: getattr(costs, key).tolist() for key in TABLES} | {"notes": costs.notes}

    layout = [[shares_thread(a, b) for a in working] + [has_room(graph, b)] for b in working]
    found = cached(["tables", model_key(graph), cluster.execution, layout], working, measure, refresh)
    tables: dict[str, Any] = {key: np.array(found[key]) for key in TABLES}
    measured = Costs(sources=("profiled",) * len(working), **tables)
    costs = for_cluster(graph, cluster, [device.name for device in working], measured)
    costs = replace(costs, notes=(*_gaps(graph, times), *found["notes"], *costs.notes))
    return ProfiledCosts(**vars(costs), from_cache=from_cache)


class _Counters:
    """Op times by device, each kind measured at most once."""

    def __init__(self, graph: Graph, devices: list[Device], refresh: bool) -> None:
        for device in devices:
            check_cores(device)
        self._graph, self._devices, self._refresh = graph, devices, refresh
        self._found: dict[tuple[str, bool], OpTimes] = {}

    def own(self, device: Device) -> OpTimes:
        if (kind := (kind_of(device), has_room(self._graph, device))) not in self._found:
            self._found[kind] = op_times(self._graph, device, self._refresh)
        return self._found[kind]

    def rough(self, device: Device) -> OpTimes:
        """Those of the widest set of cores that holds it, if calibration can scale them to this one."""
        graph = self._graph
        wider = [wide for wide in self._devices if is_part_of(device, wide) and has_room(graph, wide)]
        if wider and has_room(graph, device):
            borrowed = self.own(max(wider, key=lambda wide: len(wide.cores)))
            if borrowed.error is not None or np.isfinite(borrowed.seconds).all():
                return borrowed
        return self.own(device)


def for_cluster(graph: Graph, cluster: Cluster, names: list[str], known: Costs) -> Costs:
    """Costs for a cluster from those of the devices `names`. Figures that the cluster gives win.

    Of the other devices, described ones are estimated and real ones can run nothing.
    """
    assert known.launch is not None
    columns = [cluster.index(name) for name in names]
    seconds = np.full((len(graph), len(cluster)), np.inf)
    sources = ["profiled"] * len(cluster)
    notes: tuple[str, ...] = ()
    errors = {}
    described = [i for i, device in enumerate(cluster.devices) if device.backend is None and i not in columns]
    if described:
        estimate = estimate_costs(graph, Cluster([cluster.devices[i] for i in described]))
        seconds[:, described], notes = estimate.seconds, estimate.notes
        errors = dict(zip(described, estimate.error, strict=False))
    seconds[:, columns] = known.seconds
    for column, origin in (*zip(columns, known.sources, strict=True), *((i, "estimated") for i in described)):
        sources[column] = origin
    launch = np.zeros(len(cluster))
    launch[columns] = known.launch
    launch = np.array(
        [found if d.launch is None else d.launch for d, found in zip(cluster.devices, launch, strict=True)]
    )

    latency, bandwidth = (table[:-1, :-1] for table in link_tables(cluster))
    assert known.link_latency is not None and known.link_bandwidth is not None
    for (i, source), (j, target) in permutations(enumerate(columns), 2):
        if not gives_link(cluster, source, target):
            latency[source, target] = known.link_latency[i, j]
            bandwidth[source, target] = known.link_bandwidth[i, j]
    estimated = (pair for pair in permutations(range(len(cluster)), 2) if not set(described).isdisjoint(pair))
    if any(cluster.known_link(*pair) is None for pair in estimated):
        notes += (ASSUMED_LINK_NOTE,)
    error = tuple(map(errors.get, range(len(cluster)))) if errors else ()
    return Costs(seconds, tuple(sources), launch, latency, bandwidth, known.cut_seconds, notes, error=error)


def gives_link(cluster: Cluster, source: int, target: int) -> bool:
    """Whether the user gave a link, which then wins over a measured one. The catalogue's does not."""
    pairs = ((cluster.index(a), cluster.index(b)) for a, b in cluster.pairs)
    return cluster.link is not None or (source, target) in pairs


def _gaps(graph: Graph, times: dict[str, OpTimes]) -> list[str]:
    """What devices cannot run, in a line for each reason."""
    devices: dict[str, list[str]] = {}
    explained = {} if all(np.isfinite(x.seconds).all() for x in times.values()) else openvino_hazards(graph)
    for name, (seconds, error) in times.items():
        lacking = (graph.ops[i] for i in np.flatnonzero(np.isinf(seconds)))
        if types := sorted({op.type for op in lacking if error or op.name not in explained}):
            devices.setdefault(
                f"the model: {error}" if error else f"some ops of type {some(types)}", []
            ).append(name)
    return [f"{some(names)} cannot run {what}" for what, names in devices.items()]


def _nothing_runs(graph: Graph, times: dict[str, OpTimes]) -> str:
    hints = ""
    if graph.source.inputs is None:
        hints += " If it needs particular inputs, give them with --inputs."
    return f"{graph.source.origin or graph.name}: {'; '.join(_gaps(graph, times)).rstrip('.')}.{hints}"
