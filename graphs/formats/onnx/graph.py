"""An ONNX model as a graph."""

import graphlib
import math
import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from placement.graphs.formats.dims import Axes, Dims, dim_name, top_of
from placement.graphs.formats.flops import count_flops
from placement.graphs.formats.folding import Node, distinct_names, fold
from placement.graphs.formats.onnx.functions import inline_functions
from placement.graphs.formats.onnx.model import OnnxModel, Reading
from placement.graphs.formats.onnx.shapes import Shapes
from placement.graphs.formats.onnx.sizes import most_elements
from placement.graphs.formats.onnx.walk import STANDARD_DOMAINS, count_bytes, inner_tensors, is_pure, reads
from placement.graphs.graph import Graph, Op, Source, check_size
from placement.graphs.support.errors import InputError, some

NOT_ONNX = "not an ONNX model or another known format, or cut short"
MAX_OPTIONAL_INPUTS = 8  # a file with more lists its weights as inputs, as old exporters did
MAX_DEFAULT_VALUES = 1024


def read_onnx(path: str, dims: Dims) -> Graph:
    if os.path.getsize(path) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError("not an ONNX model, which is at most 2 GiB; give the model and not its weights")
    try:
        model = onnx.ModelProto.FromString(Path(path).read_bytes())
    except DecodeError:
        raise InputError(NOT_ONNX) from None
    if not (model.HasField("graph") and model.opset_import):
        raise InputError(NOT_ONNX)
    place = Path(path).absolute()
    try:
        return from_onnx(model, dims, name=place.stem, origin=str(place), folder=place.parent)
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError, DecodeError) as error:
        # Protobuf accepts any field values, so damage shows only where one is used.
        raise InputError(f"the ONNX model is damaged ({type(error).__name__}: {error})") from error


def from_onnx(
    model: onnx.ModelProto,
    dims: Dims,
    *,
    name: str,
    origin: str,
    folder: Path = Path(),
    parent: OnnxModel | None = None,
) -> Graph:
    """The model becomes the graph's own, and is tidied in place. `folder` holds its external weights.

    With a `parent`, the model is an edit of that one's `editable()`, and goes on using its weights' file.
    """
    model = inline_functions(model)
    graph = model.graph
    check_size(len(graph.node))
    stored = [*(t.name for t in graph.initializer), *(s.values.name for s in graph.sparse_initializer)]
    optional = _optional_inputs(model)
    declared = _name_dimensions(graph, set(stored), dims)
    inputs, outputs = [value.name for value in graph.input], [value.name for value in graph.output]
    stored = _give_stored_outputs_nodes(graph, stored)
    _name_nodes(graph)
    nodes = _sorted_nodes(graph, {*inputs, *stored})
    shapes = Shapes(model, folder, top_of(dims.used), optional)
    for node in nodes:
        shapes.add(node)
    if not all(isinstance(text, str) for text in (*shapes.certain, *(n.name + n.op_type for n in nodes))):
        raise InputError("the ONNX model is damaged: a name is not UTF-8 text")
    reading = Reading([node.name for node in nodes], shapes.certain, dims.used, declared, optional)
    counts = most_elements(model, nodes, shapes.certain, folder)
    tensors = {x: shapes.certain[x] for x in counts if shapes.certain[x].is_tensor}
    return fold(
        (_describe(node, shapes) for node in nodes),
        {value: shapes.tensor(value) for value in shapes.certain},
        stored=stored,
        inputs=inputs,
        outputs=list(dict.fromkeys(outputs)),
        most_bytes={x: count_bytes(value.element, (counts[x],)) for x, value in tensors.items()},
        name=name,
        source=Source(
            "onnx", OnnxModel(model, reading, folder, parent), origin, dims.used, axes=dims.axes(declared)
        ),
    )


def _optional_inputs(model: onnx.ModelProto) -> list[str]:
    """Inputs that have a stored default. A weight must stay a constant, or runtimes could not fuse its op."""
    graph = model.graph
    names = {value.name for value in graph.input} - {value.name for value in graph.output}
    listed = [tensor for tensor in graph.initializer if tensor.name in names]
    if model.ir_version < 4 or len(listed) > MAX_OPTIONAL_INPUTS:
        return []
    if len(listed) == len(graph.initializer):  # perhaps only by habit; a list of integers is then a shape
        limits = {onnx.TensorProto.INT64: 1}
        listed = [t for t in listed if math.prod(t.dims) <= limits.get(t.data_type, MAX_DEFAULT_VALUES)]
    return [tensor.name for tensor in listed]


