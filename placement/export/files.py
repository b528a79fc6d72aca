"""The files of an ONNX or OpenVINO export."""

import hashlib
import json
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from placement.envs.executors import runner
from placement.envs.executors.backends import installed_backends, unsplit_plan
from placement.envs.executors.cores import physical_cores
from placement.envs.executors.entries import device_entry, openvino_checks, stage_entry, uses_hetero
from placement.envs.executors.runner.errors import RefusedError
from placement.envs.executors.runner.exported import ExportedModel
from placement.envs.executors.runner.manifest import VERSION
from placement.envs.executors.runner.openvino_stage import new_openvino_core, read_openvino
from placement.envs.executors.steps import SubModel, steps_of
from placement.envs.executors.values import describe_ends
from placement.envs.hardware import topology
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.export.folder import KIND, MANIFEST, replacing
from placement.graphs.formats.pieces import (
    Piece,
    join_openvino,
    models_of,
    openvino_reason,
    to_openvino,
    whole,
)
from placement.graphs.graph import Graph
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, PlacementError, some
from placement.graphs.support.files import PathLike

SCRIPT = Path("placed_model.py")
WEIGHTS = "weights.data"
BACKEND_OF = {"onnx": "onnxruntime", "openvino": "openvino"}


def export(graph: Graph, cluster: Cluster, plan: Plan, target: str, folder: PathLike) -> dict[str, Any]:
    """Write a checked plan for the target "onnx" or "openvino", and return facts to tell the user."""
    if graph.source.format not in ("onnx", target):
        needed = "an ONNX model" if target == "onnx" else "an ONNX or OpenVINO IR model"
        raise InputError(
            f"an export to {target} needs {needed}; {graph.name} is of the format {graph.source.format}"
        )
    original = graph.source.original or graph
    steps = steps_of(graph, cluster, plan)
    fallbacks = {
        each.device: steps_of(original, cluster, unsplit_plan(original, each.device, plan.objective))
        for each in plan.fallbacks
    }
    used = list(dict.fromkeys(step.device for route in (steps, *fallbacks.values()) for step in route))
    in_split = {step.device.name for step in steps if step.alone_for is None}
    devices = {device.name: _device_settings(device, target, device.name in in_split) for device in used}
    is_whole = all(step.ops is None for step in steps)
    manifest = {
        "version": VERSION,
        "kind": KIND,
        "model": graph.name,
        "execution": cluster.execution,
        "hetero": target == "openvino" and not is_whole and uses_hetero(plan.graph_for(graph), cluster, plan),
        **describe_ends(original, any_size=is_whole),
        "devices": devices,
    }
    with replacing(folder) as draft:
        writer = _Writer(draft, Path(folder), target)
        manifest["stages"] = writer.stages(steps, "model" if len(steps) == 1 else "stage")
        wholes = {device: writer.stages(route, "unsplit") for device, route in fallbacks.items()}
        manifest["fallbacks"] = [
            {"sizes": each.sizes, "work": each.work, "stages": wholes[each.device]} for each in plan.fallbacks
        ]
        if target == "openvino":
            manifest["hetero_checks"] = writer.for_hetero(plan.graph_for(graph), steps)
        files = writer.finish(manifest)
        notes = [*_notes(used, manifest), *_load_once(draft, used, devices)]
    return {"files": files, "stages": len(plan.stages), "needs": _packages(graph, manifest), "notes": notes}


