"""Plans for tests of the JAX and PyTorch executors."""

from itertools import groupby

from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan, Stage
from tests.builders import random_order


def real_cluster(backend, *targets, **settings):
    """Devices called A, B, C."""
    return Cluster(
        [Device(n, backend=backend, target=t) for n, t in zip("ABC", targets, strict=False)], **settings
    )


def plan_by(graph, device_of, order=None):
    """A stage for each run of ops on one device."""
    ops = graph.ops if order is None else [graph.ops[i] for i in order]
    return Plan([Stage(device, [op.name for op in run]) for device, run in groupby(ops, device_of)])


def random_plan(rng, graph, cluster, switch=0.4):
    """A random order that follows the data flow, with groups kept together."""
    order, chosen, device = random_order(rng, graph), {}, cluster.names[0]
    for op in (graph.ops[i] for i in order):
        device = str(rng.choice(cluster.names)) if rng.random() < switch else device
        chosen.setdefault(op.group or op.name, device)
    return plan_by(graph, lambda op: chosen[op.group or op.name], order)
