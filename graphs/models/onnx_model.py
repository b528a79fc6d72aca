"""The ONNX model behind a graph, and the sub-models cut from it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import numpy_helper

from placement.graphs.models.onnx_infer import header
from placement.graphs.models.onnx_values import Value
from placement.graphs.models.onnx_walk import reads


class OnnxModel:
    def __init__(
        self,
        proto: onnx.ModelProto,
        nodes: Sequence[onnx.NodeProto],
        values: Mapping[str, Value],
        folder: Path,
    ) -> None:
        """`nodes` are in topological order, with distinct names."""
        self.folder = folder
        self._proto, self._nodes, self._values = proto, nodes, values
        self._position = {node.name: index for index, node in enumerate(nodes)}
        self._maker = {made: index for index, node in enumerate(nodes) for made in node.output}
        self._dense = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._sparse = {sparse.values.name: sparse for sparse in proto.graph.sparse_initializer}

    def __reduce__(self) -> tuple:
        """Protobuf would pickle each node and weight a second time."""
        return _restore, (self._proto, list(self._position), self._values, self.folder)

    def whole(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """Every node of the file, shape arithmetic included, so that it can check the pieces."""
        used = dict.fromkeys(name for node in self._nodes for name in reads(node))
        return self._assemble(self._nodes, used, inputs, outputs)

    def cut(self, ops: Collection[str], inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """The ops, with the constants that they read and the nodes that prepare those."""
        chosen = {self._position[op] for op in ops}
        seen = {*inputs, *(made for index in chosen for made in self._nodes[index].output)}
        wanted = [name for index in sorted(chosen) for name in reads(self._nodes[index])]
        stored = []
        for name in wanted:
            if name in seen:
                continue
            seen.add(name)
            if name not in self._maker or self._is_known_shape(name):
                stored.append(name)
            elif (index := self._maker[name]) not in chosen:
                chosen.add(index)
                wanted += reads(self._nodes[index])
        return self._assemble(
            [self._nodes[i] for i in sorted(chosen)], stored, inputs, outputs, measured=True
        )

    def _is_known_shape(self, name: str) -> bool:
        kind = self._nodes[self._maker[name]].op_type
        return kind in ("Shape", "Size") and self._values[name].data is not None

    def _assemble(
        self,
        nodes: Iterable[onnx.NodeProto],
        stored: Iterable[str],
        inputs: Sequence[str],
        outputs: Sequence[str],
        measured: bool = False,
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
            elif measured:
                graph.initializer.append(numpy_helper.from_array(self._values[name].data, name))
        for side, names in ((graph.input, inputs), (graph.output, outputs)):
            side.extend(onnx.ValueInfoProto(name=name, type=self._values[name].type) for name in names)
        return model


def _restore(
    proto: onnx.ModelProto, order: list[str], values: Mapping[str, Value], folder: Path
) -> OnnxModel:
    nodes = {node.name: node for node in proto.graph.node}
    return OnnxModel(proto, [nodes[name] for name in order], values, folder)
