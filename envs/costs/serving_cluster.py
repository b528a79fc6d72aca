"""The devices as a language model's runtime can use them: with a host, margins, and shared memory once."""

from dataclasses import replace

from placement.envs.costs.serving import host_working_factor
from placement.envs.problem.cluster import Cluster, Device, usual_reserve
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.model import ATTENTION, EXPERTS, FEED_FORWARD, HEAD, LLAMA_CPP
from placement.graphs.formats.language.precision import packing_of
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError, some


def for_runtime(graph: Graph, cluster: Cluster) -> Cluster:
    """Doing this twice changes nothing more, so a plan can save the result."""
    if not isinstance(graph, LanguageGraph):
        return cluster
    if graph.serving.runtime == LLAMA_CPP and cluster.host_index < 0:  # it keeps the embedding on the host
        added = Device("CPU", model="CPU", unsupported=(ATTENTION, FEED_FORWARD, EXPERTS, HEAD))
        cluster = replace(cluster, devices=(*cluster.devices, added))
    host = cluster.host_index
    devices = [device if i == host else device.as_gpu() for i, device in enumerate(cluster.devices)]
    _check_packing(graph, [device for i, device in enumerate(devices) if i != host] or devices)
    if host >= 0:
        _share_memory(graph, devices, host)
    return replace(cluster, devices=devices)


def _check_packing(graph: LanguageGraph, devices: list[Device]) -> None:
    packing = packing_of(graph.model, graph.serving)
    if packing and (old := [x.name for x in devices if (x.compute_capability or 0) < packing.capability]):
        raise InputError(
            f"transformers loads {graph.serving.weights} weights as bf16 unless a GPU's compute capability "
            f"is {packing.capability} or more, which is not known of {some(old)}. Plan with --weights bf16, "
            "or give the device its `capability`"
        )


def _share_memory(graph: LanguageGraph, devices: list[Device], host: int) -> None:
    """GPUs in the host's memory get what they can use, beside the embedding. The host keeps the rest."""
    sharing = {
        i: x.memory for i, x in enumerate(devices) if i != host and x.shares_memory and x.memory is not None
    }
    if not sharing:
        return
    own = devices[host]
    pool = max(sharing.values()) if own.memory is None else own.memory
    g = graph.arrays
    needed = (g.op_weight_bytes[0] + g.op_working_bytes[0] * host_working_factor(graph)) * graph.ops[
        0
    ].host_only
    taken = min(usual_reserve(pool), *(devices[i].reserve for i in sharing))  # by the system
    for i, memory in sharing.items():
        share = max(0.0, min(memory - devices[i].reserve, (pool - taken - needed) // 1))
        devices[i], taken = replace(devices[i], reserve=memory - share), taken + share
    devices[host] = replace(own, memory=pool, reserve=max(own.reserve, min(taken, pool)))
