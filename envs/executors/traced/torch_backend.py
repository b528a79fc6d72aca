"""The `torch` back end: the targets "cpu", with `cores` if wished, and "cuda:N"."""

import numpy as np

from placement.envs.executors.cores import core_sets
from placement.envs.executors.interface import Executor
from placement.envs.hardware.accelerators import cuda_gpus, numbered
from placement.envs.problem.cluster import Cluster, Device
from placement.graphs.formats.traced.sources import trace
from placement.graphs.graph import Graph

FORMATS = ("torch",)
LIBRARY = "torch"


def find_devices() -> list[Device]:
    """The GPUs and the CPU; with no GPU, sets of the CPU's cores too."""
    import torch

    gpus = [
        Device(
            f"torch-cuda{n}",
            backend="torch",
            target=f"cuda:{n}",
            memory=torch.cuda.get_device_properties(n).total_memory,
        )
        for n in range(torch.cuda.device_count())
    ]
    cpus = [
        Device(f"torch-{name}", backend="torch", target="cpu", cores=cores) for name, cores in core_sets()
    ]
    return [*gpus, cpus[0]] if gpus else cpus


def describe(target: str) -> str | None:
    import torch

    kind, _, number = target.lower().partition(":")
    if kind != "cuda" or (index := numbered(range(torch.cuda.device_count()), number)) is None:
        return None
    gpu = numbered(cuda_gpus(), number)  # a build for ROCm has GPUs and no CUDA driver
    return gpu.description if gpu else f"{torch.cuda.get_device_name(index)}, HIP {torch.version.hip}"


def make_executor(graph: Graph, cluster: Cluster) -> Executor:
    from placement.envs.executors.traced.torch_stages import TorchExecutor

    return TorchExecutor(graph, cluster)


def time_ops(graph: Graph, device: Device) -> np.ndarray:
    from placement.envs.executors.traced.timing import time_each_op
    from placement.envs.executors.traced.torch_stages import TorchSite

    site, host = TorchSite(device), TorchSite(Device("host", backend="torch", target="cpu"))
    return time_each_op(graph, site, host)


def probe_graph(elements: int) -> Graph:
    import torch

    def probe(x: torch.Tensor) -> torch.Tensor:
        for _ in range(4):
            x = x.abs().neg()
        return x

    return trace(probe, (torch.linspace(-1, 1, elements),), {})
