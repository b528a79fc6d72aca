"""What llama.cpp and transformers make of a language model's plan: its costs, memory and limits.

Both can keep a block's weights on the host and copy them to a GPU for each use: transformers always does, and
llama.cpp does for a prompt. That GPU, the first in the plan, is the main one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

import numpy as np

from placement.envs.costs.estimate import estimate_costs
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.costs import Costs
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import link_tables
from placement.envs.simulator import simulate
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.model import (
    DECODE,
    EMBEDDING,
    EXPERTS,
    FEED_FORWARD,
    HEAD,
    LLAMA_CPP,
    PROMPT,
)
from placement.graphs.formats.language.precision import packing_of
from placement.graphs.graph import Graph
from placement.graphs.support.errors import some
from placement.graphs.support.text import format_bytes

NO_GPU = -1
HOST_WORKING_FACTOR = 2.25  # on the host, llama.cpp has two working buffers, each with holes of its own
BORROWING_TOKENS = 32  # with fewer at once, llama.cpp computes on the host


@dataclass(frozen=True)
class DeviceMemory:
    weight_bytes: int
    cache_bytes: int
    working_bytes: int

    @property
    def total(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.working_bytes


@dataclass(frozen=True)
class Prediction:
    seconds: float  # of the problem's own phase and objective
    token_seconds: float  # one decoding step of the whole batch, at the full context
    first_token_seconds: float
    memory: Mapping[str, DeviceMemory]
    violations: tuple[str, ...]
    holds: Mapping[str, str]  # each device's blocks, in words


def serving_costs(graph: LanguageGraph, cluster: Cluster, main: int | None = None) -> Costs:
    """By default, the main GPU is the one that would do the host's work soonest."""
    costs, host = _estimate(graph, cluster), cluster.host_index
    if host < 0:
        return costs
    seconds = costs.seconds.copy()
    if main is None:
        gpus = [device for device in range(len(cluster)) if device != host]
        main = min(gpus, key=lambda gpu: host_seconds(graph, cluster, gpu).sum(), default=NO_GPU)
    seconds[:, host] = host_seconds(graph, cluster, main)
    return replace(costs, seconds=seconds)


@lru_cache(maxsize=8)
def _estimate(graph: LanguageGraph, cluster: Cluster) -> Costs:
    costs = estimate_costs(graph, cluster)
    if graph.passes == 1:
        return costs
    latency, bandwidth = (table[:-1, :-1] for table in link_tables(cluster))
    return replace(
        costs,
        seconds=costs.seconds * _passes(graph)[:, None],
        link_latency=latency * graph.passes,
        link_bandwidth=bandwidth / graph.passes,
    )


def _passes(graph: LanguageGraph) -> np.ndarray:
    return np.array([1 if op.type == HEAD else graph.passes for op in graph.ops])


def host_seconds(graph: LanguageGraph, cluster: Cluster, main: int) -> np.ndarray:
    """(ops,) the time of each op whose weights are on the host."""
    seconds, host, g = _estimate(graph, cluster).seconds, cluster.host_index, graph.arrays
    in_llama_cpp = graph.serving.runtime == LLAMA_CPP
    if main == NO_GPU or (in_llama_cpp and graph.tokens < BORROWING_TOKENS):
        return seconds[:, host]
    if packing_of(graph.model, graph.serving):  # transformers cannot keep packed weights on the host
        return np.full(len(graph), np.inf)
    link = cluster.link_between(host, main)
    copying = np.diff(g.weight_ptr) * link.latency + g.op_weight_bytes / link.bandwidth
    borrowed = seconds[:, main] + copying * _passes(graph)
    stays = [in_llama_cpp and op.type == EMBEDDING for op in graph.ops]
    return np.where(stays, seconds[:, host], borrowed)


def movable_ops(graph: Graph) -> np.ndarray:
    """(ops,) whether the runtime can move the op away from its layer."""
    in_llama_cpp = isinstance(graph, LanguageGraph) and graph.serving.runtime == LLAMA_CPP
    return np.array([in_llama_cpp and op.type in (FEED_FORWARD, EXPERTS) for op in graph.ops])


def takes_moved_ops(device: Device) -> bool:
    """llama.cpp moves a weight to a buffer, and that of a remote device is named by its address."""
    return not device.name.startswith("RPC")


def main_gpu(homes: np.ndarray, host: int) -> int:
    """`homes` are the devices of the ops that are not movable."""
    gpus = homes[homes != host]
    return int(gpus[0]) if len(gpus) else NO_GPU


def added_bytes(graph: LanguageGraph, on_host: np.ndarray, working: float) -> tuple[float, float]:
    """The cache and the working memory that the main GPU needs for the host's ops, beyond its `working`."""
    cache = 0.0 if graph.serving.runtime == LLAMA_CPP else float(graph.arrays.state_bytes @ on_host)
    return cache, max(0.0, float((graph.borrowed_bytes * on_host).max()) - working)


