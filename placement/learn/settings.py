"""What defines a learned method. A paper is a choice of these settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from placement.graphs.errors import InputError, unknown

FEATURES = ("degree", "type", "shape", "position", "fractal")
CHOICES = {
    "coarsening": ("cuts", "chains", "colocation", "none"),
    "encoder": ("gcn", "message", "pooled", "position", "dagnn", "none", "custom"),
    "grouper": ("parse", "best-edge", "learned", "none"),
    "head": ("mlp", "stepwise", "replay", "rnn"),
    "reward": ("linear", "inverse", "sqrt"),
    "credit": ("schedule", "final", "moves"),
    "baseline": ("optimistic", "batch", "moving"),
}
RANGES = {
    "max_nodes": (1, 4096),
    "width": (4, 512),
    "layers": (1, 16),
    "samples": (2, 4096),
    "updates": (1, 10**9),
    "learning_rate": (1e-9, 1.0),
    "entropy": (1e-9, 1e3),
    "final_entropy": (1e-9, 1e3),
    "memory_penalty": (0.0, 1e12),
}
REPLAY_VALUES = 2**24


@dataclass(frozen=True)
class Settings:
    coarsening: str = "cuts"  # the fixed rule that merges ops into nodes
    max_nodes: int = 1024  # larger graphs are merged further
    features: tuple[str, ...] = FEATURES  # the structural ones; costs are always shown
    encoder: str = "gcn"
    grouper: str = "parse"  # how nodes are grouped, after the encoder
    head: str = "stepwise"  # what gives each group a device
    width: int = 48
    layers: int = 2  # rounds of message passing
    samples: int = 32  # placements for each update
    updates: int = 600  # the effort when no limit is given
    learning_rate: float = 2.5e-3  # it falls to a tenth over the second half of a run
    entropy: float = 0.3  # the bonus at the start, in mean node times for each nat
    final_entropy: float = 0.01  # it falls geometrically to this
    reward: str = "linear"  # minus the seconds, their inverse, or minus their square root
    credit: str = "schedule"  # a choice answers for its stretch of the schedule, the total, or later moves
    baseline: str = "optimistic"  # the batch's soft best, its mean, or a moving mean for each node
    memory_penalty: float = (
        0.0  # seconds for each GB over; at 0, what does not fit is worse than all that does
    )

    def __post_init__(self) -> None:
        for name, known in CHOICES.items():
            if getattr(self, name) not in known:
                raise InputError(unknown(name, getattr(self, name), known))
        for name, (low, high) in RANGES.items():
            value, whole = getattr(self, name), isinstance(low, int)
            number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
            if not (number and low <= value <= high):
                kind = "whole number" if whole else "number"
                raise InputError(f"{name} must be a {kind} from {low:g} to {high:g}, not {value!r}")
        if not isinstance(self.features, list | tuple):
            raise InputError(f"features must be a list of names, not {self.features!r}")
        for name in self.features:
            if name not in FEATURES:
                raise InputError(unknown("feature", name, FEATURES))
        object.__setattr__(self, "features", tuple(name for name in FEATURES if name in self.features))
        if self.credit == "moves" and self.reward != "linear":
            raise InputError("credit for moves is a sum of drops in time, so it needs the linear reward")
        if (
            self.head == "replay"
            and self.samples * self.max_nodes**2 * self.width * self.layers > REPLAY_VALUES
        ):
            raise InputError(
                "the replay head keeps an encoder pass for every move, and would run out of memory; "
                "lower max_nodes, samples, width or layers"
            )

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                raise InputError(unknown("setting", name, names))
        return replace(self, **changes)


PRESETS = {
    "hsdag": Settings(),
    "placeto": Settings(encoder="pooled", grouper="none", width=32),
    "hsdag-paper": Settings(
        coarsening="chains",
        grouper="best-edge",
        head="mlp",
        width=128,
        samples=20,
        updates=100,
        learning_rate=1e-3,
        entropy=0.01,
        final_entropy=0.01,
        reward="inverse",
        credit="final",
        baseline="batch",
    ),
    "placeto-paper": Settings(
        coarsening="colocation",
        max_nodes=48,
        features=(),
        encoder="pooled",
        grouper="none",
        head="replay",
        width=16,
        layers=8,
        samples=8,
        updates=100,
        entropy=0.05,
        final_entropy=0.005,
        credit="moves",
        baseline="moving",
        memory_penalty=2.0,
    ),
    "rnn": Settings(
        coarsening="chains",
        features=("degree", "type", "shape", "position"),
        encoder="none",
        grouper="learned",
        head="rnn",
        width=64,
        samples=8,
        updates=200,
        entropy=0.01,
        final_entropy=0.001,
        reward="sqrt",
        credit="final",
        baseline="moving",
    ),
}


def find_settings(method: str, changes: Mapping[str, Any]) -> Settings:
    if method not in PRESETS:
        raise InputError(unknown("learned method", method, PRESETS))
    return PRESETS[method].changed(changes)
