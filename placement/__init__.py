"""Decide which op of a neural network runs on which device, run it that way, and measure the gain."""

import importlib
import os
from typing import Any

# These libraries report usage unless told otherwise before their import. Subprocesses inherit the choice.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

__version__ = "0.1.0"

# The whole public surface. Each name loads on first use, which keeps `import placement` light.
_HOMES = {
    "InfeasibleError": "placement.graphs.errors",
    "InputError": "placement.graphs.errors",
    "PlacementError": "placement.graphs.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'placement' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
