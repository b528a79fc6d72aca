"""An OpenVINO IR model as a graph."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openvino as ov

from placement.graphs.formats.dims import Axes, Dims, Sizes, dim_name, top_of
from placement.graphs.formats.flops import count_flops
from placement.graphs.formats.folding import Node, distinct_names, fold, never_grows
from placement.graphs.formats.openvino.model import IrModel, Port, name_nodes, port_of
from placement.graphs.formats.pieces import openvino_reason, reader
from placement.graphs.graph import Graph, Op, Source, Tensor, check_size
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import naming, read_text

IR_VERSIONS = ("10", "11")
STATEFUL = ("ReadValue", "Assign")
IMPURE = (*STATEFUL, "Multinomial", "RandomUniform")
WITH_BODIES = ("If", "Loop", "TensorIterator")
STRING_BITS = 256  # a guess
_DTYPES = {"boolean": "bool", "string": "object", "bf16": "bfloat16"}
_DTYPES |= {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}


def read_ir(path: str, dims: Dims) -> Graph:
    model = _open(Path(path))
    nodes = name_nodes(model)
    check_size(len(nodes))
    names = _name_tensors(model, nodes)
    declared, original = _declared_shapes(model, names, dims), model.clone()
    top = top_of(dims.used)
    fixed = {
        name: tuple(top[x] if isinstance(x, str) else x for x in shape) for name, shape in declared.items()
    }
    _set_shapes(model, fixed)
    axes = dims.axes(declared)

    results = [names[port_of(result.input_value(0))] for result in model.get_results()]
    found = _describe(nodes, names, results)
    groups = _state_groups([node.op for node in found.nodes], list(found.variables.values()))
    ports = {name: port for port, name in names.items()}
    origin = os.path.abspath(path)
    if axes:
        _set_shapes(model := original.clone(), {**fixed, **axes})
    again = partial(_read_again, origin, dims.used)
    source = IrModel(model, original, declared, ports, found.known_shapes, found.variables.values(), again)
    graph = fold(
        (replace(node, op=replace(node.op, group=groups.get(node.op.name))) for node in found.nodes),
        found.tensors,
        stored=found.stored,
        inputs=[names[port_of(parameter.output(0))] for parameter in model.get_parameters()],
        outputs=list(dict.fromkeys(results)),
        most_bytes=found.most_bytes,
        name=Path(path).stem,
        source=Source("openvino", source, origin, dims.used, axes=axes),
    )
    for name in found.known_shapes.keys() & graph.position.keys():  # it varies within the ranges
        del found.known_shapes[name]
    return graph


@dataclass
class _Contents:
    nodes: list[Node] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    most_bytes: dict[str, int] = field(default_factory=dict)  # of the tensors that the graph bounds
    stored: list[str] = field(default_factory=list)  # the tensors that are weights
    known_shapes: dict[str, np.ndarray] = field(default_factory=dict)  # ShapeOf op -> its result
    variables: dict[str, list[str]] = field(default_factory=dict)  # the ops that read or write each


def _describe(nodes: Sequence[ov.Node], names: Mapping[Port, str], results: Sequence[str]) -> _Contents:
    found = _Contents()
    tensors = found.tensors
    shapes: dict[str, tuple[int, ...]] = {}  # with guesses for the open dimensions
    most: dict[str, float] = {}  # elements
    for node in nodes:
        kind = node.get_type_name()
        if kind == "Result":
            continue
        inputs = tuple(names[port_of(value)] for value in node.input_values())
        outputs = () if kind == "Assign" else tuple(names[port_of(output)] for output in node.outputs())
        for name, output in zip(outputs, node.outputs(), strict=False):
            shapes[name] = _likely_shape(output.partial_shape, [shapes[x] for x in inputs], kind)
            tensors[name] = _tensor(name, output, shapes[name])
            most[name] = min(
                _most_elements(output.partial_shape), most[inputs[0]] if never_grows(kind) else math.inf
            )
            if tensors[name].shape is None and most[name] < math.inf:
                found.most_bytes[name] = _tensor(name, output, (int(most[name]),)).nbytes
        if kind == "Constant" and outputs[0] not in results:
            found.stored += outputs
        elif kind != "Parameter":
            settings = {} if kind in (*WITH_BODIES, "Constant") else _settings(node)
            flops = count_flops(kind, [shapes[x] for x in inputs], [shapes[x] for x in outputs], settings)
            op = Op(node.friendly_name, kind, inputs, outputs, flops=flops)
            if kind in STATEFUL:
                found.variables.setdefault(settings["variable_id"], []).append(op.name)
                op = replace(op, state_bytes=sum(tensors[x].nbytes for x in outputs))
            reads_shape = kind == "ShapeOf" and tensors[inputs[0]].shape is not None
            if reads_shape and outputs[0] not in results:
                found.known_shapes[op.name] = np.array(shapes[inputs[0]], tensors[outputs[0]].dtype)
            found.nodes.append(Node(op, kind not in IMPURE, reads_shape, _body_bytes(node)))
    return found


def _read_again(path: str, dims: Sizes) -> IrModel:
    with naming(path):
        return read_ir(path, Dims(dims, None)).source.model


def _open(path: Path) -> ov.Model:
    text, weights = read_text(path).lstrip(), path.with_suffix(".bin")
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"not valid XML ({error}); is the file cut short?") from None
    if root.tag != "net" or root.get("version") not in IR_VERSIONS:
        raise InputError(f"not OpenVINO IR of version {' or '.join(IR_VERSIONS)}; convert the model again")
    if not weights.is_file() and root.find(".//layer[@type='Const']") is not None:
        raise InputError(f"its weights are in {weights}, which is missing")
    try:
        if path.suffix == ".xml" and path.read_bytes().startswith((b"<?xml", b"<net")):
            return reader().read_model(path)  # this way the weights are mapped, and read only when used
        data = np.fromfile(weights, np.uint8) if weights.is_file() else np.empty(0, np.uint8)
        return reader().read_model(text.encode(), ov.Tensor(data))
    except Exception as error:  # its front end raises classes that share no other base
        raise InputError(f"not a valid OpenVINO IR model: {openvino_reason(error)}") from None


def _name_tensors(model: ov.Model, nodes: Sequence[ov.Node]) -> dict[Port, str]:
    outputs = [output for node in nodes if node.get_type_name() != "Result" for output in node.outputs()]
    public = {port_of(r.input_value(0)): r.output(0).get_names() for r in model.get_results()}
    wishes = []
    for output in outputs:
        node, index = port_of(output)
        known = public.get((node, index)) or output.get_names()
        wishes.append((min(known, default="" if index else node), f"{node}:{index}"))
    names = distinct_names(wishes)
    for output, name in zip(outputs, names, strict=True):
        output.add_names({name})
    return {port_of(output): name for output, name in zip(outputs, names, strict=True)}


def _declared_shapes(model: ov.Model, names: Mapping[Port, str], dims: Dims) -> Axes:
    """IR does not keep the names of dimensions, so each is called INPUT.AXIS."""
    declared = {}
    for parameter in model.get_parameters():
        name, shape = names[port_of(parameter.output(0))], parameter.get_partial_shape()
        if shape.rank.is_dynamic:
            raise InputError(f"the input {name!r} declares no rank; convert the model with an input shape")
        declared[name] = tuple(
            d.get_length() if d.is_static else dim_name(name, i) for i, d in enumerate(shape)
        )
        for axis in (axis for axis, dim in enumerate(shape) if dim.is_dynamic):
            dims.size(name, axis)
    dims.check()
    return declared


def _set_shapes(model: ov.Model, shapes: Mapping[str, Sequence[int | str]]) -> None:
    """`shapes` is in the order of the inputs. A dimension that has a name stays open."""
    for parameter, shape in zip(model.get_parameters(), shapes.values(), strict=True):
        parameter.set_partial_shape(ov.PartialShape([-1 if isinstance(x, str) else x for x in shape]))
    try:
        model.validate_nodes_and_infer_types()  # Model.reshape would add nodes, under names that vary
    except RuntimeError as error:
        raise InputError(f"the model does not fit these dimensions: {openvino_reason(error)}") from None


def _settings(node: ov.Node) -> Mapping:
    try:
        return node.get_attributes()
    except RuntimeError:  # an attribute that has no Python form
        return {}


def _likely_shape(shape: ov.PartialShape, inputs: Sequence[tuple[int, ...]], kind: str) -> tuple[int, ...]:
    """An open dimension takes its upper bound, or what makes the output as large as the largest input."""
    if shape.is_static:
        return tuple(shape.to_shape())
    like = max(inputs, key=math.prod, default=(1,))
    if shape.rank.is_dynamic:
        return like
    fixed = 1 if kind == "NonZero" else math.prod(max(1, d.get_min_length()) for d in shape)
    spare = max(1, math.prod(like) // fixed)
    sizes = []
    for dim in shape:
        size = dim.get_min_length() if dim.is_static else max(1, dim.get_min_length()) * spare
        sizes.append(size if dim.get_max_length() < 0 else min(size, dim.get_max_length()))
        spare = spare if dim.is_static else 1
    return tuple(sizes)


def _most_elements(shape: ov.PartialShape) -> float:
    """OpenVINO keeps an interval for each dimension. One that ends where int32 does is only the type's."""
    tops = [dim.get_max_length() for dim in shape] if shape.rank.is_static else [-1]
    return math.prod(tops) if all(0 <= top < 2**31 - 1 for top in tops) else math.inf


