"""The nodes that a policy places: a coarsened problem, and the way back from its nodes to ops."""

from functools import cached_property

import numpy as np

from placement.envs.problem.problem import Problem
from placement.graphs.coarsening import coarsen
from placement.graphs.paths import paths_after

TINY_SECONDS = 1e-12


class Nodes:
    """Nodes are in a topological order: with `renumbers`, the longest remaining path first.

    Whatever devices the nodes get, `expand` keeps op support, pins and keep-together groups.
    """

    def __init__(self, problem: Problem, coarsening: str, most: int, renumbers: bool = True) -> None:
        self.problem = problem
        t = problem.tables
        least = np.where(problem.allowed, problem.seconds, np.inf).min(axis=1)
        slowness = np.where(problem.allowed, problem.seconds, 0).sum(axis=0) / (
            least @ problem.allowed + TINY_SECONDS
        )
        # The devices, fastest first. An op that may not run on its node's device takes the first that it may.
        self.ranking = np.argsort(np.where(problem.allowed.any(axis=0), slowness, np.inf), kind="stable")
        self._fallback = self.ranking[problem.allowed[:, self.ranking].argmax(axis=1)].astype(np.int32)
        self._is_free = bool(problem.allowed.all())

        kinds = None if self._is_free else np.unique(problem.allowed, axis=0, return_inverse=True)[1].ravel()
        coarse = coarsen(problem.graph, coarsening, most=most, work=least, kinds=kinds)
        if renumbers:
            after = paths_after(coarse.edges, coarse.total(least))
            coarse = coarse.relabelled(np.argsort(np.argsort(-after, kind="stable")))
        self.coarse, self.count = coarse, coarse.count

        first_node = np.full(len(t.member_ptr) - 1, self.count)
        np.minimum.at(first_node, problem.groups, coarse.node_of)
        self._decider = first_node[problem.groups]  # (ops,) the node whose device the op takes
        # (nodes,) the node itself, or an earlier one that decides for its ops because they are kept together.
        self.follows = np.zeros(self.count, np.int32)
        np.maximum.at(self.follows, coarse.node_of, self._decider)

        self.allowed = np.zeros((self.count, len(problem.cluster)), np.bool_)
        np.logical_or.at(self.allowed, self._decider, problem.allowed)
        self.allowed = self.allowed[self.follows]
        fallback_seconds = problem.seconds[np.arange(len(least)), self._fallback]
        seconds = np.where(problem.allowed, problem.seconds, fallback_seconds[:, None])
        self.seconds = np.stack([coarse.total(column) for column in seconds.T], axis=1)  # (nodes, devices)
        arrays = problem.graph.arrays
        self.held_bytes = coarse.total(arrays.op_weight_bytes + arrays.state_bytes)
        self.output_bytes = arrays.op_output_bytes[coarse.last_ops]
        self.work = float(least.sum()) or 1.0  # seconds, with each op on its fastest device
        self.unit = self.work / self.count  # the seconds in which observations count

    @cached_property
    def home(self) -> np.ndarray:
        """(nodes,) the fastest device that each node may use: as near to unsplit as the limits allow."""
        return self.ranking[self.allowed[:, self.ranking].argmax(axis=1)].astype(np.int32)

    @cached_property
    def deciders(self) -> np.ndarray:
        """The nodes that follow no other."""
        return np.flatnonzero(self.follows == np.arange(self.count))

    def random_choices(self, rng: np.random.Generator) -> np.ndarray:
        """(nodes,) allowed devices."""
        return np.where(self.allowed, rng.random(self.allowed.shape), -1).argmax(axis=1)

    def expand(self, choices: np.ndarray) -> np.ndarray:
        """(placements, ops) devices from (placements, nodes) ones."""
        devices = np.take(choices.astype(np.int32, copy=False), self._decider, axis=1)
        if self._is_free:
            return devices
        return self.keep_allowed(devices)

    def keep_allowed(self, devices: np.ndarray) -> np.ndarray:
        """Send each op that may not run on its device to the fastest one where it may."""
        return np.where(self.problem.allowed[np.arange(devices.shape[1]), devices], devices, self._fallback)
