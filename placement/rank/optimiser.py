"""What gradient training shares: the optimiser, its schedule, and seeding."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from placement.learn.divergence import DivergedError, LastGood

WARM_UP_SHARE = 0.05
WEIGHT_DECAY = 0.1


class Optimiser:
    """AdamW for a fixed number of steps. The rate falls to zero, so no stopping point has to be chosen."""

    def __init__(self, parameters: Iterable[nn.Parameter], steps: int, rate: float) -> None:
        self._parameters = list(parameters)
        self._optimiser = torch.optim.AdamW(self._parameters, rate, weight_decay=WEIGHT_DECAY, fused=True)
        self._last_good = LastGood(self._parameters)
        self._rate = rate
        self.steps = steps
        self.done = 0

    def step(self, loss: Tensor) -> None:
        """If training has diverged, it undoes the step before and raises."""
        warm_up = min(1.0, (self.done + 1) / (WARM_UP_SHARE * self.steps))
        self._optimiser.param_groups[0]["lr"] = self._rate * warm_up * (1 - self.done / self.steps)
        self._optimiser.zero_grad()
        loss.backward()
        gradients = [weights.grad for weights in self._parameters if weights.grad is not None]
        if not (loss + nn.utils.get_total_norm(gradients)).isfinite():
            self._last_good.restore()
            raise DivergedError(f"training diverged at step {self.done + 1}; lower the learning rate")
        self._last_good.keep()
        self._optimiser.step()
        self.done += 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for the block, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield
