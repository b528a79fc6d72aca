"""The structure-aware head: a state for each (node, device), settled in rounds of messages.

In each round a (node, device) hears how much its neighbours like that device, the work that nodes beside it
would put there, and how full the device is. The network learns what to make of them. A group's liking is the
sum of its members', and its device is drawn from that.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from placement.learn.choices import FORBIDDEN, Choices
from placement.learn.encoders import add_up, mlp
from placement.learn.heads.common import Context
from placement.learn.instance import Instance
from placement.learn.structure import EDGE_FEATURES
from placement.learn.wiring import Wiring, wire

OWN_COLUMNS = 6
TERMS = 9  # two from parents, two from children, two from rivals, memory, period, and the node's own time
FACTS = TERMS + 3  # and its odds, its noise, and how far the rounds have come
SHARPNESS = 4.0  # of the final draw; the odds within the rounds have half of it
# Each draw of noise also scales the rivals' work by e to this many deviations. No one weight on it suits
# every graph, so some samples spread their work more than others.
SPREAD = 0.6
ROWS_AT_ONCE = 40_000  # of nodes x draws x devices, which bounds the memory of a round

_WIRINGS: WeakKeyDictionary[Instance, Wiring] = WeakKeyDictionary()


class Pull(MessagePassing):
    """What a node's neighbours favour, in two forms. None pulls harder than its edge's strength."""

    def __init__(self) -> None:
        super().__init__(aggr="sum", node_dim=0)

    def forward(
        self, wiring: Wiring, strength: Tensor, liking: Tensor, odds: Tensor, sent: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The (nodes, 4, draws, devices) sums, and each edge's message, which is `sent` next time."""
        sums, messages = self.propagate(
            wiring.both_ways,
            size=(len(liking), 2 * len(liking)),
            liking=(liking, None),
            odds=(odds, None),
            strength=strength,
            heard=sent.roll(len(sent) // 2, dims=0),
            wiring=wiring,
        )
        return sums.view(len(liking), 4, *liking.shape[1:]), messages[:, 0]

    def message(
        self, liking_j: Tensor, odds_j: Tensor, strength: Tensor, heard: Tensor, wiring: Wiring
    ) -> Tensor:
        nets = wiring.nets
        # As in belief propagation, a node does not tell a neighbour what it heard from that neighbour.
        own = liking_j - (heard if nets is None else nets.whole(heard))
        regret = own - own.amax(dim=-1, keepdim=True)
        if nets is not None:
            regret = nets.of_the_others(regret)
        both = torch.stack([torch.tanh(regret / (strength + 1e-3)), odds_j], dim=1) * strength[:, None]
        return both if nets is None else both * nets.share[:, None]

    def aggregate(self, inputs: Tensor, index: Tensor, dim_size: int) -> tuple[Tensor, Tensor]:
        return inputs.new_zeros(dim_size, *inputs.shape[1:]).index_add_(0, index, inputs), inputs


class RoundsHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.node = nn.Linear(OWN_COLUMNS, width), nn.Linear(width, width)
        self.strength, self.pull = mlp(2 * width + EDGE_FEATURES + 1, width, 2), Pull()
        self.update = mlp(width + FACTS, 2 * width, width)
        self.gates, self.direct = nn.Linear(width, TERMS + 1), nn.Linear(FACTS, 1, bias=False)
        # It starts with no idea whether a term speaks for a device or against it.
        for layer, scale in ((self.gates, 0.1), (self.node, 0.3), (self.strength[-1], 0.3)):
            layer.get_parameter("weight").data *= scale
        nn.init.zeros_(self.gates.bias)
        nn.init.zeros_(self.direct.weight)

    def forward(self, context: Context) -> Choices:
        instance, grouping, sampler = context.instance, context.grouping, context.sampler
        wiring = _WIRINGS.get(instance) or _WIRINGS.setdefault(instance, wire(instance))
        samples, (count, devices) = len(grouping.leader), instance.seconds.shape
        draws, at_once = 1 if sampler.shares_noise else samples, max(1, ROWS_AT_ONCE // (count * devices))
        batches = (min(at_once, draws - first) for first in range(0, draws, at_once))
        liking = torch.cat([self._settle(context, wiring, batch) for batch in batches], dim=1)

        rows = np.arange(len(grouping.slot))
        row_of = grouping.spread(rows).ravel()
        by_sample = liking.transpose(0, 1).expand(samples, count, devices).reshape(-1, devices)
        sums = add_up(by_sample, instance.tensor(row_of), len(rows))
        units = np.bincount(row_of, np.tile(wiring.unit.cpu().numpy().ravel(), samples))
        log_probs = context.masked(sums * instance.tensor(SHARPNESS / units[:, None]), grouping.row)
        return Choices(log_probs, rows, sampler.draw(log_probs, rows), grouping.slot)

    def _settle(self, context: Context, wiring: Wiring, draws: int) -> Tensor:
        """(nodes, draws, devices) likings. They are in mean node times, as the edges' costs are."""
        instance, sampler, unit = context.instance, context.sampler, wiring.unit
        rounds, (count, devices) = instance.settings.rounds * sampler.patience, instance.seconds.shape
        # Equal branches on equal devices look alike in every round. Noise lets them part.
        noises = instance.tensor(sampler.rng.standard_normal((1 + rounds, count, draws, devices), np.float32))
        boldness = instance.tensor(sampler.rng.lognormal(0, SPREAD, (draws, 1)))
        state = start = self._first_state(context, wiring, noises[0])
        strength = self._strengths(context.z, wiring)
        if instance.is_sequential and not sampler.shares_noise:
            strength = strength / boldness  # with no rivals to weigh, all samples would settle alike

        liking = unit * (noises[0] / 4 + self.gates(state)[..., -1])
        sent, mask = (
            liking.new_zeros(len(strength), draws, devices),
            FORBIDDEN * ~instance.structure.allowed[:, None],
        )
        slower, ones, per_unit = wiring.slower.expand(1, -1, draws, -1), torch.ones_like(liking), 1 / unit
        for turn, noise in enumerate(noises[1:]):
            # Hear the neighbours, the rivals and the devices' loads.
            odds = torch.addcmul(mask, liking, SHARPNESS / 2 * per_unit).softmax(dim=-1)
            pulls, sent = self.pull(wiring, strength, liking + mask, odds @ wiring.nearness, sent)
            rivals = wiring.rivals.total((odds * wiring.seconds) @ wiring.sharing * boldness)
            terms = torch.cat(
                [pulls.transpose(0, 1), rivals.transpose(0, 1), slower, wiring.loads.felt(odds)]
            )
            terms = (terms - terms.mean(dim=-1, keepdim=True)) * per_unit
            facts = torch.cat([terms.asinh(), torch.stack([odds, noise, ones * (turn / rounds)])])
            terms, facts = terms.movedim(0, -1), facts.movedim(0, -1)

            # Update the state. It stays near its start, so more rounds than in training meet no new states.
            state = torch.lerp(state, start + 2 * self.update(torch.cat([state, facts], dim=-1)).tanh(), 0.4)

            # The state weighs the terms, and the liking moves halfway to their sum.
            gates, offset = self.gates(state).split([TERMS, 1], dim=-1)
            proposal = (gates.tanh() * terms).sum(dim=-1) + (offset + 2 * self.direct(facts))[..., 0]
            liking = torch.lerp(liking, unit * proposal, 0.5)
        return liking

    def _first_state(self, context: Context, wiring: Wiring, noise: Tensor) -> Tensor:
        """(nodes, draws, devices, width), from the node, its time there, and the device's traits."""
        slowness, shared_cores = context.instance.device_features[:, [0, 3]].T
        times = wiring.seconds.log1p(), wiring.slower.asinh()
        own = torch.broadcast_tensors(*times, slowness, shared_cores, 1 / (1 + context.instance.ranks), noise)
        return self.own(torch.stack(own, dim=-1)) + self.node(context.z)[:, None, None]

    def _strengths(self, z: Tensor, wiring: Wiring) -> Tensor:
        """(2 * edges, 1, 1), down and then up: a learned multiple of what cutting the edge costs."""
        ends = torch.cat([z[wiring.edges[0]], z[wiring.edges[1]], wiring.edge_features], dim=1)
        return (self.strength(ends).clamp(max=10).exp().T * wiring.cut_seconds).reshape(-1, 1, 1)
