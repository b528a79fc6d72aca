"""Random choices, kept in the form that REINFORCE needs.

Many samples share each distribution. So a network gives one small table of log-probabilities, and the
draws, which far outnumber its rows, are plain integers that never pass through autograd.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from placement.envs.gym.construct.player import FORBIDDEN, pick
from placement.graphs.support.loops import compiled
from placement.learn.divergence import check_finite


class Choices(NamedTuple):
    log_probs: Tensor  # (rows, options)
    row: np.ndarray  # for each draw: the distribution that it came from,
    option: np.ndarray  # what it chose,
    slot: np.ndarray  # and whose reward it answers for, as sample * nodes + node
    log_prior: Tensor | None = None  # what the entropy bonus pulls towards; by default, equal odds

    def log_prob(self, samples: int, nodes: int) -> Tensor:
        """(samples,) of all the draws of each."""
        row, option, sample = (
            torch.as_tensor(x).to(self.log_probs.device) for x in (self.row, self.option, self.slot // nodes)
        )
        return self.log_probs.new_zeros(samples).index_add(0, sample, self.log_probs[row, option])

    @property
    def entropy(self) -> float:
        """Of all draws together, in nats."""
        table = to_numpy(self.log_probs)
        return -float((np.exp(table) * table).sum(axis=1)[self.row].sum())


def log_softmax(logits: Tensor, allowed: Tensor) -> Tensor:
    """Over the last of two axes. Rows are short, and torch is far quicker across them than along them."""
    return torch.log_softmax(logits.masked_fill(~allowed, FORBIDDEN).T.contiguous(), dim=0).T


def to_numpy(values: Tensor) -> np.ndarray:
    return np.asarray(values.detach().cpu().numpy(), order="C")


class Sampler(NamedTuple):
    rng: np.random.Generator
    temperature: float = 1.0  # at 0, each draw is the likeliest option
    heat: float = 1.0  # like a temperature, but part of the schedule head's logits, and so of their gradient
    # For the rounds head. In training all episodes share one draw of its noise, so that they differ only in
    # what the gradient can change. In placing it takes `patience` times as many rounds.
    shares_noise: bool = False
    patience: int = 1

    def draw(self, log_probs: Tensor, rows: np.ndarray, uniforms: np.ndarray | None = None) -> np.ndarray:
        """An option from each of the listed rows."""
        drawn = np.empty(len(rows), np.int64)
        uniforms = self.rng.random(len(rows)) if uniforms is None else uniforms
        table = to_numpy(log_probs)
        check_finite(table.clip(FORBIDDEN), "the policy's odds")
        _pick_each(table, np.array(rows, np.int64), uniforms, float(self.temperature), drawn)
        return drawn


@compiled
def _pick_each(
    table: np.ndarray, rows: np.ndarray, uniforms: np.ndarray, temperature: float, out: np.ndarray
) -> None:
    for i in range(len(rows)):
        out[i] = pick(table[rows[i]], uniforms[i], temperature)[0]
