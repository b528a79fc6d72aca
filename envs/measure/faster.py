"""The one test of "faster": a lower confidence bound on the speedup is above 1."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

RISK = 0.05  # of calling a contender faster when it is not

Speedups = Sequence[float] | np.ndarray  # one for each independent pair of timings
# The sign test assumes nothing about the noise, so an interrupted timing cannot mislead it. It needs seven
# pairs to reach a risk of 1%. Where a pair is costly, the t-test can decide from three.
Statistic = Literal["sign", "t"]


def clearly_faster(
    speedups: Speedups, least: float = 1.0, risk: float = RISK, statistic: Statistic = "sign"
) -> bool:
    """Whether there is a gain, at this risk, and the median speedup is at least `least`."""
    return bool(speedup_at_least(speedups, risk, statistic) > 1 and np.median(speedups) >= least)


def speedup_at_least(speedups: Speedups, risk: float, statistic: Statistic = "sign") -> float:
    """What the true speedup exceeds, at this risk. It is 0 if there are too few pairs to tell."""
    from scipy.special import bdtr, stdtrit  # scipy.stats would take a second to load

    if statistic == "t":
        logs = np.log(speedups)
        margin = stdtrit(len(logs) - 1, 1 - risk) * logs.std(ddof=1) / np.sqrt(len(logs))
        return float(np.exp(logs.mean() - margin))
    ordered = np.sort([speedup for speedup in speedups if speedup != 1])  # a tie speaks for neither side
    # For each of them, the chance that it lies above the true median.
    chances = bdtr(np.arange(len(ordered)), len(ordered), 0.5)
    return float(ordered[chances <= risk].max(initial=0))
