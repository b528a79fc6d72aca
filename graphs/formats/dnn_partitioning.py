"""The workloads of Tarnawski et al. (NeurIPS 2020): a graph with recorded times, and its own devices.

They are accelerators `acc1` to `accK` that run one stage each, and a `cpu` that runs any number at once, with
copies through the host.
"""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from placement.graphs.graph import Graph, Op, Source, Tensor, check_size
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, naming, read_json

MARKER = "maxFPGAs"
MAX_ACCELERATORS = 255


def read_dnn_partitioning(path: PathLike) -> Graph:
    with naming(path):
        document = read_json(path)
        nodes = _records(document, "nodes")
        check_size(len(nodes))
        names = [_name(node, "id") for node in nodes]
        parents, copy_ms = _edges(document, set(names))
        ops = [
            Op(
                name,
                "Layer",
                inputs=tuple(sorted(parents[name])),
                outputs=(name,),
                weights=(name,),
                seconds=_number(node, "fpgaLatency") / 1e3,
                host_seconds=_number(node, "cpuLatency") / 1e3,
                host_only=not _number(node, "supportedOnFpga"),
                group=None if node.get("colorClass") is None else _name(node, "colorClass"),
            )
            for name, node in zip(names, nodes, strict=True)
        ]
        # A node's `size` is all of its memory, so tensors add none.
        return Graph(
            ops,
            (Tensor(name, 0, copy_seconds=copy_ms.get(name, 0.0) / 1e3) for name in names),
            weights={name: round(_number(node, "size")) for name, node in zip(names, nodes, strict=True)},
            name=Path(path).stem,
            source=Source("dnn-partitioning", origin=str(path), cluster=_cluster(document)),
            canonical=True,
        )


def _edges(document: dict[str, Any], names: set[str]) -> tuple[dict[str, set[str]], dict[str, float]]:
    parents: dict[str, set[str]] = defaultdict(set)
    copy_ms: dict[str, float] = {}
    for edge in _records(document, "edges"):
        source, target, cost = _name(edge, "sourceId"), _name(edge, "destId"), _number(edge, "cost")
        if missing := {source, target} - names:
            raise InputError(f"an edge names node {min(missing)}, which is not among the nodes")
        if copy_ms.setdefault(source, cost) != cost:
            raise InputError(f"the edges from node {source} differ in cost, but copy the same output")
        parents[target].add(source)
    return parents, copy_ms


def _cluster(document: dict[str, Any]) -> dict[str, Any]:
    count = _number(document, MARKER)
    if count != int(count) or count > MAX_ACCELERATORS:
        raise InputError(f"{MARKER} must be a whole number of at most {MAX_ACCELERATORS}, not {count}")
    memory = f"{_number(document, 'maxSizePerFPGA'):.0f} B"
    devices = [{"name": f"acc{k}", "memory": memory, "max_stages": 1} for k in range(1, int(count) + 1)]
    cpu = {"name": "cpu", "parallel": True} | ({} if _number(document, "maxCPUs") else {"unsupported": ["*"]})
    return {"transfers": "host", "host": "cpu", "device": [*devices, cpu]}


def _records(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    records = document.get(key)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InputError(f"{key!r} must be a list of objects")
    return records


def _name(record: dict[str, Any], key: str) -> str:
    if isinstance(value := record.get(key), float) and value.is_integer():  # as pandas saves a column
        return str(int(value))
    if not isinstance(value, int | str):
        raise InputError(f"{key!r} must be a whole number, and is {value!r} in {_brief(record)}")
    return str(value)


def _number(record: dict[str, Any], key: str) -> float:
    value = record.get(key)
    if not isinstance(value, int | float) or not 0 <= value < 1e300 or math.isnan(value):
        raise InputError(f"{key!r} must be a number of 0 or more, and is {value!r} in {_brief(record)}")
    return float(value)


def _brief(record: dict[str, Any]) -> str:
    if "sourceId" in record:
        return f"the edge from {record['sourceId']!r}"
    return f"node {record['id']!r}" if "id" in record else "the file"
