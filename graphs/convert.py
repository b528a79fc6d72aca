"""Graphs to and from networkx, and to PyTorch Geometric."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from placement.graphs.arrays import GraphArrays
from placement.graphs.ops import Op, Parts, Tensor
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import naming
from placement.graphs.task_costs import (
    NODE_KEYS,
    SIZES,
    amount,
    as_number,
    byte_count,
    edge_costs,
    facts_named,
    op_times,
    plain_key,
)

if TYPE_CHECKING:
    import networkx

Facts = dict[str, Any]


def to_networkx(graph: Parts) -> "networkx.DiGraph":
    """One node an op. `op` and the graph's attributes keep what a round trip needs."""
    import networkx

    digraph = networkx.DiGraph(
        name=graph.name, tensors=dict(graph.tensors), weights=dict(graph.weights), outputs=graph.outputs
    )
    nodes, edges = _as_facts(graph)
    digraph.add_nodes_from(nodes.items())
    digraph.add_edges_from((*ends, facts) for ends, facts in edges.items())
    return digraph


def _as_facts(graph: Parts) -> tuple[dict[str, Facts], dict[tuple[str, str], Facts]]:
    makers = {made: op.name for op in graph.ops for made in op.outputs}
    edges: dict[tuple[str, str], Facts] = {}
    on_edges = set()
    for op in graph.ops:
        for name in filter(makers.__contains__, op.inputs):
            facts, tensor = edges.setdefault((makers[name], op.name), {}), graph.tensors[name]
            if name.rstrip("'") == _edge_name(makers[name], op.name):
                on_edges.add(name)
                facts["bytes"] = facts.get("bytes", 0) + tensor.nbytes
                if tensor.copy_seconds is not None:
                    facts["seconds"] = facts.get("seconds", 0) + tensor.copy_seconds
    nodes = {
        op.name: {
            "op": op,
            "type": op.type,
            "seconds": dict(op.device_seconds) if op.device_seconds else op.seconds,
            "flops": op.flops,
            "output_bytes": sum(graph.tensors[x].nbytes for x in op.outputs if x not in on_edges),
            "weight_bytes": sum(graph.weights[x] for x in set(op.weights)),
            **op.attributes,
        }
        for op in graph.ops
    }
    return nodes, edges


def _edge_name(source: str, target: str) -> str:
    return f"{source}->{target}"


def from_networkx(digraph: "networkx.DiGraph") -> Parts:
    """The inverse of to_networkx, or a graph with a tensor for each node and for each edge that has a cost.

    Plain nodes may have the NODE_KEYS. Their other numbers become the op's `attributes`.
    """
    if not digraph.is_directed():
        raise InputError("a computation graph must be directed")
    if (exported := _unedited_export(digraph)) is not None:
        return exported
    labels, nodes = {node: str(node) for node in digraph}, {}
    for node, facts in digraph.nodes(data=True):
        with naming(f"node {labels[node]!r}"):
            nodes[node] = _op_fields(facts)
    taken, weights, ops = set(labels.values()), {}, []
    tensors: dict[str, Tensor] = {}
    inputs: dict[Any, list[str]] = defaultdict(list)
    outputs: dict[Any, list[Tensor]] = defaultdict(list)
    for source, target, facts in digraph.in_edges(data=True):
        name = labels[source]
        with naming(f"the edge from {name!r} to {labels[target]!r}"):
            costs = edge_costs(facts, nodes[source]["output_bytes"])
        if costs is not None:
            name = _edge_name(name, labels[target])
            while name in taken:
                name += "'"
            taken.add(name)
            outputs[source].append(Tensor(name, costs[0], copy_seconds=costs[1]))
        inputs[target].append(name)
    for node, fields in nodes.items():
        label, made = labels[node], outputs[node]
        output_bytes, weight_bytes = fields.pop("output_bytes"), fields.pop("weight_bytes")
        if not made or len(made) < digraph.out_degree(node):
            made = [Tensor(label, output_bytes), *made]
        tensors |= {tensor.name: tensor for tensor in made}
        if weight_bytes:
            weights[label] = weight_bytes
        fields |= {
            "inputs": tuple(dict.fromkeys(inputs[node])),
            "outputs": tuple(tensor.name for tensor in made),
        }
        ops.append(Op(label, weights=(label,) * (label in weights), **fields))
    return Parts(digraph.graph.get("name") or "graph", ops, tensors, weights, None)


def _op_fields(facts: Mapping[Any, Any]) -> Facts:
    given = facts_named(facts, NODE_KEYS)
    numbers = ((key, x) for key, x in facts.items() if isinstance(x, Real) and math.isfinite(as_number(x)))
    return {
        "type": str(given.get("type", "Op")).strip(),
        "group": str(given["group"]).strip() if "group" in given else None,
        "flops": amount("flops", given["flops"]) if "flops" in given else None,
        **op_times(given.get("seconds")),
        **{key: byte_count(key, given.get(key, 0)) for key in SIZES},
        "attributes": {
            key: float(x) for key, x in numbers if isinstance(key, str) and plain_key(key) not in NODE_KEYS
        },
    }


def _unedited_export(digraph: "networkx.DiGraph") -> Parts | None:
    """Edits to nodes, edges or costs must win over the ops that to_networkx attached."""
    ops = [op for _, op in digraph.nodes(data="op")]
    if "tensors" not in digraph.graph or not all(isinstance(op, Op) for op in ops):
        return None
    parts = Parts(digraph.graph.get("name") or "graph", ops, *(digraph.graph[x] for x in Parts._fields[2:]))
    edges = {(source, target): facts for source, target, facts in digraph.edges(data=True)}
    return parts if _as_facts(parts) == (dict(digraph.nodes(data=True)), edges) else None


def to_pyg(graph: Parts, arrays: GraphArrays) -> Any:
    """`x` holds log(1 + bytes) of each op's inputs, outputs and weights; `op_type` indexes `op_types`."""
    import numpy as np
    import torch
    from torch_geometric.data import Data

    types, numbers = np.unique([op.type for op in graph.ops], return_inverse=True)
    sizes = np.stack([arrays.op_input_bytes, arrays.op_output_bytes, arrays.op_weight_bytes], axis=1)
    return Data(
        x=torch.tensor(np.log1p(sizes), dtype=torch.float32),
        edge_index=torch.tensor(arrays.edges, dtype=torch.long),
        op_type=torch.tensor(numbers),
        op_types=types.tolist(),
        op_names=[op.name for op in graph.ops],
    )
