"""Graph Segment Training (Cao et al., NeurIPS 2023): gradients for one segment of a graph at a time."""

import numpy as np
import torch
from torch import Tensor

from placement.rank.changes import WeightedChanges
from placement.rank.configs import ConfigGraph
from placement.rank.losses import LOSSES, targets_of
from placement.rank.network import RankingNetwork, batch_of
from placement.rank.segments import cut


def with_stale_dropout(fresh: Tensor, stale: Tensor, keep: float) -> Tensor:
    """The sum over segments, from one that is `fresh` and the others' `stale` (others, configs, ...).

    The fresh one stands in for those that are dropped, so the weights still add up to the segment count.
    """
    kept = torch.rand(len(stale)) < keep
    return (1 + (1 - keep) * len(stale)) * fresh + stale[kept].sum(0)


class SegmentLoss:
    """A network's loss on one graph, with that of the weighted changes if they train beside it."""

    def __init__(
        self,
        graph: ConfigGraph,
        network: RankingNetwork,
        random: np.random.Generator,
        changes: WeightedChanges | None,
    ) -> None:
        self._changes = changes
        self._graph, self._network, self._random = graph, network, random
        self._settings = settings = network.settings
        self._targets = targets_of(graph.timed())
        self._segments = cut(graph, settings)
        stores = len(self._segments) > 1 and settings.other_segments == "stale"
        self._stale = torch.empty(len(self._segments), len(graph) * stores, 2, settings.width)
        self._stored = np.zeros(len(graph), np.bool_)

    def of_a_batch(self) -> Tensor:
        graph, loss = self._graph, LOSSES[self._settings.loss]
        rows = self._random.choice(len(graph), min(self._settings.batch, len(graph)), replace=False)
        total = loss(self._scores(rows), self._targets[rows])
        if self._changes is not None:
            total = total + loss(self._changes(graph, rows), self._targets[rows]) + self._changes.penalty()
        return total

    def _scores(self, rows: np.ndarray) -> Tensor:
        graph, network = self._graph, self._network
        configs = batch_of(graph, rows, graph.configs[0])
        chosen = int(self._random.integers(len(self._segments)))
        others = [number for number in range(len(self._segments)) if number != chosen]
        if not others:
            embedding = network.embed(self._segments[chosen], configs)
        elif self._settings.other_segments == "fresh":
            rest = self._without_gradients(others, configs).sum(0)
            embedding = network.embed(self._segments[chosen], configs) + rest
        else:
            stale = self._look_up(rows)[others]
            fresh = network.embed(self._segments[chosen], configs)
            self._stale[chosen, rows] = fresh.detach()
            embedding = with_stale_dropout(fresh, stale, self._settings.stale_keep)
        return network.read_out(embedding, self._segments, configs)

    def _look_up(self, rows: np.ndarray) -> Tensor:
        """A configuration's first visit fills its entries, so that the table never serves blanks."""
        if len(new := rows[~self._stored[rows]]):
            configs = batch_of(self._graph, new, self._graph.configs[0])
            self._stale[:, new] = self._without_gradients(list(range(len(self._segments))), configs)
            self._stored[new] = True
        return self._stale[:, rows]

    @torch.no_grad()
    def _without_gradients(self, numbers: list[int], configs: Tensor) -> Tensor:
        return torch.stack([self._network.embed(self._segments[number], configs) for number in numbers])
