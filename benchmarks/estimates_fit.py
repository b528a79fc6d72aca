"""Fits the coefficients of `kernel_times` to NeuSight's single ops, then its 16-bit terms to Helix's layer.

`python -m benchmarks.estimates --refit` runs it, validates the result and writes kernel_times.json.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares

from benchmarks.estimates_timings import PublishedTimes
from placement.envs.costs.kernel_times import Coefficients
from placement.envs.problem.cluster import Device

# name -> (first guess, least, most). The fit is drawn weakly to the guess.
Ranges = Mapping[str, tuple[float, float, float]]
_TILING: Ranges = {
    "base": (1.1, 1, 4),
    **dict.fromkeys(("pad_32", "pad_64", "pad_128"), (0.3, 0.01, 1)),
    "edge": (8, 1, 256),
    "startup": (16, 1, 1000),
    "idle": (0.5, 0.01, 20),
}
PRODUCTS: Ranges = {
    **{f"{family}_{term}": _TILING[term] for family in ("matmul", "batched", "conv") for term in _TILING},
    "conv_base": (0.7, 0.2, 4),  # Winograd's method does fewer FLOPs than are counted
    "overlap": (2, 1, 8),
    "throttle": (1, 0.05, 8),
    "throttle_ms": (1, 0.001, 100),
    "older_product": (1.1, 1, 3),
    "strip_columns": (2000, 100, 1e5),
    "cache_reach": (10, 0.1, 1000),
    "reread_bytes": (0.25, 0.01, 2),
    "product_traffic": (1.15, 1, 3),
    "product_call_share": (0.5, 0.01, 1),
}
STREAMING: Ranges = {
    "traffic": (1.15, 1, 3),
    "traffic_throttle": (0.1, 0.01, 1),
    "older_traffic": (1.1, 1, 3),
    "softmax_traffic": (1.3, 1, 4),
    "norm_traffic": (1.3, 1, 4),
    "wide_rows": (0.3, 0.01, 3),
    "row_arithmetic": (1, 0.01, 50),
    "call_share": (0.5, 0.01, 1),
}
# 16-bit products have their own copies of these terms, within the same ranges.
_WIDE = {**_TILING, **PRODUCTS, **STREAMING}
NARROW: Ranges = {
    **{
        f"narrow_{term}": _WIDE[term]
        for term in (*_TILING, "throttle", "overlap", "traffic", "traffic_throttle")
    },
    "head_us": (2, 0.01, 50),
}
PULL = 0.003  # of the first guess, against a mean error in log time
OUTLIER = 0.1  # errors in log time beyond this count by their size, and not its square
LONG_CALL = 3  # times the shortest call of its kind


def chip_of(device: Device) -> str:
    """The same for every form and memory size of a GPU."""
    return str(device.model).partition("-")[0]


def fit_single_ops(timings: Sequence[PublishedTimes]) -> dict[str, float]:
    """Every term but those of 16-bit arithmetic."""
    fitted = {name: guess for name, (guess, _, _) in {**PRODUCTS, **STREAMING, **NARROW}.items()}
    for ranges in (STREAMING, PRODUCTS):
        by_device: dict[Device, list[PublishedTimes]] = defaultdict(list)
        for each in timings:
            if each.is_product == (ranges is PRODUCTS):
                by_device[each.device].append(each)
        fitted |= _fit(ranges, [_long_calls(parts) for parts in by_device.values()], fitted)
    dispatch: dict[str, list[float]] = defaultdict(list)
    for each in timings:
        dispatch[each.kernels[0].kind].append(each.seconds.min() - (each.device.launch or 0))
    del dispatch["conv"]  # none of those timed is small enough to show it
    return fitted | {f"{k}_dispatch_us": round(1e6 * float(np.median(x)), 1) for k, x in dispatch.items()}


def fit_layers(timings: Sequence[PublishedTimes], others: Coefficients) -> dict[str, float]:
    """Adds the 16-bit terms, and changes no other."""
    return {**others, **_fit(NARROW, timings, others)}


def _long_calls(parts: Sequence[PublishedTimes]) -> PublishedTimes:
    """The calls that say more about the GPU than about its host, as one table."""
    kernels = [kernel for part in parts for kernel in part.kernels]
    seconds, floor = (np.concatenate([getattr(p, key) for p in parts]) for key in ("seconds", "floor"))
    kept = np.flatnonzero(seconds > LONG_CALL * floor)
    return PublishedTimes(parts[0].device, "", [kernels[i] for i in kept], seconds[kept], floor[kept])


def _fit(ranges: Ranges, timings: Sequence[PublishedTimes], fixed: Coefficients) -> dict[str, float]:
    guess, least, most = np.log(np.array(list(ranges.values()), float)).T
    count = sum(len(each.seconds) for each in timings)

    def residuals(logs: np.ndarray) -> np.ndarray:
        coefficients = {**fixed, **dict(zip(ranges, np.exp(logs), strict=True))}
        errors = np.concatenate([np.log(each.estimate(coefficients) / each.seconds) for each in timings])
        weights = np.sqrt(2 / (1 + np.sqrt(1 + (errors / OUTLIER) ** 2)) / count)  # the soft L1 loss
        return np.concatenate([errors * weights, PULL * (logs - guess)])

    found = least_squares(residuals, guess, bounds=(least, most), ftol=1e-3)
    return {name: float(f"{value:.4g}") for name, value in zip(ranges, np.exp(found.x), strict=True)}
