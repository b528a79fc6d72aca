"""A placement problem: the graph, the devices, the costs and the hard limits."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from placement.envs.problem.cluster import Cluster
from placement.envs.problem.costs import Costs
from placement.envs.problem.rules import find_allowed, find_groups, find_hazards, find_unmatched, hazards_on
from placement.envs.problem.tables import Tables, assumes_link, build_tables
from placement.graphs.graph import Graph, Source
from placement.graphs.support.errors import InputError, some, unknown
from placement.graphs.support.files import PathLike, write_atomically

OBJECTIVES = ("latency", "throughput")


class Problem:
    """Plain data, with every part given. `pl.Problem` is AutoProblem, which finds the missing ones."""

    def __init__(
        self,
        graph: Graph,
        cluster: Cluster,
        *,
        costs: Costs | np.ndarray,
        objective: str = "latency",
    ) -> None:
        check_objective(objective)
        self.graph = graph
        self.cluster = cluster
        self.objective = objective
        self.groups = find_groups(graph, self.cluster)  # (ops,) keep-together group
        if not isinstance(costs, Costs):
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

    def with_costs(self, costs: Costs) -> "Problem":
        return Problem(self.graph, self.cluster, costs=costs, objective=self.objective)

    def without_model(self) -> "Problem":
        """The same costs and limits with no weights or native objects, to save or to send to a worker."""
        g, costs = self.graph, self.costs
        source = Source("graph", notes=g.source.notes)
        graph = Graph(
            g.ops, g.tensors.values(), weights=g.weights, outputs=g.outputs, name=g.name, source=source
        )
        if hazards := [g.position[op] for op in hazards_on(g, self.cluster)]:  # only the model tells of these
            costs = replace(costs, seconds=self.seconds.copy())
            costs.seconds[hazards] = np.where(self.allowed, self.seconds, np.inf)[hazards]
        return Problem(graph, self.cluster, costs=costs, objective=self.objective)

    def to_json(self) -> str:
        from placement.envs.problem.problem_file import problem_text

        bare = self.without_model()
        return problem_text(bare.graph, bare.cluster, bare.costs, bare.objective)

    def save(self, path: PathLike) -> None:
        """One file with the graph, the devices and the costs, and no weights. `load_problem` reads it."""
        write_atomically(path, self.to_json())

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed or assumed."""
        notes = (*self.graph.source.notes, *self.cluster.notes, *self.costs.notes)
        notes += (*find_unmatched(self.graph, self.cluster), *find_hazards(self.graph, self.cluster))
        pairs = zip(self.cluster.devices, self.costs.sources, strict=False)
        recorded = [device for device, source in pairs if source in ("recorded", "modelled")]
        if rated := [device.name for device in recorded if device.flop_rate or device.memory_bandwidth]:
            notes += (f"this graph has its own times, so `speed` counts on {some(rated)}, and rates do not",)
        if assumes_link(self.graph, self.cluster, self.costs):
            notes += ("the cluster has no [link]; 16 GB/s and 10 us are assumed",)
        return notes

    @cached_property
    def tables(self) -> Tables:
        return build_tables(self.graph, self.cluster, self.costs, self.allowed, self.groups, self.objective)


def check_objective(objective: str) -> None:
    if objective not in OBJECTIVES:
        raise InputError(unknown("objective", objective, OBJECTIVES))
