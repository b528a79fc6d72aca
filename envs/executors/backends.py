"""The back ends, by the name that `Device.backend` gives."""

import importlib
import importlib.util
from functools import cache
from typing import cast

from placement.envs.executors.cores import core_kind
from placement.envs.executors.interface import Backend, Executor
from placement.envs.executors.traced.ranged import RangedExecutor
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan, Stage, devices_in
from placement.graphs.formats.pieces import models_of
from placement.graphs.graph import Graph
from placement.graphs.rewrites.model_lists import SEPARATOR
from placement.graphs.support.errors import InputError, import_extra, some, unknown

BACKENDS = {
    "openvino": "placement.envs.executors.openvino_backend",
    "onnxruntime": "placement.envs.executors.onnxruntime_backend",
    "jax": "placement.envs.executors.traced.jax_backend",
    "torch": "placement.envs.executors.traced.torch_backend",
}


def _module(name: str) -> Backend:
    return cast(Backend, importlib.import_module(BACKENDS[name]))


def installed_backends(graph: Graph | None = None) -> dict[str, Backend]:
    """Those whose library is there and, given a graph, that run its format."""
    backends = {name: _module(name) for name in BACKENDS}
    return {
        name: backend
        for name, backend in backends.items()
        if (graph is None or graph.source.format in backend.FORMATS) and _installed(backend.LIBRARY)
    }


def _installed(library: str) -> bool:
    try:
        return importlib.util.find_spec(library) is not None
    except (ImportError, ValueError):
        return False


def find_backend(name: str | None, graph: Graph | None = None) -> Backend:
    """Raises InputError if it is unknown, is not installed, or cannot run the graph's format."""
    if name is None or name not in BACKENDS:
        raise InputError(unknown("backend", name, BACKENDS))
    backend = _module(name)
    if graph is not None:
        if graph.source.model is None:
            raise InputError(f"{graph.name} holds costs and no model to run")
        if graph.source.format not in backend.FORMATS:
            raise InputError(f"the {name} backend cannot run {graph.name}, a {graph.source.format} model")
    if not _installed(backend.LIBRARY):
        import_extra(backend.LIBRARY, name)
    return backend


def make_executor(graph: Graph, cluster: Cluster) -> Executor:
    """The executor for the cluster's real devices. Back ends that share a model format share an executor."""
    backends = [find_backend(d.backend, graph) for d in cluster.devices if d.backend is not None]
    if not backends:
        raise InputError(
            f"the devices {some(cluster.names)} are described and have no backend, so nothing can run on "
            "them; `placement simulate` predicts such a plan"
        )
    if getattr(graph.source.model, "ranges", None):
        return RangedExecutor(graph, cluster, backends[0].make_executor)
    return backends[0].make_executor(graph, cluster)


def unsplit_plan(graph: Graph, device: str, objective: str = "latency") -> Plan:
    """Several models may each have their own device, as in "cpu + ort-cpu"."""
    devices = devices_in(graph, device)
    models = models_of(graph) if len(devices) > 1 else [graph]
    stages = [Stage(name, tuple(model.position)) for name, model in zip(devices, models, strict=True)]
    return Plan(stages, objective=objective)


def unsplit_device(plan: Plan) -> str:
    """What `unsplit_plan` made it from."""
    return SEPARATOR.join(stage.device for stage in plan.stages)


def is_accelerator(device: Device) -> bool:
    return device.backend is not None and not (device.target or "cpu").lower().startswith("cpu")


def hardware_of(device: Device) -> str | None:
    """An accelerator's model and driver. None for a CPU, and for a device that this machine lacks."""
    return _describe(device.backend, device.target) if is_accelerator(device) else None


@cache
def _describe(backend: str, target: str) -> str | None:
    if backend not in BACKENDS or not _installed(_module(backend).LIBRARY):
        return None
    return _module(backend).describe(target)


def kind_of(device: Device) -> str:
    """Devices of one kind, such as two equal cores or GPUs, are equally fast, so one is measured for all."""
    target = (device.target or "").lower()
    if is_accelerator(device):
        hardware = hardware_of(device)
        unit: object = (target.rstrip("0123456789:."), hardware) if hardware else target
    else:
        unit = target, core_kind(device)
    return repr((device.backend, unit, sorted(device.options.items()), device.precision))
