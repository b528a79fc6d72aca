"""Keeping each piece of a model's state within one stage."""

from dataclasses import replace
from itertools import groupby

from placement.envs.problem.plan import Plan, Stage
from placement.graphs.graph import Graph


def gather_state(graph: Graph, plan: Plan) -> Plan:
    """The same devices, staged again if the ops on one piece of state share a device but not a stage.

    Staging knows only that a group stays on one device. Ops on different devices are left to be refused.
    """
    stateful = {op.group for op in graph.ops if op.state_bytes and op.group}
    unit = {op.name: op.group for op in graph.ops if op.group in stateful}
    places = {
        (unit[op], n, stage.device) for n, stage in enumerate(plan.stages) for op in stage.ops if op in unit
    }
    if len(places) == len(stateful) or len({(group, device) for group, _, device in places}) > len(stateful):
        return plan
    import networkx

    devices = plan.devices
    members: dict[object, list[str]] = {}
    for op in devices:
        members.setdefault((unit[op],) if op in unit else op, []).append(op)
    turn = {ops[-1]: number for number, ops in enumerate(members.values())}
    leader = {op: ops[-1] for ops in members.values() for op in ops}
    flow = networkx.DiGraph()
    flow.add_nodes_from(turn)
    edges = ((leader[graph.ops[a].name], leader[graph.ops[b].name]) for a, b in graph.arrays.edges.T.tolist())
    flow.add_edges_from(edge for edge in edges if edge[0] != edge[1])
    if not networkx.is_directed_acyclic_graph(flow):
        return plan
    ops_of = {ops[-1]: ops for ops in members.values()}
    order = [op for last in networkx.lexicographical_topological_sort(flow, turn.get) for op in ops_of[last]]
    return replace(
        plan, stages=[Stage(device, tuple(ops)) for device, ops in groupby(order, devices.__getitem__)]
    )
