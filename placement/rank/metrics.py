"""How well scores, lower meaning faster, order one graph's runtimes."""

import math

import numpy as np
from scipy.stats import kendalltau

TOP_K = {"tile": (1, 5, 10), "layout": (1, 10, 100)}


def top_k_error(scores: np.ndarray, runtimes: np.ndarray, k: int) -> float:
    """How much slower the best of the k first choices is than the best of all."""
    return float(runtimes[np.argsort(scores, kind="stable")[:k]].min() / runtimes.min() - 1)


def _untied_pairs(*keys: np.ndarray) -> int:
    _, ties = np.unique(np.stack(keys, axis=1), axis=0, return_counts=True)
    return math.comb(len(keys[0]), 2) - int((ties * (ties - 1) // 2).sum())


def kendall_tau(scores: np.ndarray, runtimes: np.ndarray) -> float:
    """Tau-b. It is NaN where all runtimes are equal, and 0 where only the scores are."""
    if np.ptp(runtimes) == 0:
        return math.nan
    return 0.0 if np.ptp(scores) == 0 else float(kendalltau(scores, runtimes).statistic)


def ordered_pair_accuracy(scores: np.ndarray, runtimes: np.ndarray) -> float:
    """Of the pairs whose runtimes differ, the share that the scores put in that order. A tie is wrong."""
    by_runtime, by_score = _untied_pairs(runtimes), _untied_pairs(scores)
    if by_runtime == 0:
        return math.nan
    # Counting pairs one by one would take quadratic time. Kendall's tau gives the right pairs less the wrong
    # ones (`lead`), and the ties give their sum (`decided`).
    lead = round(kendall_tau(scores, runtimes) * math.sqrt(by_runtime * by_score))
    decided = by_runtime + by_score - _untied_pairs(scores, runtimes)
    return (decided + lead) / 2 / by_runtime


def all_metrics(scores: np.ndarray, runtimes: np.ndarray, kind: str) -> dict[str, float]:
    return {
        "kendall_tau": kendall_tau(scores, runtimes),
        "ordered_pair_accuracy": ordered_pair_accuracy(scores, runtimes),
        **{f"top_{k}_error": top_k_error(scores, runtimes, k) for k in TOP_K[kind]},
    }
