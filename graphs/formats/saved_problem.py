"""The file that keeps a problem, as JSON. It is read here, since it is also a model.

It has the graph's structure and sizes but no weights, so its plans are only simulated. Its `cluster` and
`costs` are for envs/problem, which writes it.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from placement.graphs.graph import Graph, Source, check_size
from placement.graphs.ops import SHAPE, Op, SavedCosts, Tensor
from placement.graphs.support.files import check_version, checked, naming
from placement.graphs.task_costs import byte_count, op_times

VERSION = 1
Count = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]
Rate = Annotated[float, msgspec.Meta(gt=0)]


class _Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class SavedOp(_Record):
    name: str
    type: str
    seconds: Amount | dict[str, Amount | None]  # at speed 1, or by device with null where it cannot run
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    state_bytes: Count | Amount = 0
    flops: Amount | None = None
    backward_seconds: Amount | None = None
    host_seconds: Amount | None = None
    host_only: bool = False
    group: str | int | None = None
    attributes: dict[str, float] = {}


class SavedTensor(_Record):
    name: str
    nbytes: Count | Amount
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    copy_seconds: Amount | None = None
    sized_by: str = SHAPE
    hashed_bytes: Count | None = None


class SavedFigures(_Record):
    """Lists are in the order of the cluster's devices."""

    sources: list[str]
    launch: list[Amount] | None = None
    link_latency: list[list[Amount]] | None = None
    link_bandwidth: list[list[Rate | None]] | None = None  # null: no limit
    cut_seconds: dict[str, Amount] | None = None  # by tensor
    error: list[tuple[Amount, Amount] | None] = []


class SavedProblem(_Record):
    format: str
    version: int
    name: str
    objective: Literal["latency", "throughput"]
    cluster: dict[str, Any]  # the tables of a cluster file
    costs: SavedFigures
    ops: list[SavedOp]
    tensors: list[SavedTensor]
    weights: dict[str, Count | Amount]
    outputs: list[str]
    notes: tuple[str, ...] = ()


def read_saved_problem(path: str, document: Mapping[str, Any]) -> Graph:
    check_version(document.get("version"), VERSION, "problem")
    saved = checked(document, SavedProblem, "saved problem")
    check_size(len(saved.ops))
    costs = SavedCosts(saved.objective, msgspec.structs.asdict(saved.costs))
    return Graph(
        map(_op, saved.ops),
        (Tensor(**msgspec.structs.asdict(tensor)) for tensor in saved.tensors),
        weights={name: byte_count(name, size) for name, size in saved.weights.items()},
        outputs=saved.outputs,
        name=saved.name,
        source=Source("problem", origin=path, cluster=saved.cluster, notes=saved.notes, saved=costs),
    )


def _op(saved: SavedOp) -> Op:
    with naming(f"op {saved.name!r}"):
        return Op(**msgspec.structs.asdict(saved) | op_times(saved.seconds))
