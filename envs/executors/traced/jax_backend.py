"""The `jax` back end: any device of `jax.local_devices()`, with a target such as "tpu:0" or "cpu:1"."""

import numpy as np

from placement.envs.executors.interface import Executor
from placement.envs.hardware.accelerators import jax_platform, numbered
from placement.envs.problem.cluster import Cluster, Device
from placement.graphs.formats.traced.jax_devices import cpu_device_count, offer_cpu_devices
from placement.graphs.formats.traced.sources import trace
from placement.graphs.graph import Graph

FORMATS = ("jax",)
LIBRARY = "jax"


def find_devices() -> list[Device]:
    """The accelerators and one CPU device; with no accelerator, several CPU devices."""
    offer_cpu_devices()
    from placement.envs.executors.traced.jax_stages import devices_of

    platform = jax_platform()
    counts = {"cpu": cpu_device_count()} if platform == "cpu" else {platform: None, "cpu": 1}
    return [
        Device(
            f"jax-{kind}{number}",
            backend="jax",
            target=f"{kind}:{number}",
            memory=(device.memory_stats() or {}).get("bytes_limit"),
        )
        for kind, count in counts.items()
        for number, device in enumerate(devices_of(kind)[:count])
    ]


def describe(target: str) -> str | None:
    offer_cpu_devices()
    from placement.envs.executors.traced.jax_stages import devices_of

    platform, _, number = target.lower().partition(":")
    device = numbered(devices_of(platform), number)
    return device and " ".join(f"{device.device_kind}, {device.client.platform_version}".split())


def make_executor(graph: Graph, cluster: Cluster) -> Executor:
    from placement.envs.executors.traced.jax_stages import JaxExecutor

    return JaxExecutor(graph, cluster)


def time_ops(graph: Graph, device: Device) -> np.ndarray:
    from placement.envs.executors.traced.jax_stages import JaxSite, devices_of
    from placement.envs.executors.traced.timing import time_each_op

    site = JaxSite(device, graph.name, tuned=False)
    host = (
        JaxSite(Device("host", backend="jax", target="cpu"), graph.name, False) if devices_of("cpu") else site
    )
    seconds = time_each_op(graph, site, host)
    # An op that is called alone pays for a dispatch, which inside a stage it does not.
    dispatch = time_each_op(probe_graph(1), site, host).min()
    return np.maximum(seconds - dispatch, 0.02 * dispatch)


def probe_graph(elements: int) -> Graph:
    offer_cpu_devices()
    from jax import lax

    def probe(x: np.ndarray) -> object:
        for _ in range(4):
            x = lax.neg(lax.abs(x))  # type: ignore[assignment]
        return x

    return trace(probe, (np.linspace(-1, 1, elements, dtype=np.float32),), {})
