"""The types and shapes of one ONNX node's outputs, from ONNX itself or else from a runtime."""

import contextlib
import importlib.util
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from placement.graphs.formats.onnx.values import Value, array_value, tensor_value, without_symbols
from placement.graphs.formats.onnx.walk import STANDARD_DOMAINS, is_pure, reads, subgraphs
from placement.graphs.support.errors import InputError

OPENVINO_DOMAIN = "org.openvinotoolkit"

Found = list[Value | None]  # for each output that has a name


def header(model: onnx.ModelProto) -> onnx.ModelProto:
    """An empty model of the same dialect. Before IR version 4, weights had to be inputs too."""
    empty = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    empty.functions.extend(model.functions)
    empty.graph.name = model.graph.name or "graph"
    return empty


class Inference:
    """Works one node at a time, so that weights are never copied and repeated layers cost a look-up."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._seen: dict[Any, Found] = {}

    def outputs(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> Found:
        """Raises InputError if the inputs do not suit the node."""
        if node.op_type in ("Shape", "Size") and node.domain in STANDARD_DOMAINS:
            shape = values[node.input[0]].shape
            if shape is not None:
                ends = {attribute.name: attribute.i for attribute in node.attribute}
                sizes = np.array(shape, np.int64)[ends.get("start") : ends.get("end")]
                return [array_value(sizes if node.op_type == "Shape" else np.array(sizes.prod()))]
        if subgraphs(node):
            return self._infer(_taken_branch(node, values), values)
        key = (
            node.domain,
            node.op_type,
            tuple(attribute.SerializeToString() for attribute in node.attribute),
            tuple(values[name].key if name else None for name in node.input),
            tuple(map(bool, node.output)),
        )
        if key not in self._seen:
            self._seen[key] = self._infer(node, values)
        return self._seen[key]

    def _check(self, node: onnx.NodeProto) -> None:
        versions = {opset.domain: opset.version for opset in self._model.opset_import}
        if onnx.defs.has(node.op_type, versions.get(node.domain, 0), node.domain) and not subgraphs(node):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, versions
            onnx.checker.check_node(node, context)

    def _infer(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> Found:
        alone = header(self._model)
        alone.graph.node.append(node)
        for name in reads(node):
            if (data := values[name].data) is None:
                alone.graph.input.add(name=name, type=values[name].type)
            else:
                alone.graph.initializer.append(numpy_helper.from_array(data, name))
        names = [name for name in node.output if name]
        complaint = None
        try:
            self._check(node)
            inferred = onnx.shape_inference.infer_shapes(alone, strict_mode=True).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            inferred, complaint = [], str(error).strip().splitlines()[0].rpartition("Error] ")[2]
        types = {value.name: without_symbols(value.type) for value in inferred}
        found = [types.get(name) for name in names]
        if node.op_type == "Dropout" and len(found) == 2 and (result := found[0]) is not None:
            found[1] = tensor_value(
                (found[1] or result).element, result.dims
            )  # old opsets leave the mask out
        alone.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        if None in found:
            # Runtimes know their own operators, and are at times more lenient than the standard.
            found = _ask_runtimes(alone, suspect=complaint is not None) or found
            if complaint and None in found:
                cause = f"is malformed or does not fit its inputs: {complaint}"
                raise InputError(f"node {node.name!r} ({node.op_type}) {cause}")
        elif not alone.graph.input and is_pure(node) and all(value and value.is_small for value in found):
            found = _evaluate(alone, found)
        return found


def _taken_branch(node: onnx.NodeProto, values: Mapping[str, Value]) -> onnx.NodeProto:
    """Exporters branch on shapes. With the condition known, the other branch must not blur the result."""
    if node.op_type != "If" or (condition := values[node.input[0]].data) is None:
        return node
    taken = helper.get_node_attr_value(node, "then_branch" if condition.all() else "else_branch")
    return helper.make_node("If", node.input, node.output, node.name, then_branch=taken, else_branch=taken)


def _evaluate(alone: onnx.ModelProto, found: Found) -> Found:
    from onnx.reference import ReferenceEvaluator

    if subgraphs(alone.graph.node[0]):  # a loop may be long
        return found
    try:
        with warnings.catch_warnings(action="ignore"):
            results = [np.asarray(result) for result in ReferenceEvaluator(alone).run(None, {})]
    except Exception:  # the reference covers neither every operator nor every opset
        return found
    return [
        Value(value.type, result.astype(value.dtype))
        if value and result.shape == value.shape and value.dtype != "object"
        else value
        for value, result in zip(found, results, strict=True)
    ]


def _ask_runtimes(alone: onnx.ModelProto, suspect: bool) -> Found | None:
    """The node is loaded and never run. OpenVINO can crash on a malformed one, so it sees no suspect."""
    has_onnxruntime = importlib.util.find_spec("onnxruntime") is not None
    with contextlib.suppress(Exception):  # each runtime raises errors of its own for what it lacks
        if has_onnxruntime and alone.graph.node[0].domain != OPENVINO_DOMAIN:
            return _ask_onnxruntime(alone.SerializeToString())
        if not suspect:
            return _ask_openvino(alone.SerializeToString())
    return None


def _ask_onnxruntime(content: bytes) -> Found:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)
    found: Found = []
    for output in session.get_outputs():
        element = re.fullmatch(r"tensor\((\w+)\)", output.type)
        dims = tuple(size if isinstance(size, int) else None for size in output.shape)
        # An empty shape is also how it reports an unknown rank.
        found.append(element and tensor_value(getattr(onnx.TensorProto, element[1].upper()), dims or None))
    return found


def _ask_openvino(content: bytes) -> Found:
    import openvino

    found: Found = []
    for output in openvino.Core().read_model(content).outputs:
        shape = output.partial_shape
        dims = tuple(d.get_length() if d.is_static else None for d in shape) if shape.rank.is_static else None
        found.append(tensor_value(helper.np_dtype_to_tensor_dtype(output.element_type.to_dtype()), dims))
    return found


def openvino_ranks(source: bytes | str) -> dict[str, int]:
    """Of each value of a model, where OpenVINO is installed, converts the model and knows the rank."""
    with contextlib.suppress(Exception):  # its front end raises classes that share no other base
        import openvino

        ports = (port for node in openvino.Core().read_model(source).get_ops() for port in node.outputs())
        ranks = ((port.get_names(), port.partial_shape.rank) for port in ports)
        return {name: rank.get_length() for names, rank in ranks if rank.is_static for name in names}
    return {}
