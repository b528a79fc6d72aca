"""Who hears whom in the rounds head: a node's neighbours, and the nodes that may run beside it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from placement.graphs.paths import paths_after, paths_before
from placement.learn.instance import Instance
from placement.learn.structure import EDGE_FEATURES, relatives_of

LEAST_UNIT = 0.3  # in mean node times. Added to a node's own time, so that tiny nodes are not all-or-nothing
TIE_SECONDS = 20.0  # what it costs to part nodes that must stay together
FREE_MEMORY = 0.75  # of a device, which weights can fill before its tensors may not fit
# A node looks for rivals in its own block of the order and the two next to it, so work grows linearly.
BLOCK = 128


class Rivals(NamedTuple):
    """Two weights on each node that is neither above nor below a node: by their shared time, and equal."""

    windows: Tensor  # (blocks, window) the nodes that each block looks at
    weights: Tensor  # (blocks, block * 2, window)

    def total(self, work: Tensor) -> Tensor:
        """(nodes, 2, ...) from the (nodes, ...) work of each."""
        seen = work.flatten(1).index_select(0, self.windows.ravel()).unflatten(0, self.windows.shape)
        return (self.weights @ seen).view(-1, 2, *work.shape[1:])[: len(work)]


class Loads(NamedTuple):
    """A device's memory, and for a pipeline its period. Tables broadcast to (2, nodes, 1, devices)."""

    shares: Tensor  # what each node takes of them
    weights: Tensor  # how strongly it feels them: in proportion to its own share
    free: Tensor  # the load that nobody feels

    def felt(self, odds: Tensor) -> Tensor:
        return self.weights * ((odds * self.shares).sum(dim=1, keepdim=True) - self.free).relu()


class Nets(NamedTuple):
    """Where devices take turns, a tensor costs one transfer however many read it, so its edges act as one.

    Messages go down each edge, and then up each.
    """

    of_edge: Tensor  # (edges,) the first edge that carries the same tensor
    share: Tensor  # (2 * edges, 1, 1) going up, one over the tensor's readers

    def whole(self, heard: Tensor) -> Tensor:
        """What the sender of each message heard from the whole net."""
        from_readers, from_maker = heard.chunk(2)
        return torch.cat([self._total(from_readers), from_maker])

    def of_the_others(self, messages: Tensor) -> Tensor:
        """For the receiver of each message, the sum of those that the net's other nodes send."""
        down, up = messages.chunk(2)
        readers = self._total(up)
        return torch.cat([down + readers - up, readers])

    def _total(self, by_edge: Tensor) -> Tensor:
        return torch.zeros_like(by_edge).index_add_(0, self.of_edge, by_edge).index_select(0, self.of_edge)


class Wiring(NamedTuple):
    seconds: Tensor  # (nodes, 1, devices); the middle axis is for the draws of noise
    slower: Tensor  # the same, less those on the node's fastest device
    unit: Tensor  # (nodes, 1, 1) the time in which a node's likings are measured
    edges: Tensor  # (2, edges), with one from each node that decides for another
    edge_features: Tensor  # (edges, EDGE_FEATURES + 1); the last says that it is such a tie
    cut_seconds: Tensor  # (edges,)
    both_ways: Tensor  # (2, 2 * edges) to row 2v of a table when v hears a parent, and to 2v + 1 for a child
    nets: Nets | None
    nearness: Tensor  # (devices, devices) the share of a typical cut that is saved between the two
    sharing: Tensor  # (devices, devices) 1 where one's work holds up the other's
    rivals: Rivals
    loads: Loads


def wire(instance: Instance) -> Wiring:
    tensor, count = instance.tensor, instance.count
    own = np.where(instance.allowed, instance.seconds, np.inf).min(axis=1).astype(np.float64)
    seconds = np.where(instance.allowed, instance.seconds, own[:, None] + TIE_SECONDS)
    followers = np.flatnonzero(instance.follows != np.arange(count))
    edges = np.hstack([instance.edges, np.stack([instance.follows[followers], followers])])
    features = np.zeros((edges.shape[1], EDGE_FEATURES + 1))
    features[: instance.edges.shape[1], :-1] = instance.structure.edge_features.cpu().numpy()
    features[instance.edges.shape[1] :, -1] = 1
    cut = np.append(instance.cut_seconds * (1 + instance.via_host), np.full(len(followers), TIE_SECONDS))

    latency, seconds_per_byte, shares_cores = np.moveaxis(instance.links, 2, 0)
    remote, crossing = ~np.eye(len(latency), dtype=np.bool_), latency + seconds_per_byte
    typical = max(float(np.median(crossing[remote])), 1e-9) if remote.any() else 1.0
    memory = instance.held_bytes[:, None] * instance.inverse_memory
    period = seconds * instance.is_throughput * len(latency) / count
    shares, free = np.stack([memory, period])[:, :, None], np.reshape([FREE_MEMORY, 0], (2, 1, 1, 1))
    return Wiring(
        seconds=tensor(seconds[:, None]),
        slower=tensor((seconds - own[:, None])[:, None]),
        unit=tensor(own[:, None, None] + LEAST_UNIT),
        edges=tensor(edges),
        edge_features=tensor(features),
        cut_seconds=tensor(cut),
        both_ways=tensor(np.hstack([edges * [[1], [2]], edges[::-1] * [[1], [2]] + [[0], [1]]])),
        nets=Nets(*map(tensor, _find_nets(edges, cut))) if instance.is_sequential else None,
        nearness=tensor(np.where(remote, 1 - crossing / typical, 1).clip(-10)),
        sharing=tensor(np.where(remote, shares_cores, 1) * (not instance.is_sequential)),
        rivals=Rivals(*map(tensor, _find_rivals(instance.edges, own))),
        loads=Loads(*map(tensor, (shares, 4 * shares / shares.mean(axis=1, keepdims=True).clip(1e-9), free))),
    )


def _find_nets(edges: np.ndarray, cut: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Edges from one node that cost the same are taken to carry the same tensor."""
    _, first, net, readers = np.unique([edges[0], cut], True, True, True, axis=1)
    return first[net.ravel()], np.append(np.ones(net.size), 1 / readers[net.ravel()])[:, None, None]


def _find_rivals(edges: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, after = len(own), paths_after(edges, own)
    # With devices to spare, a node runs somewhere between its earliest start and its latest end.
    start, end = paths_before(edges, own), after.max() - after + own
    span, unit = end - start + 1e-6, own + LEAST_UNIT
    window = min(count, 3 * BLOCK)
    block = count if window == count else BLOCK
    firsts = np.arange(0, count, block)
    windows = (firsts - block).clip(0, count - window)[:, None] + np.arange(window)
    weights = np.zeros((len(firsts), block, 2, window), np.float32)
    for table, first, seen in zip(weights, firsts.tolist(), windows, strict=True):
        # Nodes are in topological order, so a path between two in the window stays within it.
        inside = edges[:, (edges[0] >= seen[0]) & (edges[1] <= seen[-1])] - seen[0]
        rows = np.arange(first, min(first + block, count))
        beside = relatives_of(inside, window)[2, rows - seen[0]]
        shared = np.minimum(end[rows, None], end[seen]) - np.maximum(start[rows, None], start[seen])
        table[: len(rows), 0] = beside * shared.clip(0) / span[seen] * np.sqrt(own / span)[rows, None]
        table[: len(rows), 1] = beside * (unit[rows] / (beside @ own[seen] + unit[rows]))[:, None]
    return windows, weights.reshape(len(firsts), 2 * block, window)
