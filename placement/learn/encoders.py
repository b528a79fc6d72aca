"""Graph encoders.

An encoder is a module made as `Encoder(width, layers)`. Its forward takes `x` of shape (..., nodes, width)
and a Structure, and returns that shape. In ours, an edge's features scale and shift each message along it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from placement.learn.structure import EDGE_FEATURES, SIZE_CLASSES, Level, Structure

EncoderType = Callable[[int, int], nn.Module]

ANCHOR_WIDTH = 8
DAGNN_LAYERS = 2


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def add_up(messages: Tensor, targets: Tensor, count: int) -> Tensor:
    """(..., count, width) sums of (..., edges, width) messages."""
    return messages.new_zeros(*messages.shape[:-2], count, messages.shape[-1]).index_add_(
        -2, targets, messages
    )


class EdgeTerms(nn.Module):
    """A scale and a shift for each edge, each way. With zero weights, it changes no message."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, EDGE_FEATURES, 2 * width) * 0.2)

    def forward(self, graph: Structure) -> tuple[Tensor, Tensor]:
        """Each is (2, edges, width): down the graph, then up it."""
        scale, shift = (graph.edge_features @ self.weight).chunk(2, dim=-1)
        return 1 + scale, shift


class ResidualGCN(nn.Module):
    """HSDAG's blocks, with weights of their own for parents and for children."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.down, self.up = (
            nn.ModuleList(nn.ModuleDict({"lin": nn.Linear(width, width, bias=False)}) for _ in range(layers))
            for _ in range(2)
        )
        self.own = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.edges = EdgeTerms(width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        scale, shift = ((term * graph.gcn_weights).flatten(0, 1) for term in self.edges(graph))
        sources, targets = graph.both_ways
        for down, up, own in zip(self.down, self.up, self.own, strict=True):
            sent = torch.stack([down.get_submodule("lin")(x), up.get_submodule("lin")(x)], dim=-2).flatten(
                -3, -2
            )
            messages = torch.addcmul(shift, scale, sent.index_select(-2, sources))
            x = x + torch.relu(own(x) + add_up(messages, targets // 2, graph.count))
        return x


class MessagePassing(nn.Module):
    """Placeto's rounds of x_v = e_v + g(sum of f(x_u)), over parents and over children.

    With `mixes`, each direction also reads the other's sums, so that a node learns of its siblings.
    """

    def __init__(self, width: int, layers: int, mixes: bool = False) -> None:
        super().__init__()
        self.rounds = layers
        self.f, self.g = (nn.ModuleList(nn.Linear(width, width) for _ in range(2)) for _ in range(2))
        self.join = nn.Linear(2 * width, width)
        self.edges = EdgeTerms(width)
        self.across = nn.Parameter(torch.randn(2, width, width) * 0.5 / width**0.5) if mixes else None

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        # Calls dominate the time, so both directions go through one matrix.
        f, g = (torch.block_diag(*(layer.weight for layer in pair)) for pair in (self.f, self.g))
        f_bias, g_bias = (
            torch.cat([layer.get_parameter("bias") for layer in pair]) for pair in (self.f, self.g)
        )
        if self.across is not None:
            g = g + torch.block_diag(*self.across).roll(x.shape[-1], dims=1)
        scale, shift = (term.flatten(0, 1) for term in self.edges(graph))
        sources, targets = graph.both_ways
        state = own = torch.cat([x, x], dim=-1)
        for _ in range(self.rounds):
            sent = torch.relu(linear(state, f, f_bias)).view(*x.shape[:-2], -1, x.shape[-1])
            sums = add_up(
                torch.addcmul(shift, scale, sent.index_select(-2, sources)), targets, 2 * graph.count
            )
            state = own + torch.tanh(linear(sums.view_as(own), g, g_bias))
        return x + torch.relu(self.join(state))


class PooledAttributes(nn.Module):
    """Message passing, then summaries of each node's ancestors, its descendants, and the nodes beside it."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.local = MessagePassing(width, layers)
        self.attributes = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.join = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        x = self.local(x, graph)
        return self._pool(x, x, graph.relatives)

    def at(self, x: Tensor, graph: Structure, nodes: Tensor) -> Tensor:
        """(batch, width): the result for one node of each of a batch of graphs, which is far less work."""
        x = self.local(x, graph)
        own = x[torch.arange(len(x)), nodes, None]
        return self._pool(own, x, graph.relatives[:, nodes, None])[:, 0]

    def _pool(self, own: Tensor, x: Tensor, relatives: Tensor) -> Tensor:
        pooled = [mean @ torch.relu(layer(x)) for layer, mean in zip(self.attributes, relatives, strict=True)]
        return own + torch.relu(self.join(torch.cat([own, *pooled], dim=-1)))


