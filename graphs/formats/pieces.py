"""Runnable pieces of an ONNX or OpenVINO model."""

import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement.graphs.graph import Graph, Op
from placement.graphs.support.errors import InputError, PlacementError

if TYPE_CHECKING:
    import openvino

    from placement.graphs.formats.onnx.openvino_hazards import Hazard

FORMATS = ("onnx", "openvino")
CASTS = ("Cast", "Convert")


@dataclass(frozen=True, eq=False)
class Piece:
    """A sub-model. `inputs` and `outputs` are the graph's tensors, in the order of the sub-model's own."""

    model: Any  # an onnx.ModelProto or an openvino.Model
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    source: Any = None  # the model that it was cut from, which keeps its weights' file
    precision: str = "f32"  # of its arithmetic
    serving: bool = False  # it will meet requests, and not only made-up inputs
    has_fixed_shapes: bool = True

    @property
    def folder(self) -> Path | None:
        """Where an ONNX model's external weights are. None for OpenVINO IR."""
        return None if self.source is None else self.source.folder


def _source(graph: Graph) -> Any:
    if graph.source.format not in FORMATS:
        raise InputError(f"{graph.name} is a {graph.source.format} graph; this needs ONNX or OpenVINO IR")
    return graph.source.model


def models_of(graph: Graph) -> Sequence[Graph]:
    """The graph of each of several models, or else only this one."""
    return getattr(graph.source.model, "graphs", (graph,))


def by_model(graph: Graph, ops: Iterable[str]) -> list[tuple[Graph, list[str]]]:
    """The ops of each model that has some of them."""
    names = list(ops)
    parts = ((model, [op for op in names if op in model.position]) for model in models_of(graph))
    return [(model, own) for model, own in parts if own]


def openvino_hazards(graph: Graph) -> dict[str, "Hazard"]:
    """The ops that OpenVINO would get wrong. An IR model means whatever OpenVINO computes."""
    models = models_of(graph) if graph.source.format == "onnx" and graph.source.model else ()
    return {op: x for model in models for op, x in model.source.model.hazards_of(model.position).items()}


def _precision(graph: Graph, ops: Iterable[Op]) -> str:
    """Casts do not count, since an f16 model often takes and gives f32."""
    read = {graph.tensors[name].dtype for op in ops if op.type not in CASTS for name in op.inputs}
    return "f16" if "float16" in read and read.isdisjoint(("float32", "float64")) else "f32"


def whole(graph: Graph, *, serving: bool = False, any_size: bool = False) -> Piece:
    """The uncut model, for the graph's sizes and ranges or, with `any_size`, as the file declares it.

    For `serving`, an input that has a default is an input; otherwise it is a constant.
    """
    source = _source(graph)
    inputs = (*graph.inputs, *(source.defaults if serving else ()))
    model, is_fixed = source.whole(inputs, graph.outputs, any_size), not (any_size or graph.source.axes)
    return Piece(model, inputs, graph.outputs, source, _precision(graph, graph.ops), serving, is_fixed)


def cut(graph: Graph, ops: Iterable[str], also: Iterable[str] = (), *, serving: bool = False) -> Piece:
    """The named ops, which are of one model, with their weights.

    It returns the tensors that other ops read, model outputs, those in `also`, and the results of ops that
    nothing reads: such an op is costed, so it runs.
    """
    ((graph, ops),) = by_model(graph, ops)
    source, arrays = _source(graph), graph.arrays
    members = sorted({graph.position[op] for op in ops})
    inside, wanted = set(members), {*graph.outputs, *also}
    made = {name for position in members for name in graph.ops[position].outputs}
    inputs = tuple(
        dict.fromkeys(x for position in members for x in graph.ops[position].inputs if x not in made)
    )
    if serving:
        used = {weight for position in members for weight in graph.ops[position].weights}
        inputs += tuple(name for name in source.defaults if name in used)
    outputs: list[str] = []
    for position in members:
        op = graph.ops[position]
        numbers = arrays.outputs[arrays.output_ptr[position] : arrays.output_ptr[position + 1]]
        readers = [arrays.readers[arrays.reader_ptr[t] : arrays.reader_ptr[t + 1]].tolist() for t in numbers]
        kept = [
            name
            for name, its_readers in zip(op.outputs, readers, strict=True)
            if name in wanted or not inside.issuperset(its_readers)
        ]
        outputs += kept if kept or any(readers) else op.outputs[:1]
    chosen = [graph.ops[position] for position in members]
    model, is_fixed = source.cut([op.name for op in chosen], inputs, outputs), not graph.source.axes
    return Piece(model, inputs, tuple(outputs), source, _precision(graph, chosen), serving, is_fixed)


