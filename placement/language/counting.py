"""Having llama.cpp count a plan's memory, which it does without loading the weights."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from placement.envs.costs.serving import DeviceMemory, device_numbers, predict
from placement.envs.hardware.serving_devices import FoundGpu, llama_cpp_gpus
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import plan_from
from placement.graphs.formats.language import llama_cpp
from placement.graphs.formats.language.gguf_names import first_shard
from placement.graphs.formats.language.model import LLAMA_CPP
from placement.graphs.support import progress
from placement.graphs.support.errors import InfeasibleError
from placement.graphs.support.text import format_bytes
from placement.language.arguments import arguments, flags_of, gpus_of
from placement.language.planning import graph_of
from placement.placers.layers import LayerSearch

MOST_ROUNDS = 6

Counted = Mapping[str, DeviceMemory]


def listed_gpus(problem: Problem) -> dict[str, FoundGpu] | None:
    """This machine's, by name. None if there is no llama.cpp to ask, or no file to ask about."""
    graph = graph_of(problem)
    if graph.serving.runtime != LLAMA_CPP or not graph.model.is_loadable:
        return None
    return {gpu.name: gpu for gpu in llama_cpp_gpus()}


def count(problem: Problem, words: list[str]) -> Counted:
    """In whole MiB, rounded down."""
    file, cluster = first_shard(graph_of(problem).model.origin), problem.cluster
    rows = map(str.split, llama_cpp.run(llama_cpp.FIT, "-m", file, "-fitp", "on", *words).stdout.splitlines())
    counted = {}
    for name, *figures in (row for row in rows if len(row) == 4 and "".join(row[1:]).isdecimal()):
        weights, cache, working = (int(figure) * llama_cpp.MIB for figure in figures)
        if name.startswith("Meta"):  # the GPUs of a tensor split, as one
            shares = np.array(flags_of(words)["-ts"].split(","), float)
            for gpu, share in zip(gpus_of(words), shares / shares.sum(), strict=True):
                counted[gpu] = DeviceMemory(int(weights * share), int(cache * share), working)
        else:
            counted[cluster.names[cluster.host_index] if name == "Host" else name] = DeviceMemory(
                weights, cache, working
            )
    if not {cluster.names[cluster.host_index], *gpus_of(words)} == set(counted):
        raise llama_cpp.LlamaCppError(f"{llama_cpp.FIT} did not print the memory of each device")
    return counted


def excess(problem: Problem, counted: Counted) -> dict[str, float]:
    """The bytes by which devices are over their limits."""
    limits = dict(zip(problem.cluster.names, problem.tables.capacity, strict=True))
    return {name: use.total - limits[name] for name, use in counted.items() if use.total > limits[name]}


def over_by(over: Mapping[str, float]) -> str:
    return "by llama.cpp's count, " + ", ".join(
        f"{name} is over by {format_bytes(x)}" for name, x in over.items()
    )


def confirm(problem: Problem, plan: Plan) -> tuple[Plan, Counted]:
    """The plan, or the nearest that fits by llama.cpp's count as well as by ours."""
    graph, cluster = graph_of(problem), problem.cluster
    missed = dict.fromkeys(cluster.names, 0.0)  # what our count falls short by
    for _ in range(MOST_ROUNDS):
        progress.report("llama.cpp counts the plan's memory")
        counted = count(problem, arguments(graph, cluster, plan))
        if not (over := excess(problem, counted)):
            return plan, counted
        planned = predict(problem, plan).memory
        missed |= {name: counted[name].total - planned[name].total for name in over}
        devices = [
            replace(x, reserve=min(x.memory, x.reserve + missed[x.name])) if x.memory else x
            for x in cluster.devices
        ]
        tighter = Problem(
            graph, replace(cluster, devices=devices), costs=problem.costs, objective=problem.objective
        )
        search = LayerSearch(tighter)
        split = search.descend(search.nearest(device_numbers(problem, plan)), stop=lambda score: False)
        plan = plan_from(problem, search.devices(split))
        if predict(problem, plan).violations or not search.score(split).fits:
            break
    raise InfeasibleError(
        f"the model does not fit: {over_by(over)}. Try a shorter context or a smaller file."
    )
