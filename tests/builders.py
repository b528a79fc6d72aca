"""Small graphs and clusters for tests."""

import networkx as nx
import numpy as np

from placement.envs.cluster import Cluster, Device, Link
from placement.envs.plan import Plan, Stage
from placement.graphs.graph import Graph, Op, Tensor

MS, MB = 1e-3, 10**6


def graph_of(ms, edges=(), **facts):
    """Ops by name with their times in ms; `facts` go on every op."""
    digraph = nx.DiGraph()
    digraph.add_nodes_from((name, {"seconds": time * MS, **facts}) for name, time in ms.items())
    digraph.add_edges_from(edges)
    return Graph.from_networkx(digraph)


def diamond():
    """22 ms on one device, and 13 ms at best on two_devices()."""
    return graph_of({"a": 1, "b": 10, "c": 10, "d": 1}, ["ab", "ac", "bd", "cd"])


def chain(count, ms=1, **facts):
    names = [f"op{i + 1}" for i in range(count)]
    return graph_of(dict.fromkeys(names, ms), zip(names, names[1:], strict=False), **facts)


def two_devices(transfer_ms=1, memory=None, **settings):
    devices = [Device("A", memory=memory), Device("B", memory=memory)]
    return Cluster(devices, Link(latency=transfer_ms * MS), **settings)


def plan_of(*stages):
    """plan_of("A: a b", "B: c")"""
    return Plan([Stage(stage.split(":")[0], stage.split(":")[1].split()) for stage in stages])


def random_graph(rng, count):
    """With model inputs, ops of several outputs, shared weights and state."""
    tensors = [Tensor(f"x{i}", int(rng.integers(1, 4)) * MB) for i in range(2)]
    weights = {f"w{i}": int(rng.integers(1, 5)) * MB for i in range(count)}
    ops = []
    for i in range(count):
        read = [
            tensors[j].name for j in rng.integers(max(0, len(tensors) - 7), len(tensors), rng.integers(4))
        ]
        made = [Tensor(f"t{i}.{j}", int(rng.integers(0, 9)) * MB // 2) for j in range(rng.integers(1, 3))]
        tensors += made
        ops.append(
            Op(
                f"op{i}",
                "Op",
                tuple(read),
                tuple(tensor.name for tensor in made),
                tuple(f"w{j}" for j in set(rng.integers(count, size=rng.integers(3)).tolist())),
                state_bytes=MB * int(rng.random() < 0.2),
                seconds=rng.uniform(0.1, 5) * MS,
            )
        )
    outputs = [tensor.name for tensor in tensors[2:] if rng.random() < 0.2]
    return Graph(ops, tensors, weights=weights, outputs=outputs)


def random_order(rng, graph):
    keys = dict(zip(graph.position, rng.random(len(graph)), strict=True))
    names = nx.lexicographical_topological_sort(graph.to_networkx(), keys.get)
    return np.array([graph.position[name] for name in names])