def onnx_source(piece: Piece) -> AbstractContextManager[bytes | str]:
    """What ONNX Runtime loads: bytes, or a path that lasts as long as the context."""
    if piece.folder is None:
        raise InputError("an OpenVINO IR model cannot run on ONNX Runtime; give the ONNX file")
    from placement.graphs.formats.onnx.data import loadable

    return loadable(piece.model, piece.folder)


@cache
def reader() -> "openvino.Core":
    import openvino

    return openvino.Core()


def openvino_reason(error: Exception) -> str:
    """OpenVINO's message without the source locations that wrap it."""
    lines = [line.strip(" -") for line in str(error).splitlines()]
    kept = [line for line in lines if line and not re.match(r"Exception from |Check '.*' failed at ", line)]
    return " ".join(kept)[:400] or str(error).strip()[:400]


def to_openvino(piece: Piece) -> "openvino.Model":
    """A new model, whose nodes have distinct names and whose tensors keep the graph's names."""
    if piece.folder is None:
        return piece.model.clone()
    from placement.graphs.formats.openvino.model import name_nodes

    with onnx_source(piece) as source:
        try:
            model = reader().read_model(source)
        except Exception as error:  # its front end raises classes that share no other base
            raise PlacementError(f"OpenVINO cannot convert the model: {openvino_reason(error)}") from error
    if (len(model.inputs), len(model.outputs)) != (len(piece.inputs), len(piece.outputs)):
        raise PlacementError("OpenVINO cannot convert the model: it changes the inputs or outputs")
    name_nodes(model)
    return model


def node_owners(graph: Graph, model: "openvino.Model") -> dict[str, str]:
    """The op behind each node of a result of `to_openvino`, by friendly name.

    One op may become several nodes. Those with no tensor of the graph, weights among them, go to a reader.
    """
    makers = {made: position for position, op in enumerate(graph.ops) for made in op.outputs}
    owners: dict[str, int] = {}
    nodes = model.get_ordered_ops()
    for node in reversed(nodes):
        name = node.friendly_name
        own = [makers[x] for output in node.outputs() for x in output.get_names() if x in makers]
        if graph.source.format == "openvino" and name in graph.position:
            own = [graph.position[name]]
        if own and node.get_type_name() not in ("Parameter", "Result"):
            owners[name] = min(own)
        for value in node.input_values() if name in owners else ():
            parent = value.get_node().friendly_name
            owners[parent] = min(owners[name], owners.get(parent, len(graph)))
    for node in nodes:  # results follow their producers, and unused inputs go anywhere
        if node.friendly_name not in owners:
            parents = (owners[value.get_node().friendly_name] for value in node.input_values())
            owners[node.friendly_name] = max(parents, default=0)
    return {name: graph.ops[position].name for name, position in owners.items()}


def join_openvino(graph: Graph, stages: Sequence[Sequence[str]]) -> tuple["openvino.Model", dict[str, int]]:
    """The whole model, and the stage of each of its nodes by friendly name, as HETERO needs.

    It is joined from the stages' pieces, so each stage has its own copy of a shared weight.
    """
    from placement.graphs.formats.openvino.model import join

    pieces = (cut(model, own, serving=True) for ops in stages for model, own in by_model(graph, ops))
    numbers = [number for number, ops in enumerate(stages) for _ in by_model(graph, ops)]
    model, piece_of = join(graph, ((to_openvino(piece), piece.inputs, piece.outputs) for piece in pieces))
    return model, {node: numbers[piece] for node, piece in piece_of.items()}
