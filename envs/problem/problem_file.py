"""A problem as the text of its file. graphs/formats/saved_problem.py has the fields, and reads it."""

import json
import math
from typing import Any

import msgspec
import numpy as np

from placement.envs.problem.cluster import Cluster
from placement.envs.problem.cluster_file import cluster_to_tables
from placement.envs.problem.costs import Costs
from placement.envs.problem.recorded import follows_speeds
from placement.graphs.formats.recognition import PROBLEM_FORMAT
from placement.graphs.formats.saved_problem import (
    VERSION,
    SavedFigures,
    SavedOp,
    SavedProblem,
    SavedTensor,
)
from placement.graphs.graph import Graph

A_LINE_EACH = ("ops", "tensors")


def problem_text(graph: Graph, cluster: Cluster, costs: Costs, objective: str) -> str:
    ops = [_copy(SavedOp, op) for op in graph.ops]
    if not follows_speeds(graph, cluster, costs):
        for op, row in zip(ops, _listed(costs.seconds), strict=True):
            op.seconds = dict(zip(cluster.names, row, strict=True))
            op.host_seconds = op.backward_seconds = None
    cuts = costs.cut_seconds
    figures = SavedFigures(
        list(costs.sources),
        launch=_listed(costs.launch),
        link_latency=_listed(costs.link_latency),
        link_bandwidth=_listed(costs.link_bandwidth),
        cut_seconds=None if cuts is None else dict(zip(graph.tensors, cuts.tolist(), strict=True)),
        error=list(costs.error),
    )
    saved = SavedProblem(
        PROBLEM_FORMAT,
        VERSION,
        graph.name,
        "throughput" if objective == "throughput" else "latency",
        cluster_to_tables(cluster),
        figures,
        ops,
        [_copy(SavedTensor, tensor) for tensor in graph.tensors.values()],
        dict(graph.weights),
        list(graph.outputs),
        tuple(dict.fromkeys((*graph.source.notes, *costs.notes))),
    )
    document = msgspec.to_builtins(saved, enc_hook=_plain)
    return "{\n" + ",\n".join(f' "{key}": {_lines(key, value)}' for key, value in document.items()) + "\n}\n"


def _copy(kind: Any, record: Any) -> Any:
    return kind(*(getattr(record, name) for name in kind.__struct_fields__))


def _plain(value: Any) -> Any:
    """A graph that was made in Python may hold NumPy's numbers, or any mapping."""
    return value.item() if isinstance(value, np.generic) else dict(value)


def _listed(table: np.ndarray | None) -> Any:
    """JSON has no infinity: null stands for it."""
    return None if table is None else np.where(table == math.inf, None, table).tolist()  # type: ignore[call-overload]


def _lines(key: str, value: Any) -> str:
    if key in A_LINE_EACH and value:
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
    return json.dumps(value)
