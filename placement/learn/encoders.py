"""Graph encoders.

An encoder is a module made as `Encoder(width, layers)`. Its forward takes `x` of shape (..., nodes, width)
and a Structure, and returns that shape.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, SimpleConv

from placement.learn.structure import SIZE_CLASSES, Level, Structure

EncoderType = Callable[[int, int], nn.Module]

ANCHOR_WIDTH = 8
DAGNN_LAYERS = 2


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class ResidualGCN(nn.Module):
    """HSDAG's blocks, with weights of their own for parents and for children."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.down, self.up = (
            nn.ModuleList(GCNConv(width, width, normalize=False, bias=False) for _ in range(layers))
            for _ in range(2)
        )
        self.own = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        weights = graph.gcn_weights
        for down, up, own in zip(self.down, self.up, self.own, strict=True):
            x = x + torch.relu(own(x) + down(x, graph.edges, weights) + up(x, graph.reversed_edges, weights))
        return x


class MessagePassing(nn.Module):
    """Placeto's rounds of x_v = e_v + g(sum of f(x_u)), over parents and over children."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.rounds = layers
        self.f, self.g = (nn.ModuleList(nn.Linear(width, width) for _ in range(2)) for _ in range(2))
        self.sum = SimpleConv("sum")
        self.join = nn.Linear(2 * width, width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        sides = []
        for f, g, edges in zip(self.f, self.g, (graph.edges, graph.reversed_edges), strict=True):
            state = x
            for _ in range(self.rounds):
                state = x + torch.tanh(g(self.sum(torch.relu(f(state)), edges)))
            sides.append(state)
        return x + torch.relu(self.join(torch.cat(sides, dim=-1)))


class PooledAttributes(nn.Module):
    """Message passing, then summaries of each node's ancestors, its descendants, and the nodes beside it."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.local = MessagePassing(width, layers)
        self.attributes = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.join = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        x = self.local(x, graph)
        pooled = [
            share * (average @ torch.relu(attribute(x)))  # plain sums would grow with the graph
            for attribute, average, share in zip(self.attributes, *graph.relatives, strict=True)
        ]
        return x + torch.relu(self.join(torch.cat([x, *pooled], dim=-1)))


class PositionAware(nn.Module):
    """Message passing, then You et al.'s messages from anchor sets, pooled by set size and direction."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.local = MessagePassing(width, layers)
        self.own, self.anchor = nn.Linear(width, ANCHOR_WIDTH), nn.Linear(width, ANCHOR_WIDTH)
        self.join = nn.Linear(width + 2 * SIZE_CLASSES * ANCHOR_WIDTH, width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        x = self.local(x, graph)
        closest, nearness, classes = graph.anchors
        from_anchors = self.anchor(x).index_select(-2, closest.ravel()).unflatten(-2, closest.shape)
        messages = torch.relu(self.own(x).unsqueeze(-2) + nearness * from_anchors)
        return x + torch.relu(self.join(torch.cat([x, (classes @ messages).flatten(-2)], dim=-1)))


class _Sweep(nn.Module):
    """One DAGNN layer in one direction."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.key = nn.Linear(
            width, 1, bias=False
        )  # the query's term is the same for all sources, and cancels
        self.merge = nn.GRUCell(width, width)

    def forward(self, x: Tensor, levels: list[Level]) -> Tensor:
        state = torch.zeros_like(x)
        for nodes, sources, padding in levels:
            own, read = x.index_select(-2, nodes), state.index_select(-2, sources.ravel())
            if sources.shape[1] != 1:
                read = read.unflatten(-2, sources.shape)
                read = (torch.softmax(self.key(read) + padding, dim=-2) * read).sum(dim=-2)
            merged = self.merge(own.flatten(0, -2), read.flatten(0, -2))
            state = state.index_copy(-2, nodes, merged.view_as(own))
        return state


class DAGNN(nn.Module):
    """Thost and Chen's: level by level, attention over sources and a GRU. It always has two layers."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.down, self.up = (nn.ModuleList(_Sweep(width) for _ in range(DAGNN_LAYERS)) for _ in range(2))
        self.join = nn.Linear(3 * width, width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        down = up = x
        for sweep_down, sweep_up in zip(self.down, self.up, strict=True):
            down, up = sweep_down(down, graph.levels[0]), sweep_up(up, graph.levels[1])
        return x + torch.relu(self.join(torch.cat([x, down, up], dim=-1)))


class NoMessages(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        return x


ENCODERS: dict[str, EncoderType] = {
    "gcn": ResidualGCN,
    "message": MessagePassing,
    "pooled": PooledAttributes,
    "position": PositionAware,
    "dagnn": DAGNN,
    "none": NoMessages,
}
