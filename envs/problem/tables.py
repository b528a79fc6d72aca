"""A problem's devices and costs as flat arrays, for compiled loops."""

from itertools import permutations

import numpy as np

from placement.envs.problem.cluster import Cluster
from placement.envs.problem.costs import Costs
from placement.graphs.arrays import group_by
from placement.graphs.graph import Graph
from placement.graphs.support.structs import Struct

NO_CAP = np.iinfo(np.int32).max


class Tables(Struct):
    seconds: np.ndarray  # (ops, devices)
    allowed: np.ndarray  # (ops, devices) bool
    group: np.ndarray  # (ops,)
    member_ptr: np.ndarray  # group -> its ops
    members: np.ndarray
    launch: np.ndarray  # (devices,)
    capacity: np.ndarray  # (devices,) memory less the reserve; inf if unlimited
    max_stages: np.ndarray  # (devices,)
    parallel: np.ndarray  # (devices,) bool
    rival_ptr: np.ndarray  # device -> the others that share a core with it
    rivals: np.ndarray
    resources: np.ndarray  # (resources, devices) bool: each row's devices take turns
    lane: np.ndarray  # (devices,) one number for those with the same first core, which a runner queues as one
    lanes: int  # how many of them may run an op
    latency: np.ndarray  # (devices + 1, devices + 1); the last stands for a host that only relays
    seconds_per_byte: np.ndarray  # as latency
    copy_seconds: np.ndarray  # (tensors,) a recorded copy time, or -1
    cut_seconds: np.ndarray  # (tensors,)
    host: int  # an index into latency
    via_host: bool
    queues_links: bool  # a link carries one tensor at a time; with neither, a transfer is a plain delay
    sequential: bool
    throughput: bool
    pipelines: bool  # requests overlap: for throughput, unless stages take turns or a request leaves state
    has_cut_costs: bool
    has_memory_limit: bool
    has_one_stage_devices: bool
    prefers_few_cuts: bool  # overlap within one request gains nothing, or stages are capped


def assumes_link(graph: Graph, cluster: Cluster, costs: Costs) -> bool:
    described = all(cluster.known_link(*pair) for pair in permutations(range(len(cluster)), 2))
    recorded = all(graph.tensors[name].copy_seconds is not None for op in graph.ops for name in op.inputs)
    return not (described or recorded or costs.link_latency is not None)


def link_tables(cluster: Cluster) -> tuple[np.ndarray, np.ndarray]:
    """Latency and bandwidth as the cluster gives them, each (devices + 1, devices + 1) as in Tables."""
    ends = [*range(len(cluster)), -1]
    links = [[cluster.link_between(source, target) for target in ends] for source in ends]
    return (
        np.array([[link.latency for link in row] for row in links], float),
        np.array([[link.bandwidth for link in row] for row in links], float),
    )


def _links(cluster: Cluster, costs: Costs) -> tuple[np.ndarray, np.ndarray]:
    latency, bandwidth = link_tables(cluster)
    if costs.link_latency is not None:
        latency[:-1, :-1] = costs.link_latency
    if costs.link_bandwidth is not None:
        bandwidth[:-1, :-1] = costs.link_bandwidth
    return latency, 1 / bandwidth


def _resources(cluster: Cluster) -> np.ndarray:
    cores = sorted({core for device in cluster.devices for core in device.cores})
    rows = [[core in device.cores for device in cluster.devices] for core in cores]
    return np.unique(np.array([*rows, *np.eye(len(cluster))], np.bool_), axis=0)


def build_tables(
    graph: Graph, cluster: Cluster, costs: Costs, allowed: np.ndarray, groups: np.ndarray, objective: str
) -> Tables:
    devices = cluster.devices
    resources = _resources(cluster)
    device, rival = np.nonzero((resources.T @ resources) & ~np.eye(len(cluster), dtype=np.bool_))
    rival_ptr, rivals = group_by(device, rival, len(cluster))
    member_ptr, members = group_by(groups, np.arange(len(graph)), groups.max() + 1)
    latency, seconds_per_byte = _links(cluster, costs)
    launch = [d.launch or 0.0 for d in devices] if costs.launch is None else costs.launch
    capacity = np.array([np.inf if d.memory is None else d.memory - d.reserve for d in devices], float)
    cut_seconds = np.zeros(len(graph.tensors)) if costs.cut_seconds is None else costs.cut_seconds
    copy_seconds = [-1.0 if t.copy_seconds is None else t.copy_seconds for t in graph.tensors.values()]
    via_host, sequential = cluster.transfers == "host", cluster.execution == "sequential"
    throughput = objective == "throughput"
    keys = [min(d.cores, default=d.name) for d in devices]
    lane = np.array([keys.index(key) for key in keys], np.int32)
    return Tables(
        seconds=np.ascontiguousarray(costs.seconds, np.float64),
        allowed=np.ascontiguousarray(allowed),
        group=groups,
        member_ptr=member_ptr,
        members=members,
        launch=np.array(launch, float),
        capacity=capacity,
        max_stages=np.array([d.max_stages or NO_CAP for d in devices], np.int32),
        parallel=np.array([d.parallel for d in devices], np.bool_),
        rival_ptr=rival_ptr,
        rivals=rivals,
        resources=np.ascontiguousarray(resources),
        lane=lane,
        lanes=len(np.unique(lane[allowed.any(axis=0)])),
        latency=latency,
        seconds_per_byte=seconds_per_byte,
        copy_seconds=np.array(copy_seconds, float),
        cut_seconds=np.array(cut_seconds, float),
        host=cluster.host_index % (len(cluster) + 1),
        via_host=via_host,
        queues_links=cluster.transfers == "links",
        sequential=sequential,
        throughput=throughput,
        pipelines=throughput and not sequential and not graph.arrays.state_bytes.any(),
        has_cut_costs=bool(np.any(cut_seconds)),
        has_memory_limit=bool(np.isfinite(capacity).any()),
        has_one_stage_devices=any(d.max_stages == 1 for d in devices),
        prefers_few_cuts=via_host or sequential or throughput or any(d.max_stages for d in devices),
    )
