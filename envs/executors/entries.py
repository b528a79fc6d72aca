"""Devices and stages as the plain data that the runner takes, and that an export's manifest holds."""

from collections.abc import Sequence
from typing import Any

from placement.envs.executors.cores import mask_of, thread_count
from placement.envs.executors.runner.scheduler import lane_key
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.graphs.formats.pieces import Piece, models_of, openvino_hazards
from placement.graphs.graph import Graph

HETERO, MEMBERS = "HETERO", "placed by HETERO on"
COPIES_AT_ONCE = 4  # of the activations, when an accelerator is tuned for throughput


def lane_of(device: Device) -> int | str:
    return lane_key(device.name, device.cores)


def device_entry(device: Device) -> dict[str, Any]:
    return {
        "backend": device.backend,
        "target": device.target or "CPU",
        "cores": sorted(set(device.cores)),
        "threads": thread_count(device),
        "pin": mask_of(device) is not None,
        "options": dict(device.options),
        "precision": device.precision,
    }


def stage_entry(piece: Piece, alone_for: str | None = None) -> dict[str, Any]:
    ends = {"inputs": piece.inputs, "outputs": piece.outputs}
    return ends | {"precision": piece.precision, "alone_for": alone_for}


def openvino_checks(piece: Piece) -> dict[str, Any]:
    """What its entry must add to run on OpenVINO: a `hazard`, or the `limits` to check at each call."""
    is_onnx = piece.folder is not None
    return piece.source.checks(piece.model, piece.has_fixed_shapes) if is_onnx and piece.serving else {}


def uses_hetero(graph: Graph, cluster: Cluster, plan: Plan) -> bool:
    """HETERO cannot pass a tensor whose size varies. The stages then take turns on our runner instead."""
    stage_of = {op: number for number, stage in enumerate(plan.stages) for op in stage.ops}
    maker = {made: stage_of[op.name] for op in graph.ops for made in op.outputs}
    crossing = (
        x for op in graph.ops for x in op.inputs if maker.get(x, stage_of[op.name]) != stage_of[op.name]
    )
    is_fixed = not graph.source.axes and all(graph.tensors[name].shape is not None for name in crossing)
    if cluster.execution != "sequential" or not is_fixed or len(models_of(graph)) > 1:
        return False
    return all(hazard.can_be_checked for hazard in openvino_hazards(graph).values())


def hetero_device(members: Sequence[Device]) -> Device:
    """It stands for HETERO placing a model itself on these devices, the first by preference."""
    names = tuple(member.name for member in members)
    return Device(f"{HETERO}:{','.join(names)}", backend="openvino", target=HETERO, options={MEMBERS: names})


def tuned_for(graph: Graph, cluster: Cluster, device: Device, objective: str) -> str:
    """What an unsplit model is compiled for. Copies side by side each have their activations and state."""
    if cluster.execution == "sequential" or any(op.state_bytes for op in graph.ops):
        return "latency"
    activations = max(COPIES_AT_ONCE, len(device.cores)) * sum(t.nbytes for t in graph.tensors.values())
    fits = device.memory is None or graph.weight_bytes + activations <= device.memory - device.reserve
    return objective if fits else "latency"
