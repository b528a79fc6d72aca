"""A ranker's settings. The command line reads this module, so it imports nothing heavy."""

import math
from dataclasses import dataclass

from placement.graphs.support.errors import InputError, unknown

MAX_BYTES = 2 * 2**30  # what one archive may inflate to, unless the caller allows more
MEMORY_BYTES = 2**30  # of graphs that training holds at once
SPLITS = ("train", "valid", "test")

CHOICES = {
    "model": ("default", "pruned", "table", "sage", "gcn", "mlp"),
    "join": ("early", "late"),
    "loss": ("hinge", "listmle", "mse"),
    "partition": ("topological", "metis"),
    "other_segments": ("stale", "fresh"),
}
_RANGES = {
    "steps": (1, math.inf),
    "batch": (2, 4096),
    "width": (1, 1024),
    "segment_size": (1, math.inf),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class RankerSettings:
    model: str = "default"  # a blend of "pruned", "table", ridge regression and counts of changes
    join: str = "early"  # the configuration goes onto the nodes, or ("late") beside the pooled graph
    loss: str = "hinge"
    attention: bool = False  # across configurations, which makes a score depend on its batch
    steps: int | None = None  # None follows the amount of data
    batch: int = 32  # configurations in a step of the graph network
    width: int = 32
    learning_rate: float = 5e-3
    segment_size: int | None = 1000  # nodes that get gradients in a step; None is the whole graph
    partition: str = "topological"
    other_segments: str = "stale"  # read from a table of old embeddings, or computed without gradients
    stale_keep: float = 0.5  # the chance that a stale embedding is kept
    seed: int = 0

    def __post_init__(self) -> None:
        for key, choices in CHOICES.items():
            if getattr(self, key) not in choices:
                raise InputError(unknown(key, getattr(self, key), choices))
        for key, (low, high) in _RANGES.items():
            value = getattr(self, key)
            if value is None and key in ("steps", "segment_size"):
                continue
            if type(value) is not int or not low <= value <= high:
                span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
                raise InputError(f"{key} must be a whole number {span}, not {value!r}")
        if not 0 < self.learning_rate <= 1:
            raise InputError(f"learning_rate must be above 0 and at most 1, not {self.learning_rate}")
        if not 0 <= self.stale_keep <= 1:
            raise InputError(f"stale_keep must be from 0 to 1, not {self.stale_keep}")
        if self.attention and self.join == "late":
            raise InputError("attention across configurations needs the early join")

    @property
    def prunes(self) -> bool:
        return self.model in ("default", "pruned")
