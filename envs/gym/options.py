"""The keywords that every environment takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from placement.graphs.support.errors import InputError, unknown

STRUCTURAL_FEATURES = ("degree", "type", "shape", "position", "fractal")
CHOICES = {
    "coarsening": ("cuts", "chains", "colocation", "outputs", "none"),
    "reward": ("inverse", "linear", "sqrt"),
    "order": ("graph", "path", "ready", "sweep"),
    "start": ("random", "single"),
}

# A structural feature, a node attribute, or a function from a Graph to (ops,) values.
Feature = str | Callable


@dataclass(frozen=True)
class EnvOptions:
    coarsening: str = "cuts"  # the fixed rule that merges ops into nodes
    max_nodes: int = 1024  # larger graphs are merged further
    max_devices: int | None = None  # by default, what the problems need
    features: Sequence[Feature] | None = None  # by default the structural ones, and the graphs' attributes
    reward: str = "inverse"  # with t the time over the unsplit time: 1 / t, -t or -2 sqrt(t)
    dense: bool = True  # spread the reward over the steps
    memory_penalty: float | None = None  # seconds for each GB over; by default, worse than all that fits
    order: str = "graph"  # of the ops: the graph's own, one of ordering.py, or a sweep's
    start: str = "random"  # the placement that Refine begins with
    measure: bool | Callable = False
    flat: bool = False

    def __post_init__(self) -> None:
        for name, known in CHOICES.items():
            if getattr(self, name) not in known:
                raise InputError(unknown(name, getattr(self, name), known))
        if not 0 <= (self.memory_penalty or 0) < math.inf:
            raise InputError(f"memory_penalty must be finite and 0 or more, not {self.memory_penalty}")
        if self.max_nodes < 1:
            raise InputError(f"a coarse graph needs at least 1 node, not {self.max_nodes}")
        if isinstance(self.features, str):
            raise InputError(f"features must be a list, not {self.features!r}")

    def changed(self, changes: Mapping[str, Any]) -> "EnvOptions":
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                raise InputError(unknown("environment option", name, names))
        return replace(self, **changes)


def feature_name(feature: Feature) -> str:
    return feature if isinstance(feature, str) else getattr(feature, "__name__", type(feature).__name__)
