"""Groupers: from node embeddings to the groups of each sample."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from placement.learn.choices import FORBIDDEN, Choices, Sampler, log_softmax, to_numpy
from placement.learn.encoders import add_up, mlp
from placement.learn.grouping import Grouping, group
from placement.learn.instance import Instance
from placement.learn.structure import EDGE_FEATURES, Structure

MOST_PARTNERS = 7
# The odds of joining before training: with an even prior, and where a cut is dear or is not.
JOIN_PRIOR, DEAR_CUT_PRIOR, CHEAP_CUT_PRIOR = 0.6, 0.7, 0.02
MOST_GROUPS = 256
GROUPS_PER_DEVICE = 20


def _own_numbers(instance: Instance, samples: int) -> np.ndarray:
    return np.tile(np.arange(instance.count), (samples, 1))


def _joinable_edges(instance: Instance) -> np.ndarray:
    source, target = instance.edges
    return np.flatnonzero(instance.kinds[source] == instance.kinds[target])


class NoGrouper(nn.Module):
    """The groups are the nodes that coarsening made."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, z: Tensor, instance: Instance, samples: int, sampler: Sampler) -> Grouping:
        return group(instance, _own_numbers(instance, samples), z)


class BestEdge(nn.Module):
    """HSDAG's parsing: each node keeps its best incident edge, and is pooled in proportion to its score."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = mlp(width, width, 1)

    def forward(self, z: Tensor, instance: Instance, samples: int, sampler: Sampler) -> Grouping:
        edges = instance.edges[:, _joinable_edges(instance)]
        node, other = edges.ravel(), edges[::-1].ravel()
        source, target = instance.tensor(edges)
        scores = torch.sigmoid(self.score(z[source] * z[target])).ravel().repeat(2)
        ranked = np.lexsort((-to_numpy(scores), node))
        kept = ranked[np.unique(node[ranked], return_index=True)[1]]
        partner, joined = _own_numbers(instance, samples), self._joined(kept, edges, to_numpy(scores))
        partner[:, node[joined]] = other[joined]
        gate = z.new_ones(len(z)).index_copy(0, instance.tensor(node[kept]), scores[instance.tensor(kept)])
        return group(instance, partner, z * gate[:, None])

    def _joined(self, kept: np.ndarray, edges: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return kept


class BestPath(BestEdge):
    """The same, but a node joins at most one parent and one child, so parallel branches stay apart."""

    def _joined(self, kept: np.ndarray, edges: np.ndarray, scores: np.ndarray) -> np.ndarray:
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        for ends in np.tile(edges, 2):
            kept = kept[np.sort(np.unique(ends[kept], return_index=True)[1])]
        return kept


class _Options(NamedTuple):
    """What each node may do. Option 0 is to stay alone."""

    partner: np.ndarray  # (nodes, options)
    cells: Tensor  # the places in that table that hold an edge, and for each
    node: Tensor  # the node that chooses
    other: Tensor  # and the one that it would join
    edge: Tensor  # over this edge
    log_prior: Tensor  # (nodes, options)


_OPTIONS: WeakKeyDictionary[Instance, _Options] = WeakKeyDictionary()


class SampledParse(nn.Module):
    """Parsing in which each node draws the edge that it keeps, or stays alone.

    A node may join a parent, or a child if it has no parent. So a fork need not be glued to its branches,
    and a chain can be cut anywhere. The draw has a log-probability, so the reward trains the scores directly.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score: nn.Module = mlp(3 * width, width, 1)
        self.edge_score = nn.Parameter(torch.zeros(EDGE_FEATURES))

    def _scores(self, z: Tensor, graph: Structure, options: _Options) -> Tensor:
        own, other = z.index_select(0, options.node), z.index_select(0, options.other)
        scores = self.score(torch.cat([own * other, own, other], dim=1)).ravel()
        return scores + graph.edge_features[options.edge] @ self.edge_score

    def forward(self, z: Tensor, instance: Instance, samples: int, sampler: Sampler) -> Grouping:
        options = _OPTIONS.get(instance) or _OPTIONS.setdefault(instance, _find_options(instance))
        scores = self._scores(z, instance.structure, options)
        logits = options.log_prior.ravel().index_add(0, options.cells, scores).view_as(options.log_prior)
        log_probs = log_softmax(logits, options.log_prior > FORBIDDEN)
        rows = _own_numbers(instance, samples).ravel()
        drawn = sampler.draw(log_probs, rows)
        choices = Choices(log_probs, rows, drawn, np.arange(len(rows)), options.log_prior)
        return group(instance, options.partner[rows, drawn].reshape(samples, -1), z, choices)


