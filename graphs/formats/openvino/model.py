"""The OpenVINO model behind a graph, the sub-models cut from it, and pieces joined up again."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as opset

from placement.graphs.formats.dims import Axes
from placement.graphs.formats.folding import MAX_RANK, distinct_names
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError, some

Port = tuple[str, int]  # a node's friendly name, and the number of one of its outputs
SHAPE_ARITHMETIC = {"Squeeze", "Unsqueeze", "Reshape", "Range", "Gather", "Concat", "Slice", "StridedSlice"}
SHAPE_ARITHMETIC |= {"Add", "Subtract", "Multiply", "Divide", "Convert", "Broadcast", "ReduceProd"}


def name_nodes(model: ov.Model) -> list[ov.Node]:
    """Give the nodes distinct friendly names, and return them in topological order."""
    nodes = model.get_ordered_ops()
    # Inputs and results often repeat an op's name, and must not cost that op its own.
    edges = [node.get_type_name() in ("Parameter", "Result") for node in nodes]
    inner = {node.friendly_name for node, edge in zip(nodes, edges, strict=True) if not edge}
    wishes = [
        ("" if edge and node.friendly_name in inner else node.friendly_name, f"{node.friendly_name}_{kind}")
        for node, edge, kind in zip(nodes, edges, (node.get_type_name() for node in nodes), strict=True)
    ]
    for node, name in zip(nodes, distinct_names(wishes), strict=True):
        node.friendly_name = name
    return nodes


def port_of(output: ov.Output) -> Port:
    return output.get_node().friendly_name, output.get_index()


def _redirect(old: ov.Output, new: ov.Output) -> None:
    for target in old.get_target_inputs():
        target.replace_source_output(new)


def _parameter(name: str, shape: Any, element: Any) -> Any:
    parameter = opset.parameter(shape, element, name=f"{name} (input)")
    parameter.output(0).set_names({name})
    return parameter


def _result(name: str, output: ov.Output) -> Any:
    return opset.result(output, name=f"{name} (output)")


class IrModel:
    folder = None
    defaults: Mapping[str, np.ndarray] = MappingProxyType({})  # IR has no optional inputs

    def __init__(
        self,
        model: ov.Model,
        original: ov.Model,
        declared: Axes,
        ports: Mapping[str, Port],
        known_shapes: Mapping[str, np.ndarray],
        variables: Iterable[Sequence[str]],
        read_again: Callable[[], "IrModel"],
    ) -> None:
        """`model` has the given sizes, and `original` the `declared` ones of the file.

        `known_shapes` has the results of ShapeOf nodes, and `variables` the ops on each piece of state.
        """
        self._original, self.declared = original, declared
        self._model, self._ports, self._known_shapes = model, ports, known_shapes
        self._variables, self._read_again = list(variables), read_again

    def __reduce__(self) -> tuple:
        """OpenVINO's objects cannot be pickled, so another process reads the file again."""
        return self._read_again, ()

    def _clone(self, any_size: bool = False) -> tuple[ov.Model, dict[str, ov.Node]]:
        """Weights are shared with the original."""
        model = (self._original if any_size else self._model).clone()
        return model, {node.friendly_name: node for node in model.get_ops()}

    def _output(self, nodes: Mapping[str, ov.Node], tensor: str) -> ov.Output:
        node, index = self._ports[tensor]
        return nodes[node].output(index)

    def whole(self, inputs: Sequence[str], outputs: Sequence[str], any_size: bool = False) -> ov.Model:
        model, nodes = self._clone(any_size)
        if len(model.outputs) == len(outputs):
            return model
        results = [_result(name, self._output(nodes, name)) for name in outputs]  # each tensor once
        return ov.Model(results, model.get_sinks(), model.get_parameters(), model.friendly_name).clone()

    def cut(self, ops: Collection[str], inputs: Sequence[str], outputs: Sequence[str]) -> ov.Model:
        inside = set(ops)
        for members in self._variables:
            if 0 < len(inside.intersection(members)) < len(members):
                raise InputError(f"the ops {some(members)} share state, so they must be in one stage")
        model, nodes = self._clone()
        for name, shape in self._known_shapes.items():
            _redirect(nodes[name].output(0), opset.constant(shape, name=name).output(0))
        parameters = []
        for name in inputs:
            output = self._output(nodes, name)
            parameters.append(_parameter(name, output.partial_shape, output.element_type))
            _redirect(output, parameters[-1].output(0))
        results = [_result(name, self._output(nodes, name)) for name in outputs]
        sinks = [sink for sink in model.get_sinks() if sink.friendly_name in inside]
        # The second clone drops the readers that are outside the piece.
        return ov.Model(results, sinks, parameters, model.friendly_name).clone()


