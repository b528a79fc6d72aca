"""A batch cut into shards: one copy of an ONNX model's ops for each, all reading the same weights."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from placement.graphs.formats.dims import Dims, top_of
from placement.graphs.formats.onnx.graph import from_onnx
from placement.graphs.formats.onnx.walk import reads
from placement.graphs.formats.pieces import models_of
from placement.graphs.graph import Graph
from placement.graphs.rewrites.renaming import renamed
from placement.graphs.rewrites.side_by_side import side_by_side
from placement.graphs.support.errors import InputError

LEAST_OPSET = 10  # before it, Slice takes no computed bounds
TAKE, JOIN = "take/", "join/"
_SHARD_OP = re.compile(r"shard(\d+)/(.*)", re.DOTALL)


def shard_of(op: str) -> tuple[int, str] | None:
    """An op's shard, and its name within it. None for an op that the shards have in common."""
    match = _SHARD_OP.fullmatch(op)
    return (int(match[1]), match[2]) if match else None


def shard_sizes(batch: int, shares: Sequence[int]) -> list[int]:
    return np.diff(batch * np.cumsum([0, *shares]) // sum(shares)).tolist()


def batch_dim(graph: Graph) -> str | None:
    """The symbolic dimension that looks like a batch: it is named so, or else it leads a first input."""
    if graph.source.format != "onnx" or not (sizes := top_of(graph.source.dims)):
        return None
    if not (likely := [name for name in sizes if "batch" in name.lower()]):
        firsts = (next(filter(None, model.source.model.declared.values()), ()) for model in models_of(graph))
        likely = [shape[0] for shape in firsts if shape]
    return max((name for name in likely if sizes.get(name, 0) > 1), key=sizes.__getitem__, default=None)


def shard(graph: Graph, dim: str, shares: Sequence[int]) -> Graph:
    """Cut `dim` in the ratio of `shares`. Inputs and outputs stay as they are.

    Raises InputError unless the graph shows that the rows are independent.
    """
    source = graph.source
    if source.format != "onnx":
        raise InputError(f"only ONNX models can be cut into shards, and {graph.name} is not one")
    batch = top_of(source.dims).get(dim, 0)
    if min(shard_sizes(batch, shares)) < 1:
        raise InputError(f"{graph.name} has no dimension {dim!r} large enough for {len(shares)} shards")
    models = [_shard_model(x, dim, shares) if dim in x.source.dims else x for x in models_of(graph)]
    sharded = side_by_side(models) if len(models) > 1 else models[0]
    rewrites = (*source.rewrites, {"kind": "shards", "dim": dim, "shares": list(shares)})
    sharded.source = replace(
        sharded.source,
        origin=None,
        inputs=source.inputs,
        rewrites=rewrites,
        original=source.original or graph,
    )
    return sharded


def _shard_model(graph: Graph, dim: str, shares: Sequence[int]) -> Graph:
    from placement.graphs.rewrites.rows.analysis import input_axes, output_axes  # it loads SymPy

    source, sizes = graph.source.model, graph.source.dims
    if source.opset < LEAST_OPSET:
        raise InputError(f"shards need ONNX opset {LEAST_OPSET} or later")
    joined = output_axes(source, sizes, dim, graph.outputs)
    model = source.editable()
    _cut(model.graph, shares, input_axes(source, dim), joined)
    return from_onnx(
        model, Dims(defaults=sizes), name=graph.name, origin="", folder=source.folder, parent=source
    )


def _cut(
    body: onnx.GraphProto, shares: Sequence[int], input_axes: dict[str, int], output_axes: dict[str, int]
) -> None:
    varying, common, repeated = set(input_axes), [], []
    for node in body.node:
        if varying.isdisjoint(reads(node)):
            common.append(node)
        else:
            repeated.append(node)
            varying.update(filter(None, node.output))

    nodes = [renamed(node, "", str) for node in common]
    prefixes = [f"shard{number}/" for number in range(len(shares))]
    for prefix, bounds in zip(prefixes, itertools.pairwise(np.cumsum([0, *shares])), strict=True):
        own = {name: prefix + name for name in varying}
        for name, axis in input_axes.items():
            nodes += _take(name, axis, bounds, sum(shares), prefix)
        nodes += [renamed(node, prefix, lambda name, own=own: own.get(name, name)) for node in repeated]  # type: ignore[misc]
    for name, axis in output_axes.items():
        if name not in input_axes:
            parts = [prefix + name for prefix in prefixes]
            nodes.append(helper.make_node("Concat", parts, [name], JOIN + name, axis=axis))
    body.ClearField("node")
    body.ClearField("value_info")
    body.node.extend(nodes)


def _take(name: str, axis: int, bounds: tuple[int, int], total: int, prefix: str) -> list[onnx.NodeProto]:
    """Nodes that slice an input from bounds[0] / total of its size to bounds[1] / total."""
    nodes: list[onnx.NodeProto] = []

    def add(kind: str, *inputs: str, **attributes: onnx.TensorProto) -> str:
        made = f"{prefix}{TAKE}{name}/{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [made], made, **attributes))
        return made

    def constant(value: int) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array([value], np.int64)))

    axes = constant(axis)
    size = add("Gather", add("Shape", name), axes)
    start, end = (add("Div", add("Mul", size, constant(bound)), constant(total)) for bound in bounds)
    return [
        *nodes,
        helper.make_node("Slice", [name, start, end, axes], [prefix + name], prefix + TAKE + name),
    ]
