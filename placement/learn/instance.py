"""One problem as a network reads it, made from an observation alone. Times are in mean node times."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from placement.envs.gym.observation import COST_COLUMNS, NODE_COLUMNS, fold_delays
from placement.graphs.features import FEATURES
from placement.graphs.support.errors import InputError, some
from placement.learn.settings import MethodSettings
from placement.learn.structure import Structure

DEVICE_RANKS = 16
DEVICE_COLUMNS = 5 + DEVICE_RANKS
RANKS_COMPARED = 3
CONTEXT_COLUMNS = 2 * RANKS_COMPARED + 6
KEPT_NODES = 1_000_000  # in an InstanceCache

Names = Mapping[str, Sequence[str]]  # an environment's `columns`


def feature_names(settings: MethodSettings) -> list[str]:
    return [*COST_COLUMNS, *(f"{name}_{i}" for name in settings.features for i in range(FEATURES[name][0]))]


def _fingerprint(observation: Mapping[str, Any], row: int) -> str:
    """Of the problem that one row of a vector environment's observation shows."""
    hashed = hashlib.sha1(usedforsecurity=False)
    for table in (
        *observation["graph"][row],
        *(observation[name][row] for name in ("devices", "links")),
        fold_delays(observation["problem"][row, None]),  # stored baselines are keyed by this form
    ):
        hashed.update(b"" if table is None else np.ascontiguousarray(table).data)
    return hashed.hexdigest()[:16]


