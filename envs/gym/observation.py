"""The part of an observation that shows the problem: all that the reward depends on.

Times are in units of the mean node's and sizes in units of the mean node's bytes, so that any scale looks
alike. The `problem` row gives both units. Devices are padded with zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from placement.envs.gym.nodes import Nodes
from placement.envs.gym.options import Feature, feature_name
from placement.envs.simulator.cost_model import seconds_over_link
from placement.graphs.arrays import row_numbers
from placement.graphs.features import FEATURES, structural_features
from placement.graphs.paths import paths_after, paths_before
from placement.graphs.support.errors import InputError

LIMIT = 1e30
COST_COLUMNS = (
    *("log_seconds", "log_cut_out", "log_cut_in"),  # its least time, and its costliest edges
    *("log_lead", "log_lag"),  # how much shorter its path is than a sibling's, and than a fellow input's
    *("log_slack", "cut_growth", "path_left", "log_parallelism", "memory_share", "restricted", "is_follower"),
)
NODE_COLUMNS = ("held_bytes", "output_bytes", "follows")
EDGE_COLUMNS = (
    "cut_seconds",  # what a cut typically costs
    "bytes",
    "copy_seconds",  # a recorded time that replaces the link's, or -1
    "border_seconds",  # paid whenever a stage ends here
)
DEVICE_COLUMNS = (
    *("is_present", "launch", "rank"),  # rank 0 is the fastest
    *("inverse_memory", "inverse_max_stages"),  # 0 where there is no limit
    *("is_parallel", "is_host"),
)
LINK_COLUMNS = ("latency", "seconds_per_byte", "shares_cores")  # the last row and column are a relaying host
PROBLEM_COLUMNS = (
    *("unit_seconds", "unit_bytes", "ops", "via_host", "is_sequential", "is_throughput"),
    "has_delays",  # no tensor waits for another
)


def box(*shape: int) -> spaces.Box:
    return spaces.Box(-LIMIT, LIMIT, shape, np.float32)


@dataclass(frozen=True)
class ObservationLayout:
    """The sizes and columns that all problems of an environment share."""

    nodes: int
    devices: int
    features: tuple[Feature, ...]

    @cached_property
    def columns(self) -> dict[str, tuple[str, ...]]:
        features = [
            f"{name}_{i}" if name in FEATURES else name
            for name in map(feature_name, self.features)
            for i in range(FEATURES[name][0] if name in FEATURES else 1)
        ]
        by_device = [f"{name}_{i}" for name in ("seconds", "allowed") for i in range(self.devices)]
        nodes = (*COST_COLUMNS, *features, *NODE_COLUMNS, *by_device)
        if len(set(nodes)) < len(nodes):
            raise InputError(f"two features are called {max(nodes, key=nodes.count)!r}")
        names = nodes, EDGE_COLUMNS, DEVICE_COLUMNS, LINK_COLUMNS, PROBLEM_COLUMNS
        return dict(zip(("nodes", "edges", "devices", "links", "problem"), names, strict=True))

    def spaces(self) -> dict[str, spaces.Space]:
        return {
            "graph": spaces.Graph(box(len(self.columns["nodes"])), box(len(EDGE_COLUMNS))),
            "devices": box(self.devices, len(DEVICE_COLUMNS)),
            "links": box(self.devices + 1, self.devices + 1, len(LINK_COLUMNS)),
            "problem": box(len(PROBLEM_COLUMNS)),
        }


def edge_seconds(nodes: Nodes) -> np.ndarray:
    """(3, edges): what a cut typically costs, a recorded copy time or -1, and the cost of ending a stage."""
    t, arrays, coarse = nodes.problem.tables, nodes.problem.graph.arrays, nodes.coarse
    by_op = np.full((2, len(coarse.node_of)), [[-1.0], [0.0]])
    for row, values in zip(by_op, (t.copy_seconds, t.cut_seconds), strict=True):
        np.maximum.at(row, row_numbers(arrays.output_ptr), values[arrays.outputs])
    recorded, border = by_op[:, coarse.last_ops[coarse.edges[0]]]
    _take_own_times(nodes, recorded)
    count = len(t.launch)
    remote = ~np.eye(count, dtype=np.bool_) if count > 1 else np.ones((1, 1), np.bool_)
    latency, seconds_per_byte = (
        np.median(table[:-1, :-1][remote]) for table in (t.latency, t.seconds_per_byte)
    )
    typical = np.median(t.launch) + seconds_over_link(coarse.edge_bytes, recorded, latency, seconds_per_byte)
    return np.stack([typical, recorded, border])


def _take_own_times(nodes: Nodes, recorded: np.ndarray) -> None:
    """Where an op gives each reader a tensor of its own, an edge has that tensor's time."""
    g, coarse = nodes.problem.graph.arrays, nodes.coarse
    maker, target = g.producer[g.inputs], coarse.node_of[row_numbers(g.input_ptr)]
    source = coarse.node_of[maker]
    crosses = (maker == coarse.last_ops[source]) & (source != target)
    keys = coarse.edges[1] * coarse.count + coarse.edges[0]  # sorted, as the edges are
    edge = np.searchsorted(keys, (target * coarse.count + source)[crosses])
    recorded[edge] = -1.0
    np.maximum.at(recorded, edge, nodes.problem.tables.copy_seconds[g.inputs[crosses]])


