"""What holds of each value of an ONNX graph for every request: its bounds, and what it depends on.

Bounds start from those that a call can check on its inputs. An index lies within its table, a mask is
small, and so, it is assumed, is any other integer. Floats are finite.
"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from placement.graphs.formats.dims import Sizes, ranges_in
from placement.graphs.formats.onnx.bounds import (
    ANY,
    MOVES,
    RESHAPES,
    UNIT,
    ZERO,
    Bounds,
    bounds_of_output,
    hull,
    leaves_the_finite,
    range_of,
)
from placement.graphs.formats.onnx.values import Value, tensor_value
from placement.graphs.formats.onnx.walk import attribute, bodies, dtype_name, is_quantised, reads

INT32 = range_of("int32")
SMALL = Bounds(-(2**22), 2**22)
MASK = Bounds(-255, 255)
CASTS = ("Cast", "CastLike")
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
MEASURES = ("Shape", "Size")
CARRY_A_MASK = {*MOVES, *CASTS, "Add", "Sum"}


class Origin(IntEnum):
    """What a value depends on. It has the highest origin among its inputs."""

    WEIGHTS = 0
    SIZES = 1
    REQUEST = 2
    ASSUMED = 3  # a request's integer that nothing in the graph bounds


class Fact(NamedTuple):
    bounds: Bounds
    origin: Origin
    dtype: str
    may_be_mask: bool = False  # it may hold -inf on purpose, for a softmax

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("int", "uint"))

    @property
    def is_wide_integer(self) -> bool:
        return self.dtype.endswith(("int32", "int64"))

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("float", "bfloat"))

    @property
    def of_request(self) -> bool:
        return self.origin >= Origin.REQUEST


class Facts(dict[str, Fact]):
    """By the values' names, those inside subgraphs too."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        nodes: Sequence[onnx.NodeProto],
        inputs: Sequence[str],
        values: Mapping[str, Value],
        dims: Sizes,
    ) -> None:
        """`nodes` are the graph's in topological order, and `inputs` all that a request may give."""
        super().__init__()
        self._values = dict(values)
        self._has_empty_range = any(low == 0 for low, _ in ranges_in(dims).values())
        self.results: dict[str, Fact] = {}  # as each node gives them, before anything is assumed again
        self.not_finite: set[str] = set()  # values that finite inputs can make NaN or infinite
        self.empty_rows: set[str] = set()  # of softmaxes whose rows a request can mask entirely
        self._add_weights(graph)
        self._constant = self.keys() - inputs
        for node in nodes:
            if self._constant.issuperset(reads(node)):
                self._constant.update(node.output)
        tables = self.table_limits(nodes)
        self.update({name: self._input(name, tables.get(name)) for name in inputs})
        for node in nodes:
            self._add(node)

    def __missing__(self, name: str) -> Fact:
        """Of an input that is left out."""
        return Fact(ANY, Origin.WEIGHTS, "")

    def is_known(self, name: str) -> bool:
        """Whether the reader worked its contents out, as it does for arithmetic on shapes."""
        return name in self._values and self._values[name].data is not None

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """At the top of any ranges. None if it depends on the data."""
        return self._values[name].shape if name in self._values else None

    def may_be_empty(self, name: str) -> bool:
        shape = self.shape_of(name)
        return shape is None or 0 in shape or (self._has_empty_range and self[name].origin > Origin.WEIGHTS)

    def keeps_integers(self, node: onnx.NodeProto) -> bool:
        """Whether it is a cast between int32 and int64."""
        ends = (self._values.get(name) for name in (*node.input[:1], *node.output))
        return node.op_type in CASTS and all(end and end.dtype in ("int32", "int64") for end in ends)

    def table_limits(self, nodes: Sequence[onnx.NodeProto]) -> dict[str, Bounds]:
        """For each value that these nodes use, at most reshaped, as indices into a table: its rows."""
        limits: dict[str, Bounds] = {}
        for node in reversed(nodes):
            name, limit = "", None
            if node.op_type == "Gather" and node.input[0] in self._constant:
                if shape := self._values[node.input[0]].shape:
                    rows = shape[attribute(node, "axis", 0)]
                    name, limit = node.input[1], Bounds(-rows, rows - 1)
            elif node.op_type in RESHAPES or self.keeps_integers(node):
                name, limit = node.input[0], limits.pop(node.output[0], None)
            if limit is not None and name not in self._constant:
                limits[name] = limit.cut_to(limits.get(name, ANY))
        return limits

    def _add_weights(self, graph: onnx.GraphProto) -> None:
        self.update({tensor.name: _stored(tensor) for tensor in graph.initializer})
        for sparse in graph.sparse_initializer:
            self[sparse.values.name] = _stored(sparse.values)._replace(bounds=ANY)

    def _input(self, name: str, table: Bounds | None) -> Fact:
        dtype = self._values[name].dtype
        fact = Fact(range_of(dtype), Origin.REQUEST, dtype)
        if not fact.is_wide_integer:
            return fact._replace(may_be_mask=fact.is_float)
        if table is None and "mask" not in name.lower():
            return _assumed(fact)
        return fact._replace(bounds=fact.bounds.cut_to(table or MASK))

    def _add(self, node: onnx.NodeProto) -> None:
        doubts = len(self.not_finite)
        for body in bodies(node):
            self._add_body(node, body)
        given = [self[name] for name in node.input]
        made = {
            name: self._output(node, position, given) for position, name in enumerate(node.output) if name
        }
        self.results |= made
        for name, fact in made.items():
            # Such a result is computed elsewhere, and is checked when it comes back.
            outgrows = not fact.bounds.within(range_of(fact.dtype).cut_to(INT32))
            self[name] = _assumed(fact) if fact.is_integer and fact.of_request and outgrows else fact
        operands = given[1:] if node.op_type == "Div" else given
        if any(fact.is_float and fact.of_request for fact in operands):
            if leaves_the_finite(node, [fact.bounds for fact in given]):
                self.not_finite.update(made)
            elif node.op_type == "Softmax" and given[0].may_be_mask:
                self.empty_rows.update(made)
        if len(self.not_finite) > doubts:
            self.not_finite.update(made)

    def _add_body(self, node: onnx.NodeProto, body: onnx.GraphProto) -> None:
        self._add_weights(body)
        declared = (*body.input, *body.value_info, *body.output)
        self._values |= {x.name: Value(x.type) for x in declared if x.type.tensor_type.elem_type}
        has_only_counters = not any(self[x].is_integer and self[x].of_request for x in reads(node))
        for value, passed in zip(reversed(body.input), reversed(node.input), strict=False):
            fact = Fact(ANY, Origin.REQUEST, self[passed].dtype)
            if fact.is_integer:
                fact = (
                    Fact(SMALL, Origin.SIZES, fact.dtype)
                    if has_only_counters
                    else fact._replace(bounds=INT32)
                )
            self[value.name] = fact
        if node.op_type == "Loop":
            self[body.input[0].name] = Fact(SMALL, Origin.SIZES, "int64")
        for child in body.node:
            self._add(child)

    def _output(self, node: onnx.NodeProto, position: int, given: Sequence[Fact]) -> Fact:
        kind, value = node.op_type, self._values.get(node.output[position])
        if kind in ("Constant", "ConstantOfShape") and node.attribute and node.attribute[0].HasField("t"):
            origin = Origin.WEIGHTS if kind == "Constant" else min(given[0].origin, Origin.SIZES)
            return _stored(node.attribute[0].t)._replace(origin=origin)
        origin = max((self[name].origin for name in reads(node)), default=Origin.WEIGHTS)
        if kind in MEASURES:
            origin = min(origin, Origin.SIZES)
        elif kind == "Mod" and not given[1].of_request:
            origin = min(origin, Origin.REQUEST)
        fact = Fact(ANY, origin, value.dtype if value else _likely_type(node, given))
        if not fact.is_integer:  # nothing that is assumed reaches further than integers
            is_mask = kind in CARRY_A_MASK and any(each.may_be_mask for each in given)
            fact = Fact(
                range_of(fact.dtype), min(origin, Origin.REQUEST), fact.dtype, fact.is_float and is_mask
            )
        if not (fact.is_integer or fact.is_float):
            return fact
        if value is not None and value.data is not None and not fact.of_request:
            fact = _with_data(fact, value.data)  # at the top of any range
            return fact if origin == Origin.WEIGHTS else fact._replace(bounds=hull(fact.bounds, ZERO))
        if kind in CASTS:
            return _cast(given[0], fact)
        if ends := [body.output[position - len(node.output)].name for body in bodies(node)]:
            bounds = hull(*(self[name].bounds for name in ends))
        elif is_quantised(node):
            bounds = range_of(fact.dtype).cut_to(SMALL) if fact.is_integer else ANY
        else:
            shape = self.shape_of(node.input[0]) if node.input else None
            inputs = [each.bounds for each in given]
            bounds = bounds_of_output(node, position, inputs, shape, fact.is_integer)
        is_some_size = fact.is_integer and not fact.of_request and math.isinf(bounds.size)
        return fact._replace(bounds=bounds.cut_to(SMALL) if is_some_size else bounds)


