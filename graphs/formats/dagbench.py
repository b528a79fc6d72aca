"""DAGBench's graph.json: tasks with costs, dependencies with sizes, and a network with speeds.

A task takes its cost over its device's speed, and a transfer its size over its link's speed.
"""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import msgspec

from placement.graphs.formats.task_graphs import check_listed, task_graph
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import checked

UNLIMITED = 1e300


class _Job(msgspec.Struct):
    name: str | int
    cost: float


class _Dependency(msgspec.Struct):
    source: str | int
    target: str | int
    size: float


class _Jobs(msgspec.Struct):
    tasks: list[_Job]
    dependencies: list[_Dependency]


class _NetworkNode(msgspec.Struct):
    name: str | int
    speed: float


class _NetworkEdge(msgspec.Struct):
    source: str | int
    target: str | int
    speed: float | None  # null stands for infinity


class _Network(msgspec.Struct):
    nodes: list[_NetworkNode]
    edges: list[_NetworkEdge]


class _Workflow(msgspec.Struct):
    task_graph: _Jobs
    network: _Network | None = None


def read_dagbench(path: str, document: Mapping[str, Any]) -> Graph:
    workflow = checked(document, _Workflow, "DAGBench workflow")
    tasks = workflow.task_graph.tasks
    edges = [(str(x.source), str(x.target), {"bytes": x.size}) for x in workflow.task_graph.dependencies]
    check_listed([str(task.name) for task in tasks], (end for edge in edges for end in edge[:2]))
    nodes = {str(task.name): {"seconds": task.cost} for task in tasks}
    return task_graph(
        path, "dagbench", nodes, edges, _cluster(workflow.network) if workflow.network else None
    )


def _cluster(network: _Network) -> dict[str, Any]:
    """A link serves both ways. One from a device to itself is left out, since such a transfer is free."""
    speeds = {(str(x.source), str(x.target)): math.inf if x.speed is None else x.speed for x in network.edges}
    check_listed([str(node.name) for node in network.nodes], (end for ends in speeds for end in ends))
    devices = sorted((str(node.name), node.speed) for node in network.nodes)
    pairs = []
    for (one, _), (other, _) in combinations(devices, 2):
        both = [speeds[ends] for ends in ((one, other), (other, one)) if speeds.get(ends, 0) > 0]
        if not both:
            raise InputError(f"the network needs a link with a speed above 0 between {one!r} and {other!r}")
        for ends, speed in (((one, other), both[0]), ((other, one), both[-1])):
            figures = {"bandwidth": f"{min(speed, UNLIMITED)!r} B/s", "latency": "0 s"}
            pairs.append({"from": ends[0], "to": ends[1], "both_ways": False, **figures})
    listed = [{"name": name, "speed": speed} for name, speed in devices]
    return {"transfers": "delays", "device": listed, "pair": pairs}
