"""A graph's wiring, in the forms that encoders ask for. Each is worked out once, on first use."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

SIZE_CLASSES = 8


class Level(NamedTuple):
    """One step down the graph and one up it, taken together.

    Numbers index the rows of a table with a half for each direction. A half has a row for each node, then one
    that stays zero and stands for no source, then one that takes the results of padding.
    """

    nodes: Tensor  # (2 * k,) padded
    sources: Tensor  # (2, k, most) the nodes that each one reads, padded
    padding: Tensor  # (2, k, most, 1) 0, or -inf where padded


class Anchors(NamedTuple):
    """Random sets of nodes: the first half as seen looking upstream, the second looking downstream."""

    closest: Tensor  # (nodes, sets) the set's closest member
    nearness: Tensor  # (nodes, sets, 1) 1 / (hops + 1); 0 where no member can be reached
    classes: Tensor  # (2 * SIZE_CLASSES, sets) averages over the sets of one size and direction


class Structure:
    """`edges` is (2, edges) with sources above targets, and `count` the nodes, in topological order.

    The node-by-node tables here are over coarse nodes, whose number Settings.max_nodes bounds.
    """

    def __init__(self, edges: np.ndarray, count: int, device: torch.device) -> None:
        self._edges, self._device = edges, device
        self.count = count
        self.edges = self.tensor(edges)
        self.reversed_edges = self.edges.flip(0)

    def tensor(self, values: np.ndarray) -> Tensor:
        """On the network's device, as float32 or int64."""
        kind = {"f": torch.float32, "b": torch.bool}.get(values.dtype.kind, torch.int64)
        return torch.as_tensor(np.ascontiguousarray(values)).to(self._device, kind)

    @cached_property
    def gcn_weights(self) -> Tensor:
        """(edges,) one over the root of both ends' degrees, whichever way the edge is followed."""
        both = torch.cat([self.edges, self.reversed_edges], dim=1)
        return gcn_norm(both, num_nodes=self.count)[1][: self.edges.shape[1]]

    @cached_property
    def _hops(self) -> np.ndarray:
        """[u, v]: edges from u down to v."""
        ones = np.ones(self._edges.shape[1])
        matrix = csr_array((ones, tuple(self._edges.astype(np.int32))), shape=(self.count, self.count))
        return shortest_path(matrix, method="D", unweighted=True).astype(np.float32)

    @cached_property
    def relatives(self) -> tuple[Tensor, Tensor]:
        """(3, nodes, nodes) means over ancestors, descendants and the rest; the roots of their shares."""
        itself = np.eye(self.count, dtype=np.bool_)
        below = np.isfinite(self._hops) & ~itself
        sets = np.stack([below.T, below, ~(below | below.T | itself)]).astype(np.float32)
        sizes = sets.sum(axis=2, keepdims=True)
        return self.tensor(sets / sizes.clip(1)), self.tensor(np.sqrt(sizes / self.count))

    @cached_property
    def anchors(self) -> Anchors:
        """With m = log2(nodes), m sets each of half the nodes, a quarter, and so on. The draw is fixed."""
        rng = np.random.default_rng(0)
        m = max(1, self.count.bit_length() - 1)
        sizes = [max(1, self.count >> halvings) for halvings in range(1, m + 1) for _ in range(m)]
        sets = [rng.choice(self.count, size, replace=False) for size in sizes]
        closest, hops, classes = [], [], []
        for direction, distances in enumerate((self._hops.T, self._hops)):
            for members in sets:
                closest.append(members[distances[:, members].argmin(axis=1)])
                hops.append(distances[:, members].min(axis=1))
                halvings = (self.count // len(members)).bit_length() - 1
                classes.append(direction * SIZE_CLASSES + min(max(halvings, 1), SIZE_CLASSES) - 1)
        of_class = np.arange(2 * SIZE_CLASSES)[:, None] == classes
        return Anchors(
            self.tensor(np.stack(closest, axis=1)),
            self.tensor(1 / (np.stack(hops, axis=1)[..., None] + 1)),
            self.tensor(of_class / of_class.sum(axis=1, keepdims=True).clip(1)),
        )

    @cached_property
    def levels(self) -> list[Level]:
        """A node's sources all lie in earlier levels."""
        order, half = range(self.count), self.count + 2
        levels = []
        for sides in zip(
            _by_depth(self._edges, order), _by_depth(self._edges[::-1], order[::-1]), strict=True
        ):
            most = max(1, *(len(read) for side in sides for read in side.values()))
            nodes = np.full((2, max(map(len, sides))), self.count + 1)
            sources = np.full((*nodes.shape, most), self.count)
            for way, side in enumerate(sides):
                for row, (node, read) in enumerate(side.items()):
                    nodes[way, row], sources[way, row, : len(read)] = node, read
            padding = np.where((sources == self.count) & (np.arange(most) > 0), -np.inf, 0.0)[..., None]
            nodes[1] += half
            sources[1] += half
            levels.append(Level(*map(self.tensor, (nodes.ravel(), sources, padding))))
        return levels


def _by_depth(edges: np.ndarray, order: range) -> list[dict[int, list[int]]]:
    """For each depth, its nodes and their sources."""
    sources: list[list[int]] = [[] for _ in order]
    for source, target in edges.T.tolist():
        sources[target].append(source)
    depth = [0] * len(order)
    for node in order:
        depth[node] = max((depth[source] + 1 for source in sources[node]), default=0)
    levels: list[dict[int, list[int]]] = [{} for _ in range(max(depth) + 1)]
    for node in order:
        levels[depth[node]][node] = sources[node]
    return levels
