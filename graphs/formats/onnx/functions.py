"""Inlining an ONNX model's own functions, so that their nodes can be costed and placed one by one."""

import onnx
import onnx.inliner

from placement.graphs.formats.onnx.walk import subgraphs
from placement.graphs.support.errors import InputError


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A function that cannot be inlined faithfully stays, and each call of it is one op."""
    if not model.functions or not _spell_out_defaults(model):
        return model
    imported = {opset.domain for opset in model.opset_import}
    for opset in (opset for function in model.functions for opset in function.opset_import):
        if opset.domain not in imported:
            imported.add(opset.domain)
            model.opset_import.append(opset)
    try:
        return onnx.inliner.inline_local_functions(model)
    except onnx.checker.ValidationError as error:
        raise InputError(f"the model's functions are not valid: {error}") from None


def _spell_out_defaults(model: onnx.ModelProto) -> bool:
    """The inliner drops a function's default attributes, so each call must give them.

    False if that cannot be done, because a call passes on an attribute that its own caller may leave unset.
    """
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for nodes, optional in ((model.graph.node, ()), *((f.node, f.attribute) for f in model.functions)):
        inner = [child for node in nodes for body in subgraphs(node) for child in body.node]
        for call in (*nodes, *inner):
            given = {attribute.name: attribute for attribute in call.attribute}
            for default in defaults.get((call.domain, call.op_type, call.overload), ()):
                if default.name not in given:
                    call.attribute.append(default)
                elif given[default.name].ref_attr_name in optional:
                    return False
    return True
