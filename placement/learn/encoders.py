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
    """One DAGNN layer. Calls dominate its time, so the GRU is written out to run both directions at once."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def weights(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(2, *shape).uniform_(-(width**-0.5), width**-0.5))

        self.key = weights(1, 1, width)  # the query's term is the same for all sources, and cancels
        self.from_own, self.from_sources = weights(width, 3 * width), weights(width, 3 * width)
        self.bias = weights(1, 3 * width)

    def forward(self, x: Tensor, levels: list[Level]) -> Tensor:
        """`x` is (..., 2, nodes + 2, width), the table that Level describes."""
        width = x.shape[-1]
        inputs = (x @ self.from_own + self.bias).flatten(-3, -2)
        inputs = inputs.index_select(-2, torch.cat([level.nodes for level in levels]))
        by_level = inputs.split([len(level.nodes) for level in levels], dim=-2)
        state = torch.zeros_like(x).flatten(-3, -2)
        for (nodes, sources, padding), own in zip(levels, by_level, strict=True):
            read = state.index_select(-2, sources.ravel())
            if sources.shape[2] == 1:
                read = read.unflatten(-2, (2, -1))
            else:
                read = read.unflatten(-2, sources.shape)
                attention = torch.softmax((read * self.key).sum(dim=-1, keepdim=True) + padding, dim=-2)
                read = (attention * read).sum(dim=-2)
            own_gates, own_part = own.unflatten(-2, (2, -1)).split([2 * width, width], dim=-1)
            read_gates, read_part = (read @ self.from_sources).split([2 * width, width], dim=-1)
            reset, keep = torch.sigmoid(own_gates + read_gates).chunk(2, dim=-1)
            merged = torch.lerp(torch.tanh(own_part.addcmul(reset, read_part)), read, keep)
            state = state.index_copy(-2, nodes, merged.flatten(-3, -2))
        return state.view_as(x)


class DAGNN(nn.Module):
    """Thost and Chen's: level by level, attention over sources and a GRU. It always has two layers."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.sweeps = nn.ModuleList(_Sweep(width) for _ in range(DAGNN_LAYERS))
        self.join = nn.Linear(3 * width, width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        both = torch.stack([nn.functional.pad(x, (0, 0, 0, 2))] * 2, dim=-3)
        for sweep in self.sweeps:
            both = sweep(both, graph.levels)
        return x + torch.relu(self.join(torch.cat([x, *both[..., :-2, :].unbind(-3)], dim=-1)))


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