def _entries(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    return [*manifest["stages"], *(entry for each in manifest["fallbacks"] for entry in each["stages"])]


def _packages(graph: Graph, manifest: dict[str, Any]) -> list[str]:
    """Those that the export's script imports."""
    runtimes = {device["backend"] for device in manifest["devices"].values()}
    if any(entry["file"].endswith(".onnx") for entry in _entries(manifest)):
        runtimes.add("onnxruntime")  # it takes the requests that OpenVINO would get wrong
    packages = ["numpy", *sorted(runtimes)]
    dtypes = [graph.tensors[name].dtype for name in (*graph.inputs, *graph.outputs)]
    if any(dtype.startswith(("bfloat", "float8")) for dtype in dtypes):
        packages.append("ml_dtypes")
    return packages


def _device_settings(device: Device, target: str, split: bool) -> dict[str, Any]:
    """The device's entry in the manifest. ONNX files run on either runtime, and IR on OpenVINO alone."""
    backend = device.backend if target == "onnx" and device.backend else BACKEND_OF[target]
    where, options = device.target or "CPU", dict(device.options)
    if backend not in BACKEND_OF.values() or device.backend not in (None, backend):
        if device.backend != "onnxruntime" or not where.upper().startswith("CPU"):
            raise InputError(
                f"device {device.name!r} runs on {device.backend}, which {target} files cannot use"
            )
        where, options = "CPU", {}
    if backend == "openvino":
        where = "CPU" if where.upper() == "CPU.0" else where.upper()
        options = {key.upper(): value for key, value in options.items()}
    cores = sorted(set(device.cores))
    if max(cores, default=0) >= len(topology.visible_cpus()):  # the plan is for a larger machine
        entry: dict[str, Any] = {"cores": cores, "threads": len(cores), "pin": True}
    elif (entry := device_entry(device))["threads"] is None and cores:
        if split:
            entry["threads"] = len(physical_cores())
        else:  # on the whole processor, the runtime's own settings were the ones measured
            entry["cores"] = []
    return entry | {"backend": backend, "target": where, "options": options, "precision": device.precision}


def _notes(used: list[Device], manifest: dict[str, Any]) -> Iterator[str]:
    devices = manifest["devices"]
    for entry in _entries(manifest):
        if "hazard" in entry and devices[entry["device"]]["backend"] == "openvino":
            yield f"{entry['hazard']}; ONNX Runtime runs its stage, so the plan's timings do not hold"
    if described := [device.name for device in used if device.backend is None]:
        yield f"the devices {some(described)} are only described; set their targets in {MANIFEST} (now CPU)"
    if moved := [d.name for d in used if d.backend not in (None, devices[d.name]["backend"])]:
        yield f"the devices {some(moved)} move to OpenVINO, so the plan's timings do not hold for them"


def _load_once(folder: Path, used: list[Device], devices: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Refuse an export that does not load. The CPU stands in for a device that this machine lacks."""
    progress.report("loading the export once")
    backends = installed_backends()
    if lacking := {device["backend"] for device in devices.values()} - backends.keys():
        yield f"the export was not loaded here, since {some(sorted(lacking))} is not installed"
        return
    absent = [
        name
        for name, device in devices.items()
        if not (
            device["target"].upper().startswith("CPU")
            or backends[device["backend"]].describe(device["target"])
        )
    ] + [device.name for device in used if device.backend is None]
    try:
        _read_as_a_new_process(folder)
        on_cpu: dict[str, Any] = {"target": "CPU", "options": {}, "precision": None}
        with warnings.catch_warnings(action="ignore"):  # the notes say the same
            ExportedModel(folder, devices=dict.fromkeys(absent, on_cpu)).close()
    except (RuntimeError, RefusedError) as error:
        reason = openvino_reason(error).replace(f"{folder}/", "")
        if not absent or "cannot read" in reason:
            raise PlacementError(f"the export does not load, so it was not kept: {reason}") from error
        yield f"this machine lacks {some(absent)}, and on its CPU the export does not load: {reason}"


def _read_as_a_new_process(folder: Path) -> None:
    """A core that has listed its devices knows their plugins' ops too, which the export's core will not."""
    if files := sorted(folder.glob("*.xml")):
        core = new_openvino_core()
        for path in files:
            read_openvino(path, core)


class _Writer:
    """Writes an export's files into its draft folder."""

    def __init__(self, draft: Path, folder: Path, target: str) -> None:
        self._draft, self._folder, self._target = draft, folder, target
        self._suffix = ".onnx" if target == "onnx" else ".xml"
        self._entries: dict[str, dict[str, Any]] = {}  # by file
        self._weights: dict[tuple, tuple[int, int]] = {}

    def stages(self, steps: Sequence[SubModel], stem: str) -> list[dict[str, Any]]:
        """Write a file for each, unless it is there, and return their entries in the manifest."""
        entries = []
        for number, step in enumerate(steps, 1):
            name = stem + (f"{number:0{len(str(len(steps)))}}" if len(steps) > 1 else "") + self._suffix
            if name not in self._entries:
                piece = step.piece(any_size=True)
                self._entries[name] = stage_entry(piece) | self._checks(piece)
                self._save(piece, name)
            twin = {} if step.same_as is None else {"same_as": step.same_as}
            own = {"alone_for": step.alone_for, **twin}
            entries.append({"file": name, "device": step.device.name, **self._entries[name], **own})
        return entries

    def _checks(self, piece: Piece) -> dict[str, Any]:
        """Every ONNX stage has them, since a user may move it to OpenVINO in the manifest."""
        checks = openvino_checks(piece)
        if self._target == "openvino" and "hazard" in checks:
            raise PlacementError(f"{checks['hazard']}; export it --to onnx")
        return checks

    def for_hetero(self, graph: Graph, steps: Sequence[SubModel]) -> dict[str, Any]:
        """Write the whole model and its affinities, and return what a call of it must check."""
        if len(steps) == 1:
            nodes = read_openvino(self._draft / "model.xml").get_ops()
            step_of, limits = (
                {x.friendly_name: 0 for x in nodes},
                self._entries["model.xml"].get("limits", {}),
            )
        else:
            progress.report("converting the model")
            model, step_of = join_openvino(graph, [step.ops or tuple(step.model.position) for step in steps])
            self._save_ir(model, "model.xml")
            checks = (openvino_checks(whole(each, serving=True)) for each in models_of(graph))
            limits = {name: limit for each in checks for name, limit in each.get("limits", {}).items()}
        affinity = {node: steps[number].device.name for node, number in step_of.items()}
        with self._writing("affinity.json") as path:
            path.write_text(json.dumps(affinity, indent=2) + "\n")
        return {"limits": limits}

    def finish(self, manifest: dict[str, Any]) -> list[str]:
        """Write the code and the manifest. Returns the names of all files."""
        sources = sorted(Path(runner.__file__).parent.glob("*.py"))
        package = "runner_" + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
        with self._writing(package) as path:
            path.mkdir()
            for source in sources:
                shutil.copyfile(source, path / source.name)
        with self._writing(SCRIPT.name) as path:
            script = Path(__file__).with_name("script.py").read_text("utf-8")
            path.write_text(script.replace('RUNNER = "runner"', f'RUNNER = "{package}"'), "utf-8")
        files = sorted([MANIFEST, *(path.name for path in self._draft.iterdir())])
        with self._writing(MANIFEST) as path:
            path.write_text(json.dumps(manifest | {"files": files}, indent=2) + "\n")
        return files

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        """A failure is reported under the name that the file would have had."""
        try:
            yield self._draft / name
        except (OSError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or openvino_reason(error)
            raise InputError(f"{self._folder / name}: cannot be written: {reason}") from error

    def _save(self, piece: Piece, name: str) -> None:
        progress.report(f"writing {name}")
        if self._target == "openvino":
            return self._save_ir(to_openvino(piece), name)
        from placement.graphs.formats.onnx.data import has_external_data, move_weights

        if has_external_data(piece.model):
            with self._writing(WEIGHTS) as path:
                move_weights(piece.model, piece.source.folder, path, self._weights)
        with self._writing(name) as path:
            path.write_bytes(piece.model.SerializeToString())

    def _save_ir(self, model: Any, name: str) -> None:
        import openvino

        with self._writing(name) as path:
            openvino.save_model(model, path, compress_to_fp16=False)
