"""The devices of this machine."""

from placement.envs.executors.backends import installed_backends
from placement.envs.problem.cluster import Cluster, Device
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError


def find_devices(graph: Graph | None = None) -> list[Device]:
    """Those of every installed back end or, given a graph, of those that run its format."""
    return [device for backend in installed_backends(graph).values() for device in backend.find_devices()]


def find_cluster(graph: Graph) -> Cluster:
    """The devices that a model is placed on by default. Runtimes that share cores compete for them."""
    if not (devices := find_devices(graph)):
        raise InputError(f"no installed back end runs {graph.name}, a {graph.source.format} model")
    return Cluster(devices)
