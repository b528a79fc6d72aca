"""One problem as a network sees it. Times are in units of the mean node's, so that any scale looks alike."""

import numpy as np
import torch

from placement.envs.gym.nodes import Nodes, longest_paths
from placement.envs.problem import Problem
from placement.graphs.arrays import row_numbers
from placement.graphs.features import FEATURES, structural_features
from placement.learn.settings import Settings
from placement.learn.structure import Structure

OPS_PER_BATCH = 1_000_000  # bounds the memory and time of one batch on a large problem
COST_COLUMNS = 12
DEVICE_RANKS = 16
DEVICE_COLUMNS = 5 + DEVICE_RANKS


def feature_columns(settings: Settings) -> int:
    return COST_COLUMNS + sum(FEATURES[name][0] for name in settings.features)


class Instance:
    def __init__(self, problem: Problem, settings: Settings, device: torch.device) -> None:
        self.problem = problem
        self.nodes = nodes = Nodes(problem, settings.coarsening, settings.max_nodes)
        self.unit = nodes.work / nodes.count
        self.largest_batch = max(4, OPS_PER_BATCH // (len(problem.graph) + nodes.allowed.size))
        self.structure = Structure(nodes.coarse.edges, nodes.count, device)
        self.tensor = self.structure.tensor
        # Nodes of one kind may run on the same devices. A group holds only one kind.
        self.kinds = np.unique(nodes.allowed, axis=0, return_inverse=True)[1].ravel()
        self.recorded_copies, self.edge_bytes = _edge_costs(nodes)
        t, count = problem.tables, len(problem.cluster)
        remote = ~np.eye(count, dtype=np.bool_) if count > 1 else np.ones((1, 1), np.bool_)
        latency, seconds_per_byte = t.latency[:-1, :-1][remote], t.seconds_per_byte[:-1, :-1][remote]
        # (edges,) what a cut typically costs
        self.cut_seconds = np.median(t.launch) + np.where(
            self.recorded_copies >= 0,
            self.recorded_copies,
            np.median(latency) + self.edge_bytes * np.median(seconds_per_byte),
        )
        # No placement that fits is much slower than this.
        self.ceiling = nodes.seconds.max(axis=1).sum() + 2 * self.cut_seconds.sum() + nodes.work
        structural = structural_features(nodes.coarse, settings.features)
        self.features = self.tensor(np.hstack([self._cost_features(), structural]))
        self.device_features = self.tensor(self._device_features())

    def _cost_features(self) -> np.ndarray:
        nodes, coarse = self.nodes, self.nodes.coarse
        own = nodes.seconds.min(axis=1)
        after = longest_paths(coarse, own, downstream=True)
        before = longest_paths(coarse, own, downstream=False)
        source, target = coarse.edges
        sends, receives, lead, lag = np.zeros((4, nodes.count))
        np.maximum.at(sends, source, self.cut_seconds)
        np.maximum.at(receives, target, self.cut_seconds)
        # How much shorter this node's path is than that of a sibling, or of another input of its reader.
        np.maximum.at(lead, target, (after - own)[source] - after[target])
        np.maximum.at(lag, source, (before - own)[target] - before[source])
        times = np.stack([own, sends, receives, lead, lag, after.max() - (before + after - own)], axis=1)
        capacity = max(self.problem.tables.capacity.min(), 1.0)
        facts = [
            (np.log1p(sends / self.unit) - np.log1p(receives / self.unit)),
            after / (after.max() or 1.0),
            np.full(nodes.count, np.log(nodes.work / (after.max() or nodes.work))),
            np.minimum(8 * (nodes.held_bytes + nodes.output_bytes) / capacity, 4.0),
            nodes.allowed.mean(axis=1) - 1,
            nodes.follows != np.arange(nodes.count),
        ]
        return np.column_stack([np.log1p(times.clip(0) / self.unit), *facts])

    def _device_features(self) -> np.ndarray:
        nodes, t = self.nodes, self.problem.tables
        facts = [
            np.log(nodes.seconds.sum(axis=0).clip(nodes.work) / nodes.work),
            np.log1p(t.launch / self.unit),
            np.log1p(nodes.held_bytes.sum() / t.capacity.clip(1.0)).clip(max=4),
            np.log1p(np.diff(t.rival_ptr)),
            nodes.allowed.mean(axis=0) - 1,
        ]
        return np.column_stack([*facts, np.eye(DEVICE_RANKS)[np.argsort(nodes.ranking) % DEVICE_RANKS]])


def _edge_costs(nodes: Nodes) -> tuple[np.ndarray, np.ndarray]:
    """For each edge, a recorded copy time or -1, and its bytes."""
    arrays, coarse = nodes.problem.graph.arrays, nodes.coarse
    recorded = np.full(len(coarse.node_of), -1.0)
    np.maximum.at(recorded, row_numbers(arrays.output_ptr), nodes.problem.tables.copy_seconds[arrays.outputs])
    return recorded[coarse.last_ops[coarse.edges[0]]], coarse.edge_bytes
