"""Loading an export from its manifest.json."""

import importlib.util
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .errors import RefusedError, listed
from .manifest import read_manifest
from .onnxruntime_stage import OnnxRuntimeStage, SharedStage, can_share_session, on_the_cpu
from .openvino_stage import OpenVinoStage, compile_hetero, load_on_openvino, read_openvino
from .routes import ONE_LANE, Choice, Route, Runner
from .stage import CompiledStage, Entry


class ExportedModel(Runner):
    """An export, from its folder."""

    FOLDER = Path()  # an export's script sets its own

    def __init__(
        self,
        folder: str | os.PathLike | None = None,
        *,
        devices: Mapping[str, Entry] | None = None,
        hetero: bool | None = None,
    ) -> None:
        """`devices` changes entries of the manifest, as in {"gpu0": {"target": "GPU.0"}}.

        `hetero` runs an OpenVINO export as one HETERO model, whose parts do not overlap.
        """
        manifest, files = read_manifest(Path(self.FOLDER if folder is None else folder).absolute())
        self.manifest = manifest
        for name, changes in (devices or {}).items():
            if name not in manifest["devices"]:
                raise RefusedError(f"the export has no device {name!r}, only {listed(manifest['devices'])}")
            manifest["devices"][name].update(changes)
        # An NPU compiles only fixed shapes.
        has_npu = any(device["target"].upper().startswith("NPU") for device in manifest["devices"].values())
        choices = _choices(files, manifest, manifest["hetero"] if hetero is None else hetero)
        super().__init__(manifest | {"any_size": False} if has_npu else manifest, choices)


def _choices(folder: Path, manifest: Entry, hetero: bool) -> list[Choice]:
    """A file that takes any size is compiled for the plan's sizes, and once more if others ever come."""
    planned = {name: bounds for name, bounds in manifest.get("dims", {}).items() if bounds[0] == bounds[1]}
    fixed = {name: low for name, (low, _) in planned.items()}

    def route(stages: Sequence[Entry], **changes: Any) -> Route:
        devices = [{**manifest["devices"][stage["device"]], "name": stage["device"]} for stage in stages]
        pairs = zip(stages, devices, strict=True)
        return Route([(partial(_load, folder, manifest, {**s, **changes}, d), d) for s, d in pairs], manifest)

    wholes = {repr(each["stages"]): route(each["stages"], fixed=fixed) for each in manifest["fallbacks"]}
    choices = [
        Choice(wholes[repr(x["stages"])], planned | x["sizes"], x["work"]) for x in manifest["fallbacks"]
    ]
    if hetero:
        return [*choices, Choice(Route([(partial(_load_hetero, folder, manifest), ONE_LANE)], manifest), {})]
    stages = manifest["stages"]
    if not (manifest.get("any_size") and fixed) or manifest["stateful"]:
        return [*choices, Choice(route(stages), {})]
    return [*choices, Choice(route(stages, fixed=fixed), planned), Choice(route(stages), {}, is_spare=True)]


def _load(folder: Path, manifest: Entry, stage: Entry, device: Entry) -> CompiledStage:
    if "same_as" in stage:
        first = manifest["devices"][manifest["stages"][stage["same_as"]]["device"]]
        if can_share_session(first, device):
            return SharedStage(stage)
    path = folder / stage["file"]
    if device["backend"] == "onnxruntime":
        return OnnxRuntimeStage(path, stage, device)
    spare = partial(OnnxRuntimeStage, path, stage, on_the_cpu(device))
    if path.suffix == ".onnx" and device["target"] == "CPU" and not importlib.util.find_spec("openvino"):
        warnings.warn("OpenVINO is missing; ONNX Runtime takes its place, at another speed", stacklevel=1)
        return spare()
    has_spare = path.suffix == ".onnx" and importlib.util.find_spec("onnxruntime")
    return load_on_openvino(
        partial(_read, path, manifest, stage), stage, device, spare if has_spare else None
    )


def _read(path: Path, manifest: Entry, stage: Entry) -> Any:
    model = read_openvino(path)
    if fixed := stage.get("fixed"):
        axes = {i: manifest["inputs"].get(name, {}).get("axes") for i, name in enumerate(stage["inputs"])}
        sizes = {i: [fixed.get(x, -1) if type(x) is str else x for x in axes[i]] for i in axes if axes[i]}
        model.reshape(sizes)
    return model


def _load_hetero(folder: Path, manifest: Entry) -> CompiledStage:
    inputs = [*manifest["inputs"], *manifest.get("optional_inputs", ())]
    stage = {"inputs": inputs, "outputs": manifest["outputs"], **manifest.get("hetero_checks", {})}
    return OpenVinoStage(compile_hetero(folder, manifest["devices"], stage), stage)
