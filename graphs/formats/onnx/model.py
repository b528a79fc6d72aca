"""The ONNX model behind a graph, and the sub-models cut from it."""

import math
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from placement.graphs.formats.dims import Axes, Sizes, ranges_in
from placement.graphs.formats.onnx.data import copy_of, embed, loadable, move_weights, needs_data_file
from placement.graphs.formats.onnx.facts import Facts
from placement.graphs.formats.onnx.infer import header, openvino_ranks
from placement.graphs.formats.onnx.openvino_hazards import Hazard, find_hazards, worst
from placement.graphs.formats.onnx.openvino_limits import find_limits
from placement.graphs.formats.onnx.shapes import over_ranges, sized
from placement.graphs.formats.onnx.values import Value
from placement.graphs.formats.onnx.walk import (
    STANDARD_DOMAINS,
    is_packed,
    reads,
    rename_values,
    stored_tensors,
)
from placement.graphs.formats.scratch import Scratch
from placement.graphs.support.errors import PlacementError

_MOVING = threading.Lock()


class Reading(NamedTuple):
    """What the reader found out about a model."""

    order: Sequence[str]  # the nodes' distinct names, in topological order
    values: Mapping[str, Value]  # at the top of any ranges
    dims: Sizes
    declared: Axes  # the inputs' shapes in the file
    optional: Sequence[str]  # inputs that have a stored default


