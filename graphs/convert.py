"""Graphs to and from networkx, and to PyTorch Geometric."""

import math
from numbers import Real
from typing import TYPE_CHECKING, Any

from placement.graphs.arrays import GraphArrays
from placement.graphs.ops import Op, Parts, Tensor
from placement.graphs.support.errors import InputError

if TYPE_CHECKING:
    import networkx

OWN_KEYS = ("op", "type", "seconds", "flops", "output_bytes", "weight_bytes", "state_bytes", "group")


def to_networkx(graph: Parts, arrays: GraphArrays) -> "networkx.DiGraph":
    """One node an op. `op` and the graph's attributes keep what a round trip needs."""
    import networkx

    digraph = networkx.DiGraph(
        name=graph.name, tensors=dict(graph.tensors), weights=dict(graph.weights), outputs=graph.outputs
    )
    for op, made, held in zip(graph.ops, arrays.op_output_bytes, arrays.op_weight_bytes, strict=True):
        sizes = {"output_bytes": int(made), "weight_bytes": int(held)}
        digraph.add_node(op.name, op=op, type=op.type, seconds=op.seconds, flops=op.flops, **sizes)
        digraph.nodes[op.name].update(op.attributes)
    digraph.add_edges_from((graph.ops[u].name, graph.ops[v].name) for u, v in arrays.edges.T)
    return digraph


def from_networkx(digraph: "networkx.DiGraph") -> Parts:
    """The inverse of to_networkx, or a graph with one tensor a node.

    Plain nodes may have `type`, `seconds`, `flops`, `output_bytes`, `weight_bytes`, `state_bytes`, `group`.
    Their other numbers become the op's `attributes`.
    """
    if not digraph.is_directed():
        raise InputError("a computation graph must be directed")
    name = digraph.graph.get("name") or "graph"
    if _is_unedited_export(digraph):
        return Parts(
            name,
            [op for _, op in digraph.nodes(data="op")],
            *(digraph.graph[key] for key in Parts._fields[2:]),
        )
    ops, tensors, weights = [], [], {}
    for node, facts in digraph.nodes(data=True):
        label = str(node)
        if facts.get("weight_bytes"):
            weights[label] = int(facts["weight_bytes"])
        tensors.append(Tensor(label, int(facts.get("output_bytes", 0))))
        ops.append(
            Op(
                label,
                facts.get("type", "Op"),
                inputs=tuple(map(str, digraph.predecessors(node))),
                outputs=(label,),
                weights=(label,) if label in weights else (),
                **{key: facts[key] for key in ("seconds", "flops", "state_bytes", "group") if key in facts},
                attributes={
                    key: float(value)
                    for key, value in facts.items()
                    if isinstance(key, str)
                    and key not in OWN_KEYS
                    and isinstance(value, Real)
                    and math.isfinite(value)
                },
            )
        )
    return Parts(name, ops, {tensor.name: tensor for tensor in tensors}, weights, None)


def _is_unedited_export(digraph: "networkx.DiGraph") -> bool:
    """Edits to nodes, edges or costs must win over the ops that to_networkx attached."""
    nodes = digraph.nodes(data=True)
    if "tensors" not in digraph.graph or any("op" not in facts for _, facts in nodes):
        return False
    tensors, weights = digraph.graph["tensors"], digraph.graph["weights"]
    makers = {made: node for node, facts in nodes for made in facts["op"].outputs}

    def unedited(node: str, facts: dict[str, Any]) -> bool:
        op = facts["op"]
        return set(digraph.predecessors(node)) == {makers[x] for x in op.inputs if x in makers} and facts == {
            **op.attributes,
            "op": op,
            "type": op.type,
            "seconds": op.seconds,
            "flops": op.flops,
            "output_bytes": sum(tensors[x].nbytes for x in op.outputs),
            "weight_bytes": sum(weights[x] for x in set(op.weights)),
        }

    return all(facts["op"].name == node and unedited(node, facts) for node, facts in nodes)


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