class CustomParse(SampledParse):
    """The same parsing, with the user's module as `score(z, graph)`: (edges,) log-odds that each is kept."""

    def __init__(self, score: nn.Module) -> None:
        nn.Module.__init__(self)
        self.score = score

    def _scores(self, z: Tensor, graph: Structure, options: _Options) -> Tensor:
        return self.score(z, graph).ravel()[options.edge]


def _find_options(instance: Instance) -> _Options:
    joinable = _joinable_edges(instance)
    source, target = instance.edges[:, joinable]
    is_root = instance.degrees[1, source] == 0
    node, other = np.concatenate([target, source[is_root]]), np.concatenate([source, target[is_root]])
    edge = np.concatenate([joinable, joinable[is_root]])
    ranked = np.lexsort((-instance.cut_seconds[edge], node))
    node, other, edge = node[ranked], other[ranked], edge[ranked]
    column = 1 + np.arange(len(node)) - np.searchsorted(node, node)
    kept = (column <= MOST_PARTNERS) & (instance.follows[node] == node)
    node, other, edge, column = node[kept], other[kept], edge[kept], column[kept]

    partner = np.repeat(np.arange(instance.count)[:, None], column.max(initial=0) + 1, axis=1)
    partner[node, column] = other
    odds = np.where(instance.is_dear_cut[edge], DEAR_CUT_PRIOR, CHEAP_CUT_PRIOR)
    odds = (odds if instance.settings.parse_prior == "costs" else JOIN_PRIOR) / np.bincount(node)[node]
    log_prior = np.full(partner.shape, FORBIDDEN)
    log_prior[:, 0], log_prior[node, column] = (
        np.log1p(-np.bincount(node, odds, instance.count)),
        np.log(odds),
    )
    return _Options(
        partner, *map(instance.tensor, (node * partner.shape[1] + column, node, other, edge, log_prior))
    )


def _mean_over(z: Tensor, edges: Tensor) -> Tensor:
    return (
        add_up(z[edges[0]], edges[1], len(z)) / torch.bincount(edges[1], minlength=len(z)).clamp(1)[:, None]
    )


class LearnedGrouper(nn.Module):
    """Mirhoseini et al.'s: a feed-forward network sends each node to one of min(256, 20 x devices) groups.

    Its groups may form cycles. That is harmless here, since encoders read the graph of nodes.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.assign = mlp(3 * width, width, MOST_GROUPS)

    def forward(self, z: Tensor, instance: Instance, samples: int, sampler: Sampler) -> Grouping:
        graph, count = instance.structure, instance.count
        groups = min(MOST_GROUPS, GROUPS_PER_DEVICE * instance.seconds.shape[1])
        seen = torch.cat([z, _mean_over(z, graph.edges), _mean_over(z, graph.reversed_edges)], dim=1)
        log_probs = torch.log_softmax(self.assign(seen)[:, :groups], dim=1)
        partner = _own_numbers(instance, samples).ravel()
        slot = np.flatnonzero(instance.follows[partner] == partner)
        rows = partner[slot]
        drawn = sampler.draw(log_probs, rows)
        label = (slot // count * groups + drawn) * count + instance.kinds[rows]
        _, first, label = np.unique(label, return_index=True, return_inverse=True)
        partner[slot] = rows[first][label]
        return group(instance, partner.reshape(samples, count), z, Choices(log_probs, rows, drawn, slot))


GROUPERS = {
    "parse": SampledParse,
    "best-edge": BestEdge,
    "best-path": BestPath,
    "learned": LearnedGrouper,
    "none": NoGrouper,
}
