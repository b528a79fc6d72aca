"""The problem of a model whose batch is cut into shards, with costs that follow from the whole model's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from placement.envs.problem.costs import Costs
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.graphs.formats.dims import top_of
from placement.graphs.graph import Graph
from placement.graphs.rewrites import apply_rewrites

COPY_BYTES_A_SECOND = 1e10  # slicing inputs and joining outputs


class ShardedProblem(Problem):
    def __init__(self, original: Problem, rewrites: Sequence[Mapping[str, Any]]) -> None:
        self.original = original
        graph = apply_rewrites(original.graph, rewrites)
        super().__init__(graph, original.cluster, costs=_costs(original, graph), objective=original.objective)


_costs_made: WeakKeyDictionary[Problem, dict[str, Costs]] = WeakKeyDictionary()


def original_of(problem: Problem) -> Problem:
    return problem.original if isinstance(problem, ShardedProblem) else problem


def problem_for(problem: Problem, plan: Plan) -> Problem:
    """The problem whose ops the plan places, given the model's own or a sharded one."""
    graph = plan.graph_for(problem.graph)
    if graph is problem.graph:
        return problem
    original = original_of(problem)
    return original if graph is original.graph else ShardedProblem(original, plan.rewrites)


def _costs(original: Problem, graph: Graph) -> Costs:
    made = _costs_made.setdefault(original, {})
    if (key := json.dumps(graph.source.rewrites)) not in made:
        made[key] = _shared_out(original, graph)
    return made[key]


def _shared_out(original: Problem, graph: Graph) -> Costs:
    """A shard's op takes its share of the whole op's time."""
    from placement.graphs.rewrites.shards import shard_of, shard_sizes

    rewrite = graph.source.rewrites[-1]
    batch = top_of(graph.source.dims)[rewrite["dim"]]
    shares = np.divide(shard_sizes(batch, rewrite["shares"]), batch)

    def part(name: str) -> tuple[float, str]:
        found = shard_of(name)
        return (1.0, name) if found is None or found[0] >= len(shares) else (shares[found[0]], found[1])

    whole = original.graph
    seconds = np.tile(graph.arrays.op_output_bytes[:, None] / COPY_BYTES_A_SECOND, len(original.cluster))
    for row, (share, name) in enumerate(map(part, graph.position)):
        if name in whole.position:
            seconds[row] = share * original.seconds[whole.position[name]]
    cuts = dict(zip(whole.tensors, original.tables.cut_seconds, strict=True))
    cut_seconds = np.array([share * cuts.get(name, 0.0) for share, name in map(part, graph.tensors)])
    return replace(original.costs, seconds=seconds, cut_seconds=cut_seconds)
