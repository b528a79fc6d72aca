"""OpenVINO's devices, and stages compiled for them."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import openvino as ov

from placement.envs.executors.entries import device_entry, openvino_checks, stage_entry
from placement.envs.executors.runner.limits import Compiler
from placement.envs.executors.runner.onnxruntime_stage import OnnxRuntimeStage, on_the_cpu
from placement.envs.executors.runner.openvino_stage import load_on_openvino, openvino_core
from placement.envs.executors.runner.stage import CompiledStage
from placement.envs.executors.values import our_errors
from placement.envs.problem.cluster import Device
from placement.graphs.formats.pieces import Piece, onnx_source
from placement.graphs.support.errors import InputError, unknown

core = openvino_core


@cache
def available_targets() -> tuple[str, ...]:
    return tuple(core().available_devices)


def target_of(device: Device) -> str:
    target = (device.target or "CPU").upper()
    known = available_targets()
    if target not in known and f"{target}.0" not in known and re.sub(r"PU\.0$", "PU", target) not in known:
        raise InputError(f"device {device.name!r}: " + unknown("OpenVINO target", device.target, known))
    return "CPU" if target == "CPU.0" else target


def openvino_entry(device: Device) -> dict[str, Any]:
    """The device for the runner. Raises InputError if this machine lacks it or one of its options."""
    target = target_of(device)
    known = core().get_property(target, "SUPPORTED_PROPERTIES")
    for key in device.options:
        if key.upper() not in known and key.upper() != "CACHE_DIR":  # which is the core's
            raise InputError(f"device {device.name!r}: " + unknown("OpenVINO property", key, known))
    options = {key.upper(): value for key, value in device.options.items()}
    return device_entry(device) | {"target": target, "options": options}


def compile_piece(
    model: Callable[[], ov.Model], piece: Piece, device: Device, alone_for: str | None
) -> CompiledStage:
    """`model` converts the piece."""
    entry = stage_entry(piece, alone_for) | openvino_checks(piece)
    with our_errors():
        return load_on_openvino(model, entry, openvino_entry(device), spare_for(piece, device))


def spare_for(piece: Piece, device: Device) -> Compiler | None:
    """What compiles the piece for ONNX Runtime, on the device's cores."""
    if not (piece.serving and piece.folder):
        return None

    def compile_spare() -> CompiledStage:
        with onnx_source(piece) as source:
            return OnnxRuntimeStage(source, stage_entry(piece), on_the_cpu(device_entry(device)))

    return compile_spare
