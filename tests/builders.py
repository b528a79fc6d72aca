"""Small graphs and clusters for tests."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import networkx as nx
import numpy as np

from placement.envs.costs.costing import cost_problem
from placement.envs.problem.cluster import Cluster, Device, Link, Rule
from placement.envs.problem.plan import Plan, Stage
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
    return graph_of(dict.fromkeys(names, ms), pairwise(names), **facts)


def two_devices(transfer_ms=1, memory=None, **settings):
    devices = [Device("A", memory=memory), Device("B", memory=memory)]
    return Cluster(devices, Link(latency=transfer_ms * MS), **settings)


# Figure 3 of Topcuoglu, Hariri and Wu (2002): each task's time on three processors, and each edge's.
HEFT_TIMES = [
    *([14, 16, 9], [13, 19, 18], [11, 13, 19], [13, 8, 17], [12, 13, 10]),
    *([13, 16, 9], [7, 15, 11], [5, 11, 14], [18, 12, 20], [21, 7, 16]),
]
HEFT_EDGES = {(1, 2): 18, (1, 3): 12, (1, 4): 9, (1, 5): 11, (1, 6): 14, (2, 8): 19, (2, 9): 16, (3, 7): 23}
HEFT_EDGES |= {(4, 8): 27, (4, 9): 23, (5, 9): 13, (6, 8): 15, (7, 10): 17, (8, 10): 11, (9, 10): 13}


def heft_example(transfers="delays"):
    names = {edge: "{}-{}".format(*edge) for edge in HEFT_EDGES}
    ops = [
        Op(str(task), "Task", *(tuple(names[e] for e in names if e[end] == task) for end in (1, 0)))
        for task in range(1, 11)
    ]
    graph = Graph(ops, [Tensor(names[edge], 0, copy_seconds=seconds) for edge, seconds in HEFT_EDGES.items()])
    cluster = Cluster([Device(f"P{i}") for i in (1, 2, 3)], transfers=transfers)
    return cost_problem(graph, cluster, costs=np.array(HEFT_TIMES, float))


def write_task_graphs(folder, count, branches=2):
    """DOT files g0, g1 and so on: forks and joins, each with longer branches than the last."""
    Path(folder).mkdir(parents=True)
    for i in range(count):
        lines = "".join(f"b{k} [Weight={5 + i + k}]; a -> b{k} -> z; " for k in range(branches))
        text = f"digraph {{ edge [Weight=1]; a [Weight=1]; z [Weight=1]; {lines}}}"
        Path(folder, f"g{i}.dot").write_text(text)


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


def random_problem(rng, ops, devices, *, limits=False, **fixed):
    """Any mix of the cost model's settings. With `limits`, memory is tight and some ops are bound."""
    graph = random_graph(rng, ops)

    def maybe(chance, value, otherwise=None):
        return value if rng.random() < chance else otherwise

    names, shares_cores = "ABCDEFGH"[:devices], rng.random() < 0.3
    room = graph.weight_bytes / devices + 16 * MB
    specs = [
        Device(
            name,
            speed=rng.uniform(0.5, 2),
            launch=maybe(0.5, rng.uniform(0, 1) * MS),
            cores=(tuple(range(1, devices)) if i == 0 else (i,)) if shares_cores else (),
            parallel=not shares_cores and rng.random() < 0.1,
            memory=maybe(0.7 * limits, int(room * rng.uniform(0.6, 1.3))),
            max_stages=maybe(0.15 * limits, int(rng.integers(1, 3))),
        )
        for i, name in enumerate(names)
    ]
    settings = {
        "pairs": {(names[0], names[-1]): Link(1e9, 0.2 * MS)},
        "transfers": maybe(0.25, "host", "links"),
        "execution": maybe(0.15, "sequential", "concurrent"),
        "host": maybe(0.5, "A"),
        "pins": maybe(0.4 * limits, [Rule(ops=("op0",), devices=(names[-1],))], ()),
        "together": maybe(0.4 * limits, [Rule(ops=("op1", f"op{ops - 1}"))], ()),
        "objective": maybe(0.2, "throughput", "latency"),
    } | fixed
    objective = settings.pop("objective")
    cluster = Cluster(specs, Link(rng.uniform(1, 4) * 1e9, 0.1 * MS), **settings)
    if objective == "throughput" and graph.weight_bytes % (3 * MB):  # with state, requests would not overlap
        ops = [replace(op, state_bytes=0) for op in graph.ops]
        graph = Graph(ops, graph.tensors.values(), weights=graph.weights, outputs=graph.outputs)
    return cost_problem(graph, cluster, objective=objective)


CLUSTER_TEXT = """# two_devices(), with a limit on memory
[link]
bandwidth = "16 GB/s"
latency = "1 ms"

[[device]]
name = "A"
memory = "100 MB"

[[device]]
name = "B"
memory = "100 MB"
"""


def profile_text():
    """diamond() as a PipeDream profile, with 1 MB of weights for each op."""
    figures = "backward_compute_time=0, activation_size=0, parameter_size=1000000"
    layers = [
        f"{name} -- Layer() -- forward_compute_time={ms}, {figures}"
        for name, ms in zip("abcd", (1, 10, 10, 1), strict=True)
    ]
    return "\n".join(layers + [f"\t{a} -- {b}" for a, b in ("ab", "ac", "bd", "cd")]) + "\n"
