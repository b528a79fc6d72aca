"""A placement problem: the graph, the devices, the costs and the hard limits."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from placement.envs.cluster import Cluster
from placement.envs.cluster_file import cluster_from_tables
from placement.envs.costs import Costs, find_costs
from placement.envs.rules import find_allowed, find_groups
from placement.envs.tables import Tables, assumes_link, build_tables
from placement.graphs.errors import InputError, unknown
from placement.graphs.graph import Graph

OBJECTIVES = ("latency", "throughput")


class Problem:
    """What a placer is given.

    With no `cluster`, the graph file's own devices are used, or else those of this machine. `costs` may be
    an (ops, devices) table of seconds, with inf where a device cannot run an op.
    """

    def __init__(
        self,
        graph: Graph,
        cluster: Cluster | None = None,
        *,
        costs: Costs | np.ndarray | None = None,
        objective: str = "latency",
    ) -> None:
        if objective not in OBJECTIVES:
            raise InputError(unknown("objective", objective, OBJECTIVES))
        self.graph = graph
        self.cluster = default_cluster(graph) if cluster is None else cluster
        self.objective = objective
        self.groups = find_groups(graph, self.cluster)  # (ops,) keep-together group
        if costs is None:
            costs = find_costs(graph, self.cluster)
        elif not isinstance(costs, Costs):
            costs = Costs(np.array(costs, np.float64), ("given",) * len(self.cluster))
        self.costs = costs
        self.seconds = np.ascontiguousarray(costs.seconds, np.float64)  # (ops, devices)
        if self.seconds.shape != (shape := (len(graph), len(self.cluster))):
            raise InputError(f"costs must have the shape {shape} of ops by devices, not {self.seconds.shape}")
        if not (self.seconds >= 0).all():
            raise InputError("costs must be 0 or more, and not NaN")
        self.allowed = find_allowed(graph, self.cluster, self.seconds, self.groups)  # (ops, devices)

    def __repr__(self) -> str:
        return f"<Problem: {self.objective} of {self.graph.name!r} on {', '.join(self.cluster.names)}>"

    def __deepcopy__(self, memo: dict) -> "Problem":
        return self  # it never changes, and Gymnasium copies an environment's arguments

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed or assumed."""
        notes = (*self.graph.source.notes, *self.costs.notes)
        if assumes_link(self):
            notes += ("the cluster has no [link]; 16 GB/s and 10 us are assumed",)
        return notes

    @cached_property
    def tables(self) -> Tables:
        return build_tables(self)


def default_cluster(graph: Graph, named: Collection[str] = ()) -> Cluster:
    """The file's own devices, or this machine's: the usual ones, and any others that are `named`."""
    if graph.source.cluster is not None:
        return cluster_from_tables(graph.source.cluster)
    if graph.source.model is None:
        raise InputError(f"{graph.name} holds costs and no model to run; describe its devices with --cluster")
    from placement.envs.discovery import find_cluster

    return find_cluster(graph, named=named)
