"""How long each op takes on each device, and where those figures come from."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Costs:
    """Times in seconds. The optional figures are measured ones, and replace those of the cluster."""

    seconds: np.ndarray  # (ops, devices); inf where a device cannot run an op
    sources: tuple[str, ...]  # for each device: "recorded", "profiled", "estimated" or "given"
    launch: np.ndarray | None = None  # (devices,)
    link_latency: np.ndarray | None = None  # (devices, devices)
    link_bandwidth: np.ndarray | None = None  # (devices, devices) bytes a second
    cut_seconds: np.ndarray | None = None  # (tensors,) added to a stage whose tensor is read outside it
    notes: tuple[str, ...] = ()
    elsewhere: bool = False  # profiled on another machine, so plans cannot be measured on this one
    # For each device, the least and most that a measured time was of an estimated one in validation.
    # None where the times are not estimates, or no timings stand behind them.
    error: tuple[tuple[float, float] | None, ...] = ()