class PositionAware(nn.Module):
    """Message passing, then You et al.'s messages from anchor sets, pooled by set size and direction."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.local = MessagePassing(width, layers, mixes=True)
        self.own, self.anchor = nn.Linear(width, ANCHOR_WIDTH), nn.Linear(width, ANCHOR_WIDTH)
        self.join = nn.Linear(width + 2 * SIZE_CLASSES * ANCHOR_WIDTH, width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        x = self.local(x, graph)
        closest, nearness, classes = graph.anchors
        from_anchors = self.anchor(x).index_select(-2, closest.ravel()).unflatten(-2, closest.shape)
        messages = torch.relu(self.own(x).unsqueeze(-2) + nearness * from_anchors)
        return x + torch.relu(self.join(torch.cat([x, (classes @ messages).flatten(-2)], dim=-1)))


class _LevelPass(nn.Module):
    """One DAGNN layer. Calls dominate its time, so the GRU is written out to run both directions at once."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def weights(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(2, *shape).uniform_(-(width**-0.5), width**-0.5))

        self.key = weights(1, 1, width)  # the query's term is the same for all sources, and cancels
        self.from_own, self.from_sources = weights(width, 3 * width), weights(width, 3 * width)
        self.bias = weights(1, 3 * width)
        # 0 in policies stored before version 3, which were trained to carry on what the edges had scaled.
        self.is_bounded = nn.Buffer(torch.ones(()))

    def forward(self, x: Tensor, levels: list[Level], terms: list[Tensor]) -> Tensor:
        """`x` is (..., 2, nodes + 2, width), the table that Level describes. `terms` are by level."""
        width, is_bounded = x.shape[-1], bool(self.is_bounded)
        inputs = (x @ self.from_own + self.bias).flatten(-3, -2)
        inputs = inputs.index_select(-2, torch.cat([level.nodes for level in levels]))
        by_level = inputs.split([len(level.nodes) for level in levels], dim=-2)
        state = torch.zeros_like(x).flatten(-3, -2)
        for (nodes, sources, _, padding), own, (scale, shift) in zip(levels, by_level, terms, strict=True):
            # Edges shape what the gates read, but not what is carried on: scaled at every level, that would
            # grow without bound in a deep graph.
            carried = state.index_select(-2, sources.ravel())
            read = torch.addcmul(shift, scale, carried)
            if sources.shape[2] == 1:
                read, carried = (part.unflatten(-2, (2, -1)) for part in (read, carried))
            else:
                read, carried = (part.unflatten(-2, sources.shape) for part in (read, carried))
                attention = torch.softmax((read * self.key).sum(dim=-1, keepdim=True) + padding, dim=-2)
                read, carried = ((attention * part).sum(dim=-2) for part in (read, carried))
            own_gates, own_part = own.unflatten(-2, (2, -1)).split([2 * width, width], dim=-1)
            read_gates, read_part = (read @ self.from_sources).split([2 * width, width], dim=-1)
            reset, keep = torch.sigmoid(own_gates + read_gates).chunk(2, dim=-1)
            kept = carried if is_bounded else read
            merged = torch.lerp(torch.tanh(own_part.addcmul(reset, read_part)), kept, keep)
            state = state.index_copy(-2, nodes, merged.flatten(-3, -2))
        return state.view_as(x)


class DAGNN(nn.Module):
    """Thost and Chen's: level by level, attention over sources and a GRU. It always has two layers."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.sweeps = nn.ModuleList(_LevelPass(width) for _ in range(DAGNN_LAYERS))
        self.join = nn.Linear(3 * width, width)
        self.edges = EdgeTerms(width)

    def forward(self, x: Tensor, graph: Structure) -> Tensor:
        both = torch.stack([nn.functional.pad(x, (0, 0, 0, 2))] * 2, dim=-3)
        table = nn.functional.pad(torch.stack(self.edges(graph)), (0, 0, 0, 1))
        places = [
            (level.edges + table.shape[2] * torch.arange(2).to(level.edges)[:, None, None]).ravel()
            for level in graph.levels
        ]
        terms = table.flatten(1, 2).index_select(1, torch.cat(places)).split([len(p) for p in places], dim=1)
        for sweep in self.sweeps:
            both = sweep(both, graph.levels, list(terms))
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
