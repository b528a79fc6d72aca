"""Several ONNX models as one graph, so that one request runs them all. Equal file names are numbered."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from placement.graphs.formats.dims import Axes, Dims
from placement.graphs.formats.onnx.graph import from_onnx
from placement.graphs.formats.onnx.walk import initializers
from placement.graphs.graph import Graph, Source
from placement.graphs.rewrites.model_lists import SEPARATOR, short_names
from placement.graphs.rewrites.renaming import renamed
from placement.graphs.support.errors import InputError, unknown
from placement.graphs.support.files import PathLike


@dataclass(frozen=True)
class SeveralModels:
    """Each stays a model of its own, with its own opset. A piece is always cut from one of them."""

    graphs: tuple[Graph, ...]

    @property
    def declared(self) -> Axes:
        return {name: x for graph in self.graphs for name, x in graph.source.model.declared.items()}

    @property
    def defaults(self) -> dict[str, np.ndarray]:
        return {name: x for graph in self.graphs for name, x in graph.source.model.defaults.items()}


def load_side_by_side(
    models: Sequence[PathLike],
    load: Callable[..., Graph],
    dims: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> Graph:
    """Each model's ops, inputs, outputs and dimensions are called MODEL/NAME.

    A size given under a bare NAME holds for every model that has that dimension.
    """
    specs = [os.fspath(model) for model in models]
    if not specs:
        raise InputError("the list of models is empty")
    parts = {
        name: load(spec, default_dims=_sizes_for(name, defaults) | _sizes_for(name, dims))
        for name, spec in zip(short_names(specs), specs, strict=True)
    }
    for spec, part in zip(specs, parts.values(), strict=True):
        if part.source.format != "onnx":
            raise InputError(
                f"{spec}: only ONNX models can be placed together, and this is {part.source.format}"
            )
    known = [x for name, part in parts.items() for dim in part.source.dims for x in (f"{name}/{dim}", dim)]
    if unused := [dim for dim in dims if dim not in known]:
        raise InputError(unknown("dimension", unused[0], known))
    origins = [str(part.source.origin) for part in parts.values()]
    origin = None if any(SEPARATOR in text for text in origins) else SEPARATOR.join(origins)
    return side_by_side([_with_prefix(part, name) for name, part in parts.items()], origin)


def side_by_side(graphs: Sequence[Graph], origin: str | None = None) -> Graph:
    """Of graphs whose names do not clash."""
    sources = [graph.source for graph in graphs]
    inputs = [graph.tensors[name] for graph in graphs for name in graph.inputs]
    made = (graph.tensors[name] for graph in graphs for op in graph.ops for name in op.outputs)
    return Graph(
        (op for graph in graphs for op in graph.ops),
        [*inputs, *sorted(made, key=lambda tensor: tensor.name)],
        weights=dict(sorted(pair for graph in graphs for pair in graph.weights.items())),
        outputs=[name for graph in graphs for name in graph.outputs],
        name=SEPARATOR.join(graph.name for graph in graphs),
        source=Source(
            "onnx",
            SeveralModels(tuple(graphs)),
            origin,
            {name: size for source in sources for name, size in source.dims.items()},
            notes=tuple(note for source in sources for note in source.notes),
            axes={name: axes for source in sources for name, axes in source.axes.items()},
        ),
    )


def in_one_opset(graph: Graph) -> Graph | None:
    """The graph that plans and profiles up to version 2 were made for, if it is another than this one.

    Their models were all converted to the newest opset among them.
    """
    from onnx.version_converter import ConvertError, convert_version

    graphs = graph.source.model.graphs
    opsets = [each.source.model.opset for each in graphs]

    def converted(part: Graph) -> Graph:
        model = convert_version(part.source.model.editable(), max(opsets))
        model.graph.ClearField("value_info")
        return _read_again(part, model, part.name, part.source.dims)

    try:
        older = [
            part if own == max(opsets) else converted(part) for part, own in zip(graphs, opsets, strict=True)
        ]
    except (RuntimeError, ConvertError):
        return None
    return side_by_side(older) if len(set(opsets)) > 1 else None


def _sizes_for(name: str, sizes: Mapping[str, Any]) -> dict[str, Any]:
    own = {dim.removeprefix(f"{name}/"): size for dim, size in sizes.items() if dim.startswith(f"{name}/")}
    return {**sizes, **own}


def _with_prefix(part: Graph, name: str) -> Graph:
    model, prefix = part.source.model.editable(), f"{name}/"
    body = model.graph
    for value in (*body.input, *body.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.dim_param = prefix + axis.dim_param
    for value in (*body.input, *body.output, *initializers(body)):
        value.name = value.name and prefix + value.name
    nodes = [renamed(node, prefix, prefix.__add__) for node in body.node]
    body.ClearField("node")
    body.ClearField("value_info")
    body.node.extend(nodes)
    return _read_again(part, model, name, {prefix + dim: size for dim, size in part.source.dims.items()})


def _read_again(part: Graph, model: onnx.ModelProto, name: str, sizes: Mapping[str, Any]) -> Graph:
    source = part.source.model
    return from_onnx(model, Dims(sizes), name=name, origin="", folder=source.folder, parent=source)
