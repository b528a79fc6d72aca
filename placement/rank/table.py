"""A model of one graph: a learned vector for each option of each node, summed and read by a small MLP.

An option is one node's whole row of a configuration (in tile data, one column's value). Few options matter,
so a group lasso pulls the others' vectors to zero; that is what lets a few hundred timings be enough.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from placement.graphs.support import progress
from placement.rank.configs import ConfigGraph
from placement.rank.losses import LOSSES, targets_of
from placement.rank.optimiser import Optimiser
from placement.rank.settings import RankerSettings

MEMBERS = 4  # small networks that train side by side, and are averaged
MAX_OPTIONS = 20_000
BATCH = 128
BLOCK_CELLS = 2**22
GAIN = 3.0  # scales the scores up, since the hinge loss wants each pair of a batch to be 1 apart


def option_keys(configs: np.ndarray) -> np.ndarray:
    """(configs, slots) int64: a 64-bit FNV-style hash of each slot's number and values."""
    values = configs if configs.ndim == 3 else configs.astype(np.float32).view(np.int32)[..., None]
    keys = np.tile(np.arange(values.shape[1], dtype=np.int64) << 32, (len(values), 1))
    for column in range(values.shape[2]):
        keys += values[..., column]
        keys *= 0x100000001B3
    return keys


class OptionTable(nn.Module):
    keys: Tensor  # (options,) sorted
    usual: Tensor  # (options,) 1 for those that most configurations take; the table learns departures

    def __init__(self, options: int, width: int) -> None:
        super().__init__()

        def weights(*shape: int, inputs: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape).uniform_(-1, 1) / math.sqrt(inputs))

        self.register_buffer("keys", torch.zeros(options, dtype=torch.int64))
        self.register_buffer("usual", torch.zeros(options))
        self.vectors = weights(MEMBERS, options, width, inputs=options)
        self.vector_bias = weights(MEMBERS, 1, width, inputs=options)
        self.hidden = weights(MEMBERS, width, width, inputs=width)
        self.hidden_bias = weights(MEMBERS, 1, width, inputs=width)
        self.output = weights(MEMBERS, width, 1, inputs=width)
        self.additive = nn.Parameter(torch.zeros(MEMBERS, options, 1))

    def look_up(self, configs: np.ndarray) -> Tensor:
        """(configs, slots): each option's row in the table; one past the last if training never saw it."""
        known, keys = self.keys.numpy(), option_keys(configs)
        rows = np.searchsorted(known, keys)
        return torch.from_numpy(np.where(known.take(rows, mode="clip") == keys, rows, len(known)))

    def forward(self, rows: Tensor) -> Tensor:
        """(members, configs)"""
        taken = torch.zeros(len(rows), len(self.keys) + 1).scatter_(1, rows, 1.0)[:, :-1] - self.usual
        taken = taken.expand(MEMBERS, -1, -1)
        state = nn.functional.gelu(torch.baddbmm(self.vector_bias, taken, self.vectors))
        state = nn.functional.gelu(torch.baddbmm(self.hidden_bias, state, self.hidden))
        return GAIN * (state @ self.output + taken @ self.additive)[..., 0]

    def lasso(self) -> Tensor:
        return (self.vectors.norm(dim=2).sum() + self.additive.abs().sum()) / MEMBERS

    @torch.no_grad()
    def score(self, graph: ConfigGraph) -> np.ndarray:
        step = max(1, BLOCK_CELLS // max(len(self.keys), graph.configs.shape[1], self.hidden[0].numel()))
        blocks = (graph.configs[start : start + step] for start in range(0, len(graph), step))
        return np.concatenate([self(self.look_up(block)).mean(0).numpy() for block in blocks])


def new_table(graph: ConfigGraph, settings: RankerSettings) -> OptionTable:
    count = len(graph)
    keys, uses = np.unique(option_keys(graph.configs), return_counts=True)
    varying = np.flatnonzero(uses < count)
    kept = np.sort(varying[np.argsort(-uses[varying], kind="stable")[:MAX_OPTIONS]])
    table = OptionTable(len(kept), settings.width)
    table.keys, table.usual = torch.from_numpy(keys[kept]), torch.from_numpy(uses[kept] > count / 2).float()
    return table


def fit_table(table: OptionTable, graph: ConfigGraph, settings: RankerSettings) -> None:
    count, rows, targets = len(graph), table.look_up(graph.configs), targets_of(graph.timed())
    steps = settings.steps or int(np.clip(30 * math.sqrt(count), 100, 5000))
    optimiser = Optimiser(table.parameters(), steps, 2 * settings.learning_rate)
    sparsity = 4e-3 * min(1.0, 1000 / count) ** 2  # with many timings, even slight effects can be learned
    random = np.random.default_rng(settings.seed)
    for step in range(steps):
        batch = torch.from_numpy(random.choice(count, min(BATCH, count), replace=False))
        optimiser.step(LOSSES[settings.loss](table(rows[batch]), targets[batch]) + sparsity * table.lasso())
        progress.report(f"training the option table: step {step + 1:,} of {steps:,}")
