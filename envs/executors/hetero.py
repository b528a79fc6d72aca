"""A plan as one OpenVINO HETERO model, with an affinity on every node. Its pieces run one after another."""

from collections.abc import Sequence

from placement.envs.executors.entries import openvino_checks, stage_entry
from placement.envs.executors.openvino_stage import openvino_entry, spare_for
from placement.envs.executors.runner.openvino_stage import (
    PRECISION,
    OpenVinoStage,
    compile_with_affinity,
    openvino_settings,
)
from placement.envs.executors.steps import SubModel
from placement.graphs.formats.pieces import join_openvino, whole


def compile_hetero(steps: Sequence[SubModel]) -> OpenVinoStage:
    graph = steps[0].model
    model, step_of = join_openvino(graph, [step.ops or () for step in steps])
    affinity = {node: steps[number].device.name for node, number in step_of.items()}
    devices = {step.device.name: openvino_entry(step.device) for step in steps}
    piece = whole(graph, serving=True)
    entry = stage_entry(piece) | openvino_checks(piece)
    compiled = compile_with_affinity(model, affinity, devices, entry)
    return OpenVinoStage(compiled, entry, spare_for(piece, steps[0].device))


def precisions_of(steps: Sequence[SubModel]) -> dict[str, str]:
    """A HETERO model does not tell them. Only an NPU is given none."""
    entry = stage_entry(whole(steps[0].model))
    return {
        s.device.name: openvino_settings(entry, openvino_entry(s.device)).get(PRECISION, "f16") for s in steps
    }