def _tensor(name: str, output: ov.Output, shape: tuple[int, ...]) -> Tensor:
    element = output.element_type
    short = element.to_string()
    plain = short[0] in "fiu" and short[1:] in ("8", "16", "32", "64")
    dtype = element.to_dtype().name if plain else _DTYPES.get(short, short)
    bits = STRING_BITS if short == "string" else element.bitwidth or 32
    return Tensor(
        name, (math.prod(shape) * bits + 7) // 8, shape if output.partial_shape.is_static else None, dtype
    )


def _bodies(node: Any) -> list[ov.Model]:
    if node.get_type_name() == "If":
        return [node.get_then_body(), node.get_else_body()]
    return [node.get_function()] if node.get_type_name() in WITH_BODIES else []


def _body_bytes(node: ov.Node) -> int:
    total, bodies = 0, _bodies(node)
    for body in bodies:
        for inner in body.get_ops():
            total += inner.get_byte_size() if inner.get_type_name() == "Constant" else 0
            bodies += _bodies(inner)
    return total


def _state_groups(ops: Sequence[Op], variables: Sequence[Sequence[str]]) -> dict[str, str]:
    """ReadValue and Assign must share a stage, so every op on a path between them stays with them."""
    if not variables:
        return {}
    import networkx

    makers = {made: op.name for op in ops for made in op.outputs}
    flow = networkx.DiGraph((makers[x], op.name) for op in ops for x in op.inputs if x in makers)
    for members in variables:
        networkx.add_cycle(flow, members)
    loops = (loop for loop in networkx.strongly_connected_components(flow) if len(loop) > 1)
    return {name: leader for loop in loops for leader in [f"state of {min(loop)}"] for name in loop}
