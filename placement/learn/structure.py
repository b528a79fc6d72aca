"""A graph's wiring, in the forms that encoders ask for. Each is worked out once, on first use."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from placement.graphs.paths import paths_after, paths_before
from placement.graphs.support.loops import compiled, sized

SIZE_CLASSES = 8
EDGE_FEATURES = 6
UNREACHED = 2**62


class Level(NamedTuple):
    """One step down the graph and one up it, taken together.

    Numbers index the rows of a table with a half for each direction. A half has a row for each node, then one
    that stays zero and stands for no source, then one that takes the results of padding.
    """

    nodes: Tensor  # (2 * k,) padded
    sources: Tensor  # (2, k, most) the nodes that each one reads, padded
    edges: Tensor  # (2, k, most) the edges to them, padded with one past the last
    padding: Tensor  # (2, k, most, 1) 0, or -inf where padded


class Anchors(NamedTuple):
    """Random sets of nodes: the first half as seen looking upstream, the second looking downstream."""

    closest: Tensor  # (nodes, sets) the set's closest member
    nearness: Tensor  # (nodes, sets, 1) 1 / (hops + 1); 0 where no member can be reached
    classes: Tensor  # (2 * SIZE_CLASSES, sets) averages over the sets of one size and direction


class Structure:
    """`edges` is (2, edges) with sources above targets, and `count` the nodes, in topological order.

    `edge_features` is (edges, EDGE_FEATURES), and `attributes` has the user's own (nodes,) columns by name.
    """

    # What it shows of the devices, which an Instance fills in.
    seconds: Tensor  # (nodes, devices) in mean node times
    allowed: Tensor  # (nodes, devices) bool
    devices: Tensor  # (devices, DEVICE_COLUMNS)
    links: Tensor  # (devices, devices, 3): latency, seconds for a mean node's bytes, and shared cores

    def __init__(
        self,
        edges: np.ndarray,
        count: int,
        edge_features: np.ndarray,
        attributes: Mapping[str, np.ndarray],
        anchor_sets: int,
        device: torch.device,
    ) -> None:
        self._edges, self._anchor_sets, self._device = edges, anchor_sets, device
        self.count = count
        self.edges = self.tensor(edges)
        self.reversed_edges = self.edges.flip(0)
        self.edge_features = self.tensor(edge_features)
        self.attributes = {name: self.tensor(values.copy()) for name, values in attributes.items()}

    def tensor(self, values: np.ndarray) -> Tensor:
        """On the network's device, as float32 or int64."""
        kind = {"f": torch.float32, "b": torch.bool}.get(values.dtype.kind, torch.int64)
        return torch.as_tensor(np.ascontiguousarray(values)).to(self._device, kind)

    def repeated(self, times: int) -> "Structure":
        """So many copies side by side, as PyG batches graphs."""
        edges = np.hstack([self._edges + copy * self.count for copy in range(times)])
        features = np.tile(self.edge_features.detach().cpu().numpy(), (times, 1))
        copies = Structure(edges, times * self.count, features, {}, self._anchor_sets, self._device)
        copies.attributes = {name: values.repeat(times) for name, values in self.attributes.items()}
        copies.seconds, copies.allowed = self.seconds.repeat(times, 1), self.allowed.repeat(times, 1)
        copies.devices, copies.links = self.devices, self.links
        return copies

    @cached_property
    def gcn_weights(self) -> Tensor:
        """(edges, 1) one over the root of both ends' degrees, whichever way the edge is followed."""
        degrees = 1 + np.bincount(self._edges.ravel(), minlength=self.count)
        return self.tensor(degrees[self._edges].prod(axis=0)[:, None] ** -0.5)

    @cached_property
    def both_ways(self) -> Tensor:
        """(2, 2 * edges) over a table in which node v has row 2v going down, and 2v + 1 going up."""
        return torch.cat([2 * self.edges, 2 * self.reversed_edges + 1], dim=1)

    @cached_property
    def kinship(self) -> np.ndarray:
        return relatives_of(self._edges, self.count)

    @cached_property
    def relatives(self) -> Tensor:
        """(3, nodes, nodes) means over those sets, times the root of their share of the graph."""
        sizes = self.kinship.sum(axis=2, keepdims=True, dtype=np.float32)
        return self.tensor(self.kinship * (np.sqrt(sizes / self.count) / sizes.clip(1)))

    @cached_property
    def anchors(self) -> Anchors:
        """Sets of half the nodes, of a quarter, and so on. The draw is fixed."""
        rng = np.random.default_rng(0)
        m = max(1, self.count.bit_length() - 1)
        sizes = [
            max(1, self.count >> halvings)
            for halvings in range(1, m + 1)
            for _ in range(self._anchor_sets or m)
        ]
        members = np.zeros((len(sizes), sizes[0]), np.int64)
        # A key is hops * count + the member's place in its set.
        keys = np.full((2, self.count, len(sizes)), UNREACHED)
        for number, size in enumerate(sizes):
            members[number, :size] = rng.choice(self.count, size, replace=False)
            keys[:, members[number, :size], number] = np.arange(size)
        for table, edges in zip(keys, (self._edges, self._edges[::-1, ::-1]), strict=True):
            sized(_spread, edges.shape[1] * len(sizes))(np.ascontiguousarray(edges, np.int64), table)
        keys = np.hstack(list(keys))
        hops, place = np.divmod(np.where(keys < UNREACHED, keys, 0), self.count)
        halvings = (
            np.array([(self.count // size).bit_length() - 1 for size in sizes]).clip(1, SIZE_CLASSES) - 1
        )
        of_class = np.arange(2 * SIZE_CLASSES)[:, None] == np.concatenate([halvings, halvings + SIZE_CLASSES])
        return Anchors(
            self.tensor(members[np.tile(np.arange(len(sizes)), 2), place]),
            self.tensor(((keys < UNREACHED) / (hops + 1))[..., None]),
            self.tensor(of_class / of_class.sum(axis=1, keepdims=True).clip(1)),
        )

    @cached_property
    def levels(self) -> list[Level]:
        """A node's sources all lie in earlier levels."""
        half, ones, ways = self.count + 2, np.ones(self.count), (self._edges, self._edges[::-1])
        depths = paths_before(self._edges, ones), paths_after(self._edges, ones) - 1
        levels = []
        for sides in zip(*map(_by_depth, ways, depths), strict=True):
            most = max(1, *(len(read) for side in sides for read in side.values()))
            nodes = np.full((2, max(map(len, sides))), self.count + 1)
            sources = np.full((*nodes.shape, most), self.count)
            edges = np.full(sources.shape, self._edges.shape[1])
            for way, side in enumerate(sides):
                for row, (node, read) in enumerate(side.items()):
                    nodes[way, row], sources[way, row, : len(read)] = node, ways[way][0, read]
                    edges[way, row, : len(read)] = read
            padding = np.where((sources == self.count) & (np.arange(most) > 0), -np.inf, 0.0)[..., None]
            nodes[1] += half
            sources[1] += half
            levels.append(Level(*map(self.tensor, (nodes.ravel(), sources, edges, padding))))
        return levels


def relatives_of(edges: np.ndarray, count: int) -> np.ndarray:
    """(3, nodes, nodes) bool: each node's ancestors, its descendants, and the nodes beside it."""
    above, itself = np.eye(count, dtype=np.bool_), np.eye(count, dtype=np.bool_)
    for source, target in edges.T.tolist():
        above[target] |= above[source]
    return np.stack([above & ~itself, above.T & ~itself, ~(above | above.T)])


@compiled
def _spread(edges: np.ndarray, keys: np.ndarray) -> None:
    """Give each node the least key of the nodes before it, one hop further for each edge."""
    for edge in range(edges.shape[1]):
        for column in range(keys.shape[1]):
            further = keys[edges[0, edge], column] + len(keys)
            if further < keys[edges[1, edge], column]:
                keys[edges[1, edge], column] = further


def _by_depth(edges: np.ndarray, depth: np.ndarray) -> list[dict[int, list[int]]]:
    """For each depth, its nodes and the edges into them."""
    levels: list[dict[int, list[int]]] = [{} for _ in range(int(depth.max()) + 1)]
    for node, level in enumerate(depth.astype(int).tolist()):
        levels[level][node] = []
    for edge, target in enumerate(edges[1].tolist()):
        levels[int(depth[target])][target].append(edge)
    return levels
