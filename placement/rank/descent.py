"""What the two kinds of model share in training: the optimiser, its schedule, and seeding."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from placement.graphs.errors import PlacementError

WARM_UP_SHARE = 0.05
WEIGHT_DECAY = 0.1


class Descent:
    """AdamW for a fixed number of steps. The rate falls to zero, so no stopping point has to be chosen."""

    def __init__(self, model: nn.Module, steps: int, rate: float) -> None:
        self._optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True)
        self._rate = rate
        self.steps = steps
        self.done = 0

    def step(self, loss: Tensor) -> None:
        if not loss.isfinite():
            raise PlacementError(f"training diverged at step {self.done + 1}; lower the learning rate")
        warmth = min(1.0, (self.done + 1) / (WARM_UP_SHARE * self.steps))
        self._optimiser.param_groups[0]["lr"] = self._rate * warmth * (1 - self.done / self.steps)
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        self.done += 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for the block, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield
