"""The graph of a model that is a Python object, for the shapes of an example call."""

import copy
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from placement.graphs.formats import hub
from placement.graphs.formats.dims import Dims, Sizes
from placement.graphs.formats.traced import sources
from placement.graphs.graph import Graph
from placement.graphs.load import load_graph
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import naming


def trace(
    model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, dims: Sizes | None = None
) -> Graph:
    """The graph of `model(*args, **kwargs)`. An `args` that is not a tuple is the one argument.

    `model` is a JAX function, a PyTorch module or exported program, an `onnx.ModelProto`, an
    `openvino.Model`, or the path of a model file. The example's shapes fix the symbolic dimensions
    that `dims` leaves out.
    """
    args, kwargs = args if type(args) is tuple else (args,), dict(kwargs or {})
    if isinstance(model, str | os.PathLike):
        return _from_file(os.fspath(model), args, kwargs, dims)
    if _is_a(model, "onnx", "ModelProto"):
        from placement.graphs.formats.onnx.graph import from_onnx

        sizes = Dims(dims, _sizes(_onnx_inputs(model), args, kwargs))
        graph = from_onnx(copy.deepcopy(model), sizes, name=model.graph.name or "model", origin="")
        graph.source = replace(graph.source, origin=None)
        return graph
    if _is_a(model, "openvino", "Model"):
        folder = tempfile.mkdtemp(prefix="placement-")  # worker processes can get the model only from a file
        sys.modules["openvino"].save_model(model, path := Path(folder) / "model.xml", compress_to_fp16=False)
        try:
            graph = load_graph(path, dims=dims, default_dims=_sizes(_openvino_inputs(model), args, kwargs))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(graph, shutil.rmtree, folder, ignore_errors=True)
        return graph
    return sources.trace(model, args, kwargs, dims=dims)


def name_inputs(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An ONNX or OpenVINO model takes its inputs by position, by keyword, or as one dictionary.

    A name that is not among `names` is passed on: it may be an optional input, and running refuses any other.
    """
    if len(args) == 1 and isinstance(by_name := args[0], Mapping):
        return name_inputs(names, (), {**by_name, **kwargs})
    if len(args) > len(names):
        raise InputError(f"{len(args)} inputs are given, and the model has only {some(names, 20)}")
    given = dict(zip(names, args, strict=False))
    if wrong := [name for name in kwargs if name in given]:
        raise InputError(f"the inputs {some(wrong)} are given both by position and by name")
    return given | dict(kwargs)


def _is_a(model: Any, library: str, kind: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(library), kind, ()))


def _from_file(path: str, args: tuple[Any, ...], kwargs: dict[str, Any], dims: Sizes | None) -> Graph:
    if not (args or kwargs):
        return load_graph(path, dims=dims)
    if path.startswith(hub.HUB_PREFIX):
        with naming(path):
            path = hub.fetch(path)
    if sources.is_program(path):
        graph = load_graph(path, dims=None if os.path.isfile(path) else dims)
        if graph.source.format == "torch" and os.path.isfile(path):  # it may have symbolic dimensions
            return sources.trace(graph.source.model.retrace[1][0], args, kwargs, graph.name, dims)
        graph.source.model.signature.bind(args, kwargs)
        return graph
    try:
        inputs = _declared_inputs(path)
    except Exception:  # the proper reader says what is wrong with it
        return load_graph(path)
    with naming(path):
        return load_graph(path, dims=dims, default_dims=_sizes(inputs, args, kwargs))


def _declared_inputs(path: str) -> dict[str, list[str]]:
    with open(path, "rb") as file:
        is_xml = b"<net" in file.read(256)
    if is_xml:
        import openvino

        return _openvino_inputs(openvino.Core().read_model(path))
    import onnx

    return _onnx_inputs(onnx.load(path, "protobuf", load_external_data=False))


def _onnx_inputs(model: Any) -> dict[str, list[str]]:
    """Each input, with the names of its dimensions."""
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    return {value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in inputs}


def _openvino_inputs(model: Any) -> dict[str, list[str]]:
    return {min(port.get_names(), default=port.get_node().friendly_name): [] for port in model.inputs}


def _sizes(
    inputs: Mapping[str, Sequence[str]], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, value in name_inputs(list(inputs), args, kwargs).items():
        shape = np.shape(value)
        sizes |= {f"{name}.{axis}": size for axis, size in enumerate(shape)}
        sizes |= {dim: size for dim, size in zip(inputs.get(name, ()), shape, strict=False) if dim}
    return sizes