def host_working_factor(graph: Graph) -> float:
    return (
        HOST_WORKING_FACTOR
        if isinstance(graph, LanguageGraph) and graph.serving.runtime == LLAMA_CPP
        else 1.0
    )


@lru_cache(maxsize=8)
def _in_phase(graph: LanguageGraph, phase: str) -> LanguageGraph:
    return graph if graph.serving.phase == phase else graph.changed(phase=phase)


@lru_cache(maxsize=8)
def _problem_for(problem: Problem, graph: LanguageGraph, main: int) -> Problem:
    if graph is problem.graph and "estimated" not in problem.costs.sources:
        return problem
    costs = serving_costs(graph, problem.cluster, main)
    return Problem(graph, problem.cluster, costs=costs, objective=problem.objective)


def device_numbers(problem: Problem, plan: Plan) -> np.ndarray:
    names = plan.checked(problem.graph, problem.cluster).devices
    return np.array([problem.cluster.names.index(names[op]) for op in problem.graph.position])


def problem_of_plan(problem: Problem, plan: Plan) -> Problem:
    """The problem, costed with the plan's own main GPU."""
    graph = problem.graph
    assert isinstance(graph, LanguageGraph)
    homes = device_numbers(problem, plan)[~movable_ops(graph)]
    return _problem_for(problem, graph, main_gpu(homes, problem.cluster.host_index))


def predict(problem: Problem, plan: Plan) -> Prediction:
    """Simulate both phases, with the plan's own main GPU."""
    graph, cluster = problem.graph, problem.cluster
    assert isinstance(graph, LanguageGraph)
    devices = device_numbers(problem, plan)
    main = main_gpu(devices[~movable_ops(graph)], cluster.host_index)
    schedules = {
        phase: simulate(_problem_for(problem, _in_phase(graph, phase), main), plan)
        for phase in (DECODE, PROMPT)
    }
    own = schedules[graph.serving.phase]
    memory = _memory(graph, cluster, devices, main, own.peak_memory)
    violations = [*own.violations, *runtime_violations(graph, cluster, devices)]
    for device, capacity in zip(cluster.devices, problem.tables.capacity, strict=True):
        if own.peak_memory[device.name] <= capacity < (needed := memory[device.name].total):
            violations.append(
                f"{device.name} needs {format_bytes(needed)} and has {format_bytes(capacity)}: "
                f"over by {format_bytes(needed - capacity)}"
            )
    holds = {name: graph.describe(devices == number) for number, name in enumerate(cluster.names)}
    token_seconds, first_token_seconds = schedules[DECODE].latency, schedules[PROMPT].latency
    return Prediction(own.seconds, token_seconds, first_token_seconds, memory, tuple(violations), holds)


def _memory(
    graph: LanguageGraph, cluster: Cluster, devices: np.ndarray, main: int, peaks: Mapping[str, int]
) -> dict[str, DeviceMemory]:
    host = cluster.host_index
    held: list[set[str]] = [set() for _ in cluster.devices]
    for op, device in zip(graph.ops, devices, strict=True):
        held[device].update(op.weights)
    weights = np.array([sum(graph.weights[name] for name in names) for names in held])
    cache = np.bincount(devices, graph.arrays.state_bytes, len(cluster))
    working = np.array(list(peaks.values())) - weights - cache
    if host >= 0:
        working[host] *= host_working_factor(graph)
    if main != NO_GPU:
        moved, more = added_bytes(graph, devices == host, working[main])
        cache[main], working[main] = cache[main] + moved, working[main] + more
        cache[host] -= moved
    columns = zip(cluster.names, weights, cache, working, strict=True)
    return {name: DeviceMemory(*map(int, figures)) for name, *figures in columns}


def runtime_violations(graph: LanguageGraph, cluster: Cluster, devices: np.ndarray) -> Iterator[str]:
    """The limits that groups and allowed devices cannot state."""
    if graph.serving.runtime != LLAMA_CPP:
        return
    runs = [cluster.names[device] for device, _ in groupby(devices[~movable_ops(graph)])]
    if repeated := [name for name in dict.fromkeys(runs) if runs.count(name) > 1]:
        yield (
            "llama.cpp gives each device one run of layers, with the host's first and the head in the last, "
            f"and the plan returns to {some(repeated)}"
        )
    elif len(runs) == 1 and len(set(devices.tolist())) > 1:
        yield "llama.cpp keeps the head on a GPU whenever it uses one"
    moved = devices[1:][movable_ops(graph)[1:] & (devices[1:] != devices[:-1])]
    if closed := [cluster.names[d] for d in np.unique(moved) if not takes_moved_ops(cluster.devices[d])]:
        yield f"llama.cpp gives {some(closed)} only blocks of its own layers"