class Instance:
    """Of the first row of a vector environment's observation."""

    def __init__(
        self, observation: Mapping[str, Any], names: Names, settings: MethodSettings, device: torch.device
    ) -> None:
        graph, self.settings = observation["graph"][0], settings
        present = observation["devices"][0][:, names["devices"].index("is_present")] > 0
        self._nodes = dict(zip(names["nodes"], graph.nodes.T, strict=True))
        self._devices = dict(zip(names["devices"], observation["devices"][0][present].T, strict=True))
        self._problem = dict(zip(names["problem"], observation["problem"][0].tolist(), strict=True))
        rivals = observation["links"][0][:-1, :, names["links"].index("shares_cores")][present].sum(axis=1)
        edges = np.zeros((0, len(names["edges"])), np.float32) if graph.edges is None else graph.edges

        self.count, self.ops, width = len(graph.nodes), round(self._problem["ops"]), range(present.sum())
        self.seconds = self._table([f"seconds_{i}" for i in width])  # (nodes, devices)
        self.allowed = self._table([f"allowed_{i}" for i in width]) > 0
        self.follows = self._nodes["follows"].astype(np.int64)  # the node that decides for it
        self.held_bytes, self.inverse_memory = self._nodes["held_bytes"], self._devices["inverse_memory"]
        self.edges = (
            np.zeros((2, 0), np.int64) if graph.edges is None else graph.edge_links.T.astype(np.int64)
        )
        self.degrees = np.stack([np.bincount(ends, minlength=self.count) for ends in self.edges])
        self.cut_seconds = edges[:, names["edges"].index("cut_seconds")]
        self.links = observation["links"][0][np.ix_(width, width)]
        self.via_host, self.is_sequential, self.is_throughput = (
            bool(self._problem[name]) for name in ("via_host", "is_sequential", "is_throughput")
        )
        self.is_pipeline = bool(self.is_throughput or self._devices["inverse_max_stages"].any())
        # Nodes of one kind may run on the same devices. A group holds only one kind.
        self.kinds = np.zeros(self.count, np.int64)
        if not self.allowed.all():
            self.kinds = np.unique(self.allowed, axis=0, return_inverse=True)[1].ravel()

        edge_features, self.is_dear_cut = self._edge_features(
            edges[:, names["edges"].index("border_seconds")]
        )
        known = {*COST_COLUMNS, *NODE_COLUMNS}
        own = {
            name: column
            for name, column in self._nodes.items()
            if name not in known and name.rpartition("_")[0] not in (*FEATURES, "seconds", "allowed")
        }
        self.structure = Structure(
            self.edges, self.count, edge_features * settings.edge_features, own, settings.anchors, device
        )
        self.tensor = self.structure.tensor
        self.features = self.tensor(self._table(feature_names(settings)))
        self.context = self.tensor(np.column_stack([self._context(), self._table(settings.attributes)]))
        self.device_features = self.tensor(self._device_features(rivals))
        self.ranks = self.tensor(self._devices["rank"].copy())
        shown = self.structure
        shown.seconds, shown.allowed = self.tensor(self.seconds), self.tensor(self.allowed)
        shown.devices, shown.links = self.device_features, self.tensor(self.links)

    def _table(self, names: Sequence[str]) -> np.ndarray:
        if missing := [name for name in names if name not in self._nodes]:
            raise InputError(
                f"the policy reads the node columns {some(missing)}, which the environment lacks"
            )
        return np.array([self._nodes[name] for name in names], np.float32).reshape(len(names), self.count).T

    def _edge_features(self, border: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also whether a cut is dear: in a chain, and dearer than the cut and the op before it."""
        (source, target), cut = self.edges, self.cut_seconds * (1 + self.via_host) + border
        slowest, received = np.where(self.allowed, self.seconds, 0).max(axis=1), np.zeros(self.count)
        np.add.at(received, target, cut)
        in_chain = (self.degrees[0, source] == 1) & (self.degrees[1, target] == 1)
        is_dear = in_chain & (cut >= 0.999 * received[source]) & (cut > 2 * slowest[source])
        share = cut / (cut + slowest[source] + slowest[target] + 1e-9)
        columns = (
            np.log1p(cut),
            np.minimum(cut, 4) / 2,
            2 * share - 1,
            in_chain,
            1 / self.degrees[0, source],
            is_dear,
        )
        return np.column_stack(columns).astype(np.float32), is_dear

    def _context(self) -> np.ndarray:
        """A node's extra time on each of the few devices after the fastest, and the cost model."""
        ranking = np.argsort(self._devices["rank"])
        ranked = np.where(self.allowed, self.seconds, 100 + self.seconds)[:, ranking[: RANKS_COMPARED + 1]]
        slower = np.pad(ranked[:, 1:] - ranked[:, :1], ((0, 0), (0, RANKS_COMPARED + 1 - ranked.shape[1])))
        facts: list[float] = [self.via_host, self.is_sequential, self.is_throughput]
        facts += [self._devices["inverse_max_stages"].max(), np.log(len(ranking)) - 1]
        facts.append(min(np.log1p(self.held_bytes.sum() * self.inverse_memory.max()), 3))
        return np.column_stack([np.arcsinh(slower), np.tanh(4 * slower), np.tile(facts, (self.count, 1))])

    def _device_features(self, rivals: np.ndarray) -> np.ndarray:
        facts = [
            np.log(self.seconds.sum(axis=0).clip(self.count) / self.count),
            np.log1p(self._devices["launch"]),
            np.log1p(self.held_bytes.sum() * self.inverse_memory).clip(max=4),
            np.log1p(rivals),
            self.allowed.mean(axis=0) - 1,
        ]
        return np.column_stack(
            [*facts, np.eye(DEVICE_RANKS)[self._devices["rank"].astype(int) % DEVICE_RANKS]]
        )


class InstanceCache:
    """Training meets the same problems again and again, so the latest instances are kept."""

    def __init__(self, names: Names, settings: MethodSettings, device: torch.device) -> None:
        self._names, self._settings, self._device = names, settings, device
        self._instances: dict[str, Instance] = {}
        self._nodes = 0

    def read(self, observation: Mapping[str, Any]) -> tuple[str, Instance]:
        """The fingerprint of the one problem that all rows show, and its instance."""
        key, graphs = _fingerprint(observation, 0), observation["graph"]
        others = (row for row, graph in enumerate(graphs) if graph is not graphs[0])
        if any(_fingerprint(observation, row) != key for row in others):
            raise InputError(
                "environments that get the same seed must show the same problem, since each is the others' "
                "baseline; give all of them the whole list or distribution as problem="
            )
        if key not in self._instances:
            self._nodes += len(graphs[0].nodes)
            while self._instances and self._nodes > KEPT_NODES:
                self._nodes -= self._instances.pop(next(iter(self._instances))).count
            self._instances[key] = Instance(observation, self._names, self._settings, self._device)
        return key, self._instances[key]