def observe_problem(nodes: Nodes, edges: np.ndarray, layout: ObservationLayout) -> dict[str, Any]:
    """`edges` is the result of `edge_seconds`. The arrays are read-only, so that episodes can share them."""
    t, coarse = nodes.problem.tables, nodes.coarse
    unit = nodes.unit
    size = max(float(np.mean(nodes.held_bytes + nodes.output_bytes)), 1.0)
    padding = ((0, 0), (0, layout.devices - len(t.launch)))
    node_table = [
        _cost_columns(nodes, edges[0], unit),
        *(_feature_columns(nodes, feature) for feature in layout.features),
        *(nodes.held_bytes / size, nodes.output_bytes / size, nodes.follows),
        *(np.pad(nodes.seconds / unit, padding), np.pad(nodes.allowed, padding)),
    ]
    cut, recorded, border = edges / unit
    edge_table = [cut, coarse.edge_bytes / size, np.where(recorded < 0, -1, recorded), border]
    graph = spaces.GraphInstance(_frozen(np.column_stack(node_table)), None, None)
    if coarse.edges.size:
        graph = graph._replace(
            edges=_frozen(np.column_stack(edge_table)), edge_links=coarse.edges.T.astype(np.int32)
        )
    problem = [unit, size, len(coarse.node_of), t.via_host, t.sequential, t.throughput]
    problem.append(nodes.problem.cluster.transfers == "delays")
    return {
        "graph": graph,
        "devices": _frozen(np.pad(_device_columns(nodes, unit, size), padding[::-1])),
        "links": _frozen(_link_columns(nodes, unit, size, layout.devices)),
        "problem": _frozen(np.array(problem)),
    }


def fold_delays(problem: np.ndarray) -> np.ndarray:
    """Rows of `problem` with delays as a `via_host` of -1. Stored agents fix a flat vector's length."""
    folded = problem[:, :-1].copy()
    folded[:, PROBLEM_COLUMNS.index("via_host")] -= problem[:, -1]
    return folded


def flatten(tables: Sequence[np.ndarray]) -> np.ndarray:
    """One vector, on a scale that suits a plain network."""
    return np.arcsinh(np.concatenate([table.ravel() for table in tables]), dtype=np.float32)


def _frozen(table: np.ndarray) -> np.ndarray:
    table = table.clip(-LIMIT / 2, LIMIT / 2).astype(np.float32)
    table.flags.writeable = False
    return table


def _cost_columns(nodes: Nodes, cut_seconds: np.ndarray, unit: float) -> np.ndarray:
    own, (source, target) = nodes.seconds.min(axis=1), nodes.coarse.edges
    after, before = paths_after(nodes.coarse.edges, own), paths_before(nodes.coarse.edges, own)
    sends, receives, lead, lag = np.zeros((4, nodes.count))
    np.maximum.at(sends, source, cut_seconds)
    np.maximum.at(receives, target, cut_seconds)
    np.maximum.at(lead, target, (after - own)[source] - after[target])
    np.maximum.at(lag, source, before[target] - (before + own)[source])
    times = np.stack([own, sends, receives, lead, lag, after.max() - before - after], axis=1)
    capacity = max(nodes.problem.tables.capacity.min(), 1.0)
    facts = [
        np.log1p(sends / unit) - np.log1p(receives / unit),
        after / (after.max() or 1.0),
        np.full(nodes.count, np.log(nodes.work / (after.max() or nodes.work))),
        np.minimum(8 * (nodes.held_bytes + nodes.output_bytes) / capacity, 4.0),
        nodes.allowed.mean(axis=1) - 1,
        nodes.follows != np.arange(nodes.count),
    ]
    return np.column_stack([np.log1p(times.clip(0) / unit), *facts])


def _feature_columns(nodes: Nodes, feature: Feature) -> np.ndarray:
    """A feature of the user's is averaged over a node's ops. An attribute that an op lacks is 0."""
    coarse, graph, name = nodes.coarse, nodes.problem.graph, feature_name(feature)
    if isinstance(feature, str) and feature in FEATURES:
        return structural_features(coarse, [feature])
    values = np.asarray(
        feature(graph) if callable(feature) else [op.attributes.get(name, 0) for op in graph.ops]
    )
    if values.shape != (len(graph),) or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise InputError(f"the feature {name!r} must be a finite number for each of the {len(graph)} ops")
    return coarse.total(values) / np.bincount(coarse.node_of)


def _device_columns(nodes: Nodes, unit: float, size: float) -> np.ndarray:
    t, devices = nodes.problem.tables, nodes.problem.cluster.devices
    caps = [1 / (device.max_stages or np.inf) for device in devices]
    columns = np.ones(len(devices)), t.launch / unit, np.argsort(nodes.ranking), size / t.capacity.clip(1.0)
    return np.column_stack([*columns, caps, t.parallel, np.arange(len(devices)) == t.host])


def _link_columns(nodes: Nodes, unit: float, size: float, width: int) -> np.ndarray:
    t = nodes.problem.tables
    rivals = np.zeros(t.latency.shape)
    rivals[row_numbers(t.rival_ptr), t.rivals] = 1
    table, used = np.zeros((width + 1, width + 1, len(LINK_COLUMNS))), [*range(len(t.launch)), width]
    table[np.ix_(used, used)] = np.stack([t.latency / unit, t.seconds_per_byte * size / unit, rivals], axis=2)
    return table