def _name_dimensions(graph: onnx.GraphProto, stored: set[str], dims: Dims) -> Axes:
    """Leave only the inputs that are needed, with a name on each open dimension, and return their shapes."""
    inputs = [value for value in graph.input if value.name not in stored]
    graph.ClearField("input")
    graph.input.extend(inputs)
    for value in graph.input:
        tensor = value.type.tensor_type
        if value.type.WhichOneof("value") is None or (tensor.elem_type and not tensor.HasField("shape")):
            raise InputError(f"the input {value.name!r} declares no shape; export the model with one")
        for axis, dim in enumerate(tensor.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.dim_param = dim_name(value.name, axis, dim.dim_param)
                dims.size(value.name, axis, dim.dim_param)
    dims.check()
    return {
        value.name: tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in graph.input
        if value.type.HasField("tensor_type")
    }


def _give_stored_outputs_nodes(graph: onnx.GraphProto, stored: list[str]) -> list[str]:
    """Some stage must return an output that is a weight. Returns the weights' names after the change."""
    outputs = {value.name for value in graph.output}
    renamed = {name: f"{name} (stored)" for name in stored if name in outputs}
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        if tensor.name in renamed:
            graph.node.add(op_type="Identity", input=[renamed[tensor.name]], output=[tensor.name])
            tensor.name = renamed[tensor.name]
    return [renamed.get(name, name) for name in stored]


def _name_nodes(graph: onnx.GraphProto) -> None:
    """A missing or repeated name is made from the node's output, so the file's order plays no part."""
    wishes = [
        (node.name, f"{node.name or node.op_type}_{next(filter(None, node.output), '')}")
        for node in graph.node
    ]
    for node, name in zip(graph.node, distinct_names(wishes), strict=True):
        node.name = name


def _sorted_nodes(graph: onnx.GraphProto, given: set[str]) -> list[onnx.NodeProto]:
    nodes = {node.name: node for node in graph.node if any(node.output)}
    makers: dict[str, str] = {}
    for node in nodes.values():
        for made in filter(None, node.output):
            if made in makers or made in given:
                raise InputError(f"node {node.name!r} makes {made!r}, which the model already has")
            makers[made] = node.name
    if missing := [value.name for value in graph.output if not (value.name in makers or value.name in given)]:
        raise InputError(f"nothing makes the outputs {some(missing)}")
    parents = {}
    for name, node in nodes.items():
        read = [value for value in reads(node) if value not in given]
        if missing := [value for value in read if value not in makers]:
            raise InputError(f"node {name!r} reads {some(missing)}, which nothing makes")
        parents[name] = [makers[value] for value in read]
    position = {name: index for index, name in enumerate(nodes)}
    if all(position[parent] < position[name] for name in nodes for parent in parents[name]):
        return list(nodes.values())
    try:
        return [nodes[name] for name in graphlib.TopologicalSorter(parents).static_order()]
    except graphlib.CycleError as error:
        raise InputError(f"the graph has a cycle through the ops {some(error.args[1][1:], 10)}") from None


def _describe(node: onnx.NodeProto, shapes: Shapes) -> Node:
    standard = node.domain in STANDARD_DOMAINS
    flops = None
    if standard or (node.domain == "com.microsoft" and node.op_type != "Attention"):  # theirs differs
        inputs, outputs = (
            [(shapes.likely[name].shape or ()) if name else () for name in side]
            for side in (node.input, node.output)
        )
        settings = {a.name: a.i or a.s or tuple(a.ints) for a in node.attribute}
        flops = count_flops(node.op_type, inputs, outputs, settings)
    made = tuple(filter(None, node.output))
    measures = standard and node.op_type in ("Shape", "Size")
    return Node(
        Op(node.name, node.op_type, reads(node), made, flops=flops),
        pure=is_pure(node),
        reads_shape=measures and shapes.certain[node.input[0]].shape is not None,
        body_bytes=sum(count_bytes(tensor.data_type, tensor.dims) for tensor in inner_tensors(node)),
    )