def _assumed(fact: Fact) -> Fact:
    origin = Origin.ASSUMED if fact.is_wide_integer else Origin.REQUEST
    return Fact(range_of(fact.dtype).cut_to(SMALL), origin, fact.dtype)


def _stored(tensor: onnx.TensorProto) -> Fact:
    """Large weights are not read, unless they are wide integers. Those in another file are taken as small."""
    value = tensor_value(tensor.data_type, tuple(tensor.dims))
    fact = Fact(range_of(value.dtype), Origin.WEIGHTS, value.dtype)
    if uses_external_data(tensor):
        return fact._replace(bounds=fact.bounds.cut_to(SMALL)) if fact.is_integer else fact
    if fact.is_wide_integer or (value.is_small and fact.is_float):
        return _with_data(fact, numpy_helper.to_array(tensor))
    return fact


def _with_data(fact: Fact, data: np.ndarray) -> Fact:
    numbers = data.astype(np.float64)
    if not np.isfinite(numbers).all():
        return fact._replace(bounds=ANY, may_be_mask=True)
    return fact._replace(bounds=Bounds(float(numbers.min()), float(numbers.max())) if data.size else UNIT)


def _cast(given: Fact, made: Fact) -> Fact:
    if made.is_float:  # a request's wide integers keep their bounds only where a call checks them
        return made if given.of_request and given.is_wide_integer else made._replace(bounds=given.bounds)
    if not given.is_float:
        return made._replace(bounds=given.bounds)
    origin = Origin.ASSUMED if given.of_request and not given.bounds.within(SMALL) else made.origin
    return Fact(Bounds(*map(math.trunc, given.bounds.cut_to(SMALL))), origin, made.dtype)


def _likely_type(node: onnx.NodeProto, given: Sequence[Fact]) -> str:
    """Inside a subgraph, whose values the reader does not infer."""
    if node.op_type == "Cast":
        return dtype_name(attribute(node, "to"))
    if node.op_type in (*COMPARISONS, "IsNaN", "IsInf"):
        return "bool"
    if node.op_type in (*MEASURES, "ArgMax", "ArgMin", "NonZero"):
        return "int64"
    return given[node.op_type in ("Where", "CastLike")].dtype if given else ""
