"""The graph networks, which can score graphs that they were not trained on.

States are (nodes, configs, width), so that a message is one contiguous row for the whole batch. The first
configuration of a batch is a reference, and what is pooled is each node's difference from it: a plain mean
would bury a change to one node among thousands that did not change.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import DirGNNConv, GCNConv, SAGEConv

from placement.rank.configs import MAX_OPCODE, ConfigGraph
from placement.rank.inputs import Categories, Quantities
from placement.rank.segments import Segment, cut
from placement.rank.settings import RankerSettings

GAIN = 3.0  # scales the scores up, since the hinge loss wants each pair of a batch to be 1 apart
SCORING_CELLS = 2**19


class _Dense(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, state: Tensor, edges: Tensor) -> Tensor:
        return self.linear(state).relu()


class _Sage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = SAGEConv(width, width, node_dim=0)

    def forward(self, state: Tensor, edges: Tensor) -> Tensor:
        return self.convolution(state, torch.cat([edges, edges.flip(0)], 1)).relu()


class _ResidualGcn(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = GCNConv(width, width)

    def forward(self, state: Tensor, edges: Tensor) -> Tensor:
        both_ways = torch.cat([edges, edges.flip(0)], 1)
        return state + self.convolution(state.transpose(0, 1), both_ways).transpose(0, 1).relu()


class _DirectedSage(nn.Module):
    """Residual GraphSAGE that tells a node's producers from its readers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = DirGNNConv(SAGEConv(width, width, node_dim=0, root_weight=False))

    def forward(self, state: Tensor, edges: Tensor) -> Tensor:
        return state + self.convolution(state, edges).relu()


class _AcrossConfigs(nn.Module):
    """Stresses the channels in which a configuration stands out from the others of its batch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.sharpness = nn.Parameter(torch.ones(()))
        self.mix = nn.Linear(width, width)

    def forward(self, state: Tensor, edges: Tensor) -> Tensor:
        share = (state * self.sharpness).softmax(1) * state.shape[1]
        return state + self.mix(state * (share - 1))


def _layers(settings: RankerSettings) -> list[nn.Module]:
    kind = {"mlp": _Dense, "sage": _Sage, "gcn": _ResidualGcn}.get(settings.model, _DirectedSage)
    block = [kind, _AcrossConfigs] if settings.attention else [kind]
    return [layer(settings.width) for layer in block * (2 if settings.prunes else 3)]


class RankingNetwork(nn.Module):
    def __init__(self, settings: RankerSettings, nodes: Quantities, configs: Quantities | Categories) -> None:
        super().__init__()
        width = settings.width
        self.settings = settings
        self.nodes, self.configs = nodes, configs
        self.opcodes = nn.Embedding(MAX_OPCODE + 1, width)
        nn.init.normal_(self.opcodes.weight, std=0.1)  # small, since some opcodes are never trained
        self.layers = nn.ModuleList(_layers(settings))
        self.head = nn.Sequential(
            nn.Linear(2 * width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.GELU(),
            nn.Linear(width, 1),
        )

    def embed(self, segment: Segment, configs: Tensor) -> Tensor:
        """(configs less the reference, 2, width): sums over the segment, which add up to the graph's."""
        state = (self.nodes(segment.features) + self.opcodes(segment.opcodes))[:, None]
        if self.settings.join == "early" and configs.ndim == 2:
            state = state + self.configs(configs)
        elif self.settings.join == "early" and len(segment.slots):
            chosen = self.configs(configs[:, segment.slots].transpose(0, 1))
            state = state.expand(-1, len(configs), -1).index_add(0, segment.config_nodes, chosen)
        state = state.relu()
        for layer in self.layers:
            state = layer(state, segment.edges)
        total = state.sum(0).expand(len(configs), -1)
        return torch.stack([total[1:] - total[0], total[0].expand(len(configs) - 1, -1)], 1)

    def read_out(self, embedding: Tensor, segments: list[Segment], configs: Tensor) -> Tensor:
        """Scores from the sum of all segments' embeddings."""
        nodes = sum(len(segment.opcodes) for segment in segments)
        change, context = embedding.unbind(1)
        if self.settings.join == "late":
            late = self.configs(configs).relu()
            late = late.sum(1) if configs.ndim == 3 else late * nodes
            change = late[1:] - late[0]
        divisor = math.sqrt(configs.shape[1]) if configs.ndim == 3 else nodes
        return GAIN * self.head(torch.cat([change / divisor, context / nodes], 1))[:, 0]

    @torch.no_grad()
    def score(self, graph: ConfigGraph, reference: np.ndarray) -> np.ndarray:
        segments = cut(graph, self.settings)
        if self.settings.attention:  # batches as in training: of that size, and drawn at random
            order, size = np.random.default_rng(0).permutation(len(graph)), self.settings.batch
        else:
            largest = max(len(segment.opcodes) for segment in segments)
            order, size = np.arange(len(graph)), max(8, SCORING_CELLS // (largest * self.settings.width))
        scores = np.empty(len(graph), np.float32)
        for rows in np.array_split(order, -(-len(graph) // size)):
            configs = batch_of(graph, rows, reference)
            embedding = torch.stack([self.embed(segment, configs) for segment in segments]).sum(0)
            scores[rows] = self.read_out(embedding, segments, configs).numpy()
        return scores


def batch_of(graph: ConfigGraph, rows: np.ndarray, reference: np.ndarray) -> Tensor:
    return torch.from_numpy(np.concatenate([reference[None], graph.configs[rows]]))