class OnnxModel:
    def __init__(
        self, proto: onnx.ModelProto, reading: Reading, folder: Path, parent: "OnnxModel | None" = None
    ) -> None:
        """`folder` holds external weights. Those of a `parent` are already in its scratch folder."""
        self.folder, self.declared = folder, reading.declared
        self._reading, self.values = reading, reading.values
        self._position = {name: index for index, name in enumerate(reading.order)}
        self._scratch: Scratch | None = parent._scratch if parent else None
        self._is_ready = parent is not None
        self.opset = max((x.version for x in proto.opset_import if x.domain in STANDARD_DOMAINS), default=0)
        self._adopt(proto)

    def _adopt(self, proto: onnx.ModelProto) -> None:
        self._proto = proto
        nodes = {node.name: node for node in proto.graph.node}
        self.nodes = [nodes[name] for name in self._position]
        self._maker = {made: index for index, node in enumerate(self.nodes) for made in node.output}
        self._dense = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._sparse = {sparse.values.name: sparse for sparse in proto.graph.sparse_initializer}

    def __reduce__(self) -> tuple:
        """The scratch folder is this process's own, so its weights travel inside the model."""
        proto = self._proto
        if self._scratch is not None:
            proto = copy_of(proto)
            for tensor in filter(uses_external_data, stored_tensors(proto)):
                embed(tensor, self.folder)
        return OnnxModel, (proto, self._reading, self.folder)

    def _get_ready(self) -> None:
        """Move large weights to one file. Pieces then only point to it, and share its pages when loaded."""
        with _MOVING:
            if not self._is_ready and needs_data_file(self._proto):
                scratch = Scratch()
                try:
                    move_weights(self._proto, self.folder, scratch.file)
                except OSError as error:
                    raise PlacementError(f"cannot write the weights to {scratch.file}: {error}") from error
                self._scratch, self.folder = scratch, scratch.folder
                self._adopt(copy_of(self._proto))
            self._is_ready = True

    @cached_property
    def defaults(self) -> dict[str, np.ndarray]:
        """The values of the inputs that a request may leave out."""
        names = self._reading.optional
        return {name: np.array(numpy_helper.to_array(self._dense[name], str(self.folder))) for name in names}

    @cached_property
    def facts(self) -> Facts:
        inputs = [*(value.name for value in self._proto.graph.input), *self._reading.optional]
        return Facts(self._proto.graph, self.nodes, inputs, self.values, self._reading.dims)

    @cached_property
    def hazards(self) -> Mapping[str, Hazard]:
        """The nodes that OpenVINO would get wrong."""
        return find_hazards(self.nodes, (value.name for value in self._proto.graph.output), self.facts)

    def hazards_of(self, ops: Collection[str]) -> dict[str, Hazard]:
        """An op also has those of the arithmetic on shapes that belongs to it."""
        found: dict[str, Hazard] = {}
        passed_on: dict[str, Hazard] = {}
        for node in self.nodes if self.hazards else ():
            if hazard := worst([self.hazards.get(node.name), *map(passed_on.get, reads(node))]):
                if node.name in ops:
                    found[node.name] = hazard
                else:
                    passed_on |= dict.fromkeys(node.output, hazard)
        return found

    def checks(self, piece: onnx.ModelProto, has_fixed_shapes: bool) -> dict[str, Any]:
        """What OpenVINO needs of a piece of this model, as keys of its entry in an export's manifest."""
        nodes = list(piece.graph.node)
        for node in nodes:
            if (hazard := self.hazards.get(node.name)) and not hazard.can_be_checked:
                return {"hazard": f"{node.name!r} ({node.op_type}) cannot run on OpenVINO: {hazard.reason}"}
        limits = find_limits(nodes, (value.name for value in piece.graph.input), self.facts)
        return {
            "limits": {
                name: [None if math.isinf(low) else low, high]
                for name, (low, high) in limits.items()
                if self.facts[name].of_request or not has_fixed_shapes
            }
        }

    def editable(self) -> onnx.ModelProto:
        """A copy with the file's symbolic dimensions. Read `folder` afterwards for its external weights."""
        self._get_ready()
        model = copy_of(self._proto)
        model.graph.ClearField("node")
        model.graph.node.extend(self.nodes)
        model.graph.input.extend(self._declare(name) for name in self._reading.optional)
        return model

    def whole(self, inputs: Sequence[str], outputs: Sequence[str], any_size: bool = False) -> onnx.ModelProto:
        """Every node of the file, shape arithmetic included, so that it can check the pieces."""
        self._get_ready()
        used = dict.fromkeys(name for node in self.nodes for name in reads(node))
        model = self._assemble(self.nodes, [name for name in used if name not in inputs])
        if not (self._reading.dims and (any_size or ranges_in(self._reading.dims))):
            return self._with_ends(model, inputs, outputs)
        declared = {value.name: value for value in self._proto.graph.input} if any_size else {}
        model.graph.input.extend(declared.get(name) or self._declare(name) for name in inputs)
        for name in outputs:
            value = self.values[name]
            rank = None if value.dims is None else [None] * len(value.dims)
            kind = helper.make_tensor_type_proto(value.element, rank) if value.is_tensor else value.type
            model.graph.output.add(name=name, type=kind)
        return model

    def cut(self, ops: Collection[str], inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """The ops, with the constants that they read and the nodes that prepare those."""
        self._get_ready()
        chosen = {self._position[op] for op in ops}
        seen = {*inputs, *(made for index in chosen for made in self.nodes[index].output)}
        wanted = [name for index in sorted(chosen) for name in reads(self.nodes[index])]
        stored = []
        for name in wanted:
            if name in seen:
                continue
            seen.add(name)
            if name not in self._maker or self._is_known_shape(name):
                stored.append(name)
            elif (index := self._maker[name]) not in chosen:
                chosen.add(index)
                wanted += reads(self.nodes[index])
        model = self._assemble([self.nodes[i] for i in sorted(chosen)], stored, measured=True)
        for given in self._with_ends(model, inputs, outputs).graph.input:
            tensor = given.type.tensor_type
            if tensor.elem_type and not tensor.HasField("shape") and given.name in self._ranks:
                given.type.CopyFrom(
                    helper.make_tensor_type_proto(tensor.elem_type, [None] * self._ranks[given.name])
                )
        self._unpack_ends(model.graph)
        return model

    def _unpack_ends(self, piece: onnx.GraphProto) -> None:
        """No runtime passes values of less than a byte through NumPy, so they cross a cut as floats."""
        for end in (*piece.input, *piece.output):
            kind, own = end.type.tensor_type, f"{end.name} (packed)"
            if is_packed(kind.elem_type) and end.name in self._maker:
                for node in piece.node:
                    rename_values(node, lambda name, old=end.name, new=own: new if name == old else name)  # type: ignore[misc]
                if end in piece.input:
                    piece.node.insert(0, helper.make_node("Cast", [end.name], [own], to=kind.elem_type))
                else:
                    piece.node.append(helper.make_node("Cast", [own], [end.name], to=onnx.TensorProto.FLOAT))
                kind.elem_type = onnx.TensorProto.FLOAT

    @cached_property
    def _ranks(self) -> Mapping[str, int]:
        """OpenVINO takes no input without a rank. Where ONNX infers none, as after a Loop, it often does."""
        inputs, outputs = (
            [end.name for end in side] for side in (self._proto.graph.input, self._proto.graph.output)
        )
        with loadable(self.whole(inputs, outputs), self.folder) as source:
            return openvino_ranks(source)

    def _is_known_shape(self, name: str) -> bool:
        kind = self.nodes[self._maker[name]].op_type
        return kind in ("Shape", "Size") and self.values[name].data is not None

    def _assemble(
        self, nodes: Iterable[onnx.NodeProto], stored: Iterable[str], measured: bool = False
    ) -> onnx.ModelProto:
        """With `measured`, the results of Shape nodes are among `stored`."""
        model = header(self._proto)
        graph = model.graph
        graph.node.extend(nodes)
        for name in stored:
            if name in self._dense:
                graph.initializer.add().CopyFrom(self._dense[name])
            elif name in self._sparse:
                graph.sparse_initializer.add().CopyFrom(self._sparse[name])
            elif measured and (shape := self.values[name].data) is not None:
                graph.initializer.append(numpy_helper.from_array(shape, name))
        return model

    def _with_ends(
        self, model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]
    ) -> onnx.ModelProto:
        model.graph.input.extend(map(self._declare, inputs))
        model.graph.output.extend(map(self._declare, outputs))
        return model

    def _declare(self, name: str) -> onnx.ValueInfoProto:
        """With a type that holds throughout the ranges."""
        dims, kind = self._reading.dims, self.values[name].type
        if ranges_in(dims) and name in self.declared:
            fixed = {dim: size for dim, size in dims.items() if isinstance(size, int)}
            kind = sized(helper.make_tensor_type_proto(self.values[name].element, self.declared[name]), fixed)
        elif ranges_in(dims) and name not in self._dense:
            kind = self._ranged_values[name].type
        return onnx.ValueInfoProto(name=name, type=kind)

    @cached_property
    def _ranged_values(self) -> Mapping[str, Value]:
        return over_ranges(self._proto, self.nodes, self.folder, self._reading.dims, self.values)
