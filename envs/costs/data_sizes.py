"""Tensors whose size depends on the data: finding it by a run, and refusing a guess under a memory limit."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from placement.envs.problem.plan import Plan
from placement.envs.problem.plan_results import DATA_SIZES
from placement.envs.problem.problem import Problem
from placement.graphs.formats import pieces
from placement.graphs.formats.dims import ranges_in
from placement.graphs.graph import Graph
from placement.graphs.ops import GUESS, RUN
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, some

_FAILED = "the model did not run on the example inputs"


def sized_by(graph: Graph, *ways: str) -> dict[str, int]:
    return {name: tensor.nbytes for name, tensor in graph.tensors.items() if tensor.sized_by in ways}


def with_inputs(graph: Graph, inputs: Mapping[str, Any]) -> Graph:
    """A copy with these checked example inputs, and with the sizes that they give where nothing else does."""
    graph = graph.resized({})
    graph.source = replace(graph.source, inputs=inputs)
    if graph.source.format not in pieces.FORMATS or not (names := list(sized_by(graph, GUESS, RUN))):
        return graph
    progress.report("running the model to find its tensors' sizes")
    try:
        return graph.resized(_sizes_in_a_run(graph, names))
    except Exception as error:  # each runtime has its own. Without a memory limit, the guesses will do
        where = ", repeated to the top of the ranges" if ranges_in(graph.source.dims) else ""
        remark = f"{_FAILED}{where}: {pieces.openvino_reason(error)}"
        graph.source = replace(graph.source, notes=(*graph.source.notes, remark))
        return graph


def _sizes_in_a_run(graph: Graph, names: list[str]) -> dict[str, int]:
    from placement.envs.executors.values import example_inputs, flatten

    # Memory is checked at the top of any ranges.
    values = {**graph.source.model.defaults, **example_inputs(graph, sizes={})}
    found: dict[str, Any] = {}
    for model in pieces.models_of(graph):
        if any(name in model.tensors for name in names):
            piece = pieces.cut(model, model.position, also=names, serving=True)
            outputs = _run(piece, {name: values[name] for name in piece.inputs})
            found.update(zip(piece.outputs, outputs, strict=True))
    return {name: sum(array.nbytes for array in flatten({name: found[name]}).values()) for name in names}


def _run(piece: pieces.Piece, values: Mapping[str, Any]) -> list[Any]:
    """On the model's reference runtime."""
    if piece.folder is not None and importlib.util.find_spec("onnxruntime") is not None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        with pieces.onnx_source(piece) as source:
            return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, values)
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = pieces.reader().compile_model(pieces.to_openvino(piece), "CPU", settings)
    return list(compiled(list(values.values())).to_tuple())


def sizes_to_record(graph: Graph) -> dict[str, Any]:
    """For a plan's results. They hold no values of the inputs."""
    sizes = sized_by(graph, RUN)
    return {DATA_SIZES: {"bytes": sizes}} if sizes else {}


def recorded(plan: Plan, key: str) -> Any:
    record = plan.results.get(DATA_SIZES)
    return record.get(key) if isinstance(record, dict) else None


def with_recorded_sizes(graph: Graph, plan: Plan) -> Graph:
    """The graph with the sizes that the plan was made for, in place of its guesses."""
    if not isinstance(sizes := recorded(plan, "bytes"), dict):
        return graph
    if not all(type(size) is int and 0 <= size < 2**62 for size in sizes.values()):
        raise InputError(f"the plan's {DATA_SIZES!r} must be whole numbers of bytes")
    found = {name: sizes[name] for name in sized_by(graph, GUESS) if name in sizes}
    return graph.resized(found) if found else graph


def refuse_guesses(problem: Problem, plan: Plan | None = None) -> None:
    """Raises InputError if the plan, or else any plan, holds a tensor of unknown size in limited memory."""
    graph, cluster = problem.graph, problem.cluster
    limited = np.array([device.memory is not None for device in cluster.devices])
    if not (limited.any() and (guessed := sized_by(graph, GUESS))):
        return
    at_risk = problem.allowed & limited
    if plan is not None:
        devices = plan.devices
        at_risk = np.eye(len(cluster), dtype=bool)[[cluster.index(devices[op]) for op in graph.position]]
        at_risk &= limited
    held = {row: [x for x in (*op.inputs, *op.outputs) if x in guessed] for row, op in enumerate(graph.ops)}
    if not (rows := [row for row, names in held.items() if names and at_risk[row].any()]):
        return
    tensors = dict.fromkeys(name for row in rows for name in held[row])
    names = [cluster.names[device] for device in np.flatnonzero(at_risk[rows].any(axis=0))]
    advice = "give the largest inputs that you will serve with --inputs (in Python, `inputs=` of Problem)"
    if graph.source.format == "torch":
        advice = "bound each such size in the module, as with torch._check(size <= 1000)"
    raise InputError(
        f"the sizes of tensors {some(tensors, 3)} are known only in a run, so they cannot be checked "
        f"against the memory of {some(names)}; "
        + next((note for note in graph.source.notes if note.startswith(_FAILED)), advice)
    )
