"""The cost step: from a graph and its devices to a problem, by a profile, an estimate or recorded times."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from placement.envs.costs.data_sizes import with_inputs
from placement.envs.costs.estimate import estimate_costs
from placement.envs.costs.serving import serving_costs
from placement.envs.costs.serving_cluster import for_runtime
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.costs import Costs
from placement.envs.problem.problem import Problem, check_objective
from placement.envs.problem.recorded import has_times, own_cluster, recorded_costs, with_device_times
from placement.envs.problem.rules import find_groups
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, naming


def cost_problem(
    graph: Graph,
    cluster: Cluster | None = None,
    *,
    costs: Costs | np.ndarray | None = None,
    objective: str | None = None,
) -> Problem:
    """It finds the devices and the costs that it is not given. On real devices, that takes a profile."""
    if objective is None:
        objective = graph.source.saved.objective if graph.source.saved else "latency"
    check_objective(objective)
    cluster = for_runtime(graph, default_cluster(graph) if cluster is None else cluster)
    if costs is None:
        find_groups(graph, cluster)  # a mistyped rule should not wait for a profile
        costs = find_costs(graph, cluster)
    return Problem(graph, cluster, costs=costs, objective=objective)


def default_cluster(graph: Graph) -> Cluster:
    """The file's own devices, or else this machine's."""
    if (own := own_cluster(graph)) is not None:
        return own
    if isinstance(graph, LanguageGraph):
        from placement.envs.hardware.serving_devices import find_serving_cluster

        return find_serving_cluster(graph.serving.runtime)
    if graph.source.model is None:
        raise InputError(f"{graph.name} holds costs and no model to run; describe its devices with --cluster")
    from placement.envs.hardware.discovery import find_cluster

    return find_cluster(graph)


def find_costs(graph: Graph, cluster: Cluster) -> Costs:
    """Recorded times where the graph has them; else profiled on real devices, estimated on described ones."""
    if isinstance(graph, LanguageGraph):
        return serving_costs(graph, cluster)
    if has_times(graph):
        return recorded_costs(graph, cluster)
    if any(device.backend is not None for device in cluster.devices):
        from placement.envs.costs.profile import profile_costs

        return profile_costs(graph, cluster)
    return with_device_times(graph, cluster, estimate_costs(graph, cluster))


class AutoProblem(Problem):
    """What a placer is given. This is `pl.Problem`, which takes the cost step as it is made.

    With no `cluster`, the graph file's own devices are used, or else those of this machine. `costs` may be
    an (ops, devices) table of seconds, with inf where a device cannot run an op. `inputs` are example arrays
    by name: plans are measured on them, and they give the sizes of tensors that depend on the data. The
    `objective` is latency, unless it is given or the graph is of a saved problem.
    """

    def __init__(
        self,
        graph: Graph,
        cluster: Cluster | None = None,
        *,
        costs: Costs | np.ndarray | None = None,
        objective: str | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        if inputs is not None:
            from placement.envs.executors.values import InputChecker

            graph = with_inputs(graph, InputChecker(graph)(inputs))
        vars(self).update(vars(cost_problem(graph, cluster, costs=costs, objective=objective)))


def load_problem(path: PathLike) -> Problem:
    """What `problem.save` wrote, or any other model file that has its own devices and times."""
    from placement.graphs.load import load_graph

    graph = load_graph(path)
    with naming(path):
        if graph.source.cluster is None:
            raise InputError("this is a model with no devices; use Problem(load_graph(path), cluster)")
        return AutoProblem(graph)
