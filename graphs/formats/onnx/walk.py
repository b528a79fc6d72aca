"""Walking ONNX nodes, with their subgraphs, and the tensors stored in them."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx

from placement.graphs.ops import QUANTISED_OPS
from placement.graphs.support.errors import InputError

STANDARD_DOMAINS = ("", "ai.onnx")
STRING_BYTES = 32  # a guess
_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4}
_RANDOM = frozenset(
    ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Its own subgraphs, without theirs."""
    return [body for a in node.attribute for body in ([a.g] if a.HasField("g") else a.graphs)]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """At any depth, outer ones first."""
    found = bodies(node)
    for body in found:
        found += [inner for child in body.node for inner in bodies(child)]
    return found


def reads(node: onnx.NodeProto) -> tuple[str, ...]:
    """Its inputs, and the outer values that its subgraphs read. An empty name is an input left out."""
    names = dict.fromkeys(node.input)
    scopes: list[tuple[onnx.GraphProto, frozenset[str]]] = [(body, frozenset()) for body in bodies(node)]
    for body, outer in scopes:
        local = outer.union(
            (value.name for value in (*body.input, *body.initializer)),
            (sparse.values.name for sparse in body.sparse_initializer),
            (made for child in body.node for made in child.output),
        )
        used = [*(x for child in body.node for x in child.input), *(value.name for value in body.output)]
        names.update(dict.fromkeys(x for x in used if x not in local))
        scopes += [(inner, local) for child in body.node for inner in bodies(child)]
    return tuple(name for name in names if name)


def is_pure(node: onnx.NodeProto) -> bool:
    """Whether constant inputs are known to give a constant result."""
    return all(
        (step.domain in STANDARD_DOMAINS and step.op_type not in _RANDOM) or "Dequantize" in step.op_type
        for step in (node, *(child for body in subgraphs(node) for child in body.node))
    )


def is_quantised(node: onnx.NodeProto) -> bool:
    return any(word in node.op_type for word in QUANTISED_OPS)


def inner_tensors(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    """Those in its attributes and subgraphs."""
    steps = [node]
    for body in subgraphs(node):
        yield from initializers(body)
        steps += body.node
    for step in steps:
        for setting in step.attribute:
            if setting.HasField("t"):
                yield setting.t
            yield from setting.tensors


def initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)


def rename_values(node: onnx.NodeProto, rename: Callable[[str], str]) -> None:
    """In place, and also inside its subgraphs."""
    inner = subgraphs(node)
    for step in (node, *(child for body in inner for child in body.node)):
        for names in (step.input, step.output):
            names[:] = [name and rename(name) for name in names]
    for body in inner:
        for value in (*body.input, *body.output, *body.value_info, *initializers(body)):
            value.name = value.name and rename(value.name)


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from initializers(model.graph)
    for holder in (model.graph, *model.functions):
        for node in holder.node:
            yield from inner_tensors(node)


def dtype_name(element: int) -> str:
    if element not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"a tensor has the unknown element type {element}")
    return onnx.helper.tensor_dtype_to_np_dtype(element).name


def is_packed(element: int) -> bool:
    return onnx.TensorProto.DataType.Name(element) in _PACKED_BITS


def count_bytes(element: int, shape: Iterable[int]) -> int:
    if dtype_name(element) == "object":
        return math.prod(shape) * STRING_BYTES
    bits = _PACKED_BITS.get(onnx.TensorProto.DataType.Name(element))
    return (math.prod(shape) * (bits or 8 * onnx.helper.tensor_dtype_to_np_dtype(element).itemsize) + 7) // 8
