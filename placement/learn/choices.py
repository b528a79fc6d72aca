"""Random choices, kept in the form that REINFORCE needs.

Many samples share each distribution. So a network gives one small table of log-probabilities, and the
draws, which far outnumber its rows, are plain integers that never pass through autograd.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from placement.learn.compiled import FORBIDDEN, pick_each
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

    def loss(self, advantages: np.ndarray, entropy_bonus: float) -> Tensor:
        """The loss whose gradient is that of -advantage * log p(draw) + bonus * KL(p, prior), over the draws.

        The gradient of that divergence is the sum of p * log(p / prior) * grad log p. So both terms are
        constant weights on the table of log-probabilities.
        """
        rows, options = self.log_probs.shape
        summed = np.bincount(self.row * options + self.option, advantages.ravel()[self.slot], rows * options)
        credit = torch.as_tensor(summed).to(self.log_probs).view(rows, options)
        uses = torch.as_tensor(np.bincount(self.row, minlength=rows)).to(self.log_probs)
        with torch.no_grad():
            mass = uses[:, None] * self.log_probs.exp()
            surprise = self.log_probs if self.log_prior is None else self.log_probs - self.log_prior
            weights = entropy_bonus * mass * surprise - credit
        return (weights * self.log_probs).sum()


def log_softmax(logits: Tensor, allowed: Tensor) -> Tensor:
    """Over the last of two axes. Rows are short, and torch is far quicker across them than along them."""
    return torch.log_softmax(logits.masked_fill(~allowed, FORBIDDEN).T.contiguous(), dim=0).T


def to_numpy(values: Tensor) -> np.ndarray:
    return np.asarray(values.detach().cpu().numpy(), order="C")


class Sampler(NamedTuple):
    rng: np.random.Generator
    temperature: float = 1.0  # at 0, each draw is the likeliest option
    heat: float = 1.0  # divides the schedule head's logits themselves, so that the gradient knows of it

    def draw(self, log_probs: Tensor, rows: np.ndarray, uniforms: np.ndarray | None = None) -> np.ndarray:
        """An option from each of the listed rows."""
        drawn, uniforms = (
            np.empty(len(rows), np.int64),
            self.rng.random(len(rows)) if uniforms is None else uniforms,
        )
        table = to_numpy(log_probs)
        check_finite(table.clip(FORBIDDEN), "the policy's odds")
        pick_each(table, np.array(rows, np.int64), uniforms, float(self.temperature), drawn)
        return drawn
