"""One OpenVINO HETERO model, placed by a plan or by HETERO itself. Its pieces run one after another."""

from collections.abc import Sequence
from typing import Any

from placement.envs.executors.entries import openvino_checks, stage_entry
from placement.envs.executors.openvino_stage import openvino_entry, spare_for
from placement.envs.executors.runner.openvino_stage import (
    PRECISION,
    OpenVinoStage,
    compile_with_affinity,
    openvino_settings,
)
from placement.envs.executors.steps import SubModel
from placement.envs.problem.cluster import Device
from placement.graphs.formats.pieces import Piece, join_openvino, to_openvino, whole
from placement.graphs.graph import Graph


def compile_hetero(steps: Sequence[SubModel]) -> OpenVinoStage:
    graph = steps[0].model
    model, step_of = join_openvino(graph, [step.ops or () for step in steps])
    affinity = {node: steps[number].device.name for node, number in step_of.items()}
    return _compile(whole(graph, serving=True), model, affinity, [step.device for step in steps])


def compile_unplaced(graph: Graph, devices: Sequence[Device]) -> OpenVinoStage:
    """With no affinities, HETERO gives each node to the first of the devices that supports it."""
    piece = whole(graph, serving=True)
    return _compile(piece, to_openvino(piece), None, devices)


def _compile(
    piece: Piece, model: Any, affinity: dict[str, str] | None, devices: Sequence[Device]
) -> OpenVinoStage:
    entry = stage_entry(piece) | openvino_checks(piece)
    compiled = compile_with_affinity(model, affinity, {x.name: openvino_entry(x) for x in devices}, entry)
    return OpenVinoStage(compiled, entry, spare_for(piece, devices[0]))


def precisions_of(graph: Graph, devices: Sequence[Device]) -> dict[str, str]:
    """A HETERO model does not tell them. Only an NPU is given none."""
    entry = stage_entry(whole(graph))
    return {x.name: openvino_settings(entry, openvino_entry(x)).get(PRECISION, "f16") for x in devices}