def _fold_shapes(model: ov.Model) -> None:
    """HETERO may cut through arithmetic on shapes, as for a reduction's axes, and then loses the ranks."""
    for node in model.get_ordered_ops():
        if node.get_type_name() in ("Constant", "Parameter", "Result") or node.get_output_size() != 1:
            continue
        output, read = node.output(0), [value.get_node() for value in node.input_values()]
        shape, element = output.partial_shape, output.element_type
        if not (shape.is_static and element.is_integral_number() and np.prod(shape.to_shape()) <= MAX_RANK):
            continue
        if node.get_type_name() == "ShapeOf" and node.get_input_partial_shape(0).is_static:
            result = ov.Tensor(np.array(node.get_input_partial_shape(0).to_shape(), element.to_dtype()))
        elif node.get_type_name() in SHAPE_ARITHMETIC and all(x.get_type_name() == "Constant" for x in read):
            result = ov.Tensor(element, shape.to_shape())
            if not node.evaluate([result], [ov.Tensor(np.array(x.data)) for x in read]):
                continue
        else:
            continue
        _redirect(output, opset.constant(np.array(result.data), name=node.friendly_name).output(0))


def join(
    graph: Graph, pieces: Iterable[tuple[ov.Model, Sequence[str], Sequence[str]]]
) -> tuple[ov.Model, dict[str, int]]:
    """One model from (model, inputs, outputs) in plan order, and the piece that each node came from."""
    values: dict[str, ov.Output] = {}
    parameters, sinks, members = {}, [], []
    for number, (model, inputs, outputs) in enumerate(pieces):
        _fold_shapes(model)
        members += [(node, number) for node in model.get_ops() if node.get_type_name() != "Result"]
        for name, parameter in zip(inputs, model.get_parameters(), strict=True):
            if name in values:
                _redirect(parameter.output(0), values[name])
            else:
                parameters[name], values[name] = parameter, parameter.output(0)
        values |= {name: r.input_value(0) for name, r in zip(outputs, model.get_results(), strict=True)}
        sinks += model.get_sinks()
    for name in graph.inputs:
        if name not in parameters:
            tensor = graph.tensors[name]
            shape = [-1 if isinstance(x, str) else x for x in graph.source.axes.get(name, tensor.shape or ())]
            parameters[name] = _parameter(name, shape, np.dtype(tensor.dtype))
            values[name] = parameters[name].output(0)
    defaults = graph.source.model.defaults
    for name in defaults.keys() - parameters.keys():
        parameters[name] = _parameter(name, list(defaults[name].shape), defaults[name].dtype)
    for name in graph.outputs:
        values[name].add_names({name})
    results = [_result(name, values[name]) for name in graph.outputs]
    joined = ov.Model(results, sinks, [parameters[name] for name in (*graph.inputs, *defaults)], graph.name)
    piece_of = {node.get_instance_id(): number for node, number in members}
    stages: dict[str, int] = {}
    for node in name_nodes(joined):
        source = stages[port_of(node.input_value(0))[0]] if node.get_type_name() == "Result" else 0
        stages[node.friendly_name] = piece_of.get(node.get_instance_id(), source)
    return joined.clone(), stages
