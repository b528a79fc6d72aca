"""The floor that a ranker has to beat within one graph: ridge regression on one-hot configurations."""

import numpy as np
from scipy.stats import rankdata

from placement.rank.configs import ConfigGraph

PENALTIES = np.logspace(-2, 3, 11)
MAX_CELLS = 2**26


def _design(train: ConfigGraph, graph: ConfigGraph) -> np.ndarray:
    """A column for each value that an entry takes in `train`, where it takes several."""
    seen, given = train.configs.reshape(len(train), -1), graph.configs.reshape(len(graph), -1)
    varying = np.flatnonzero((seen != seen[0]).any(0))
    columns = [given[:, [entry]] == np.unique(seen[:, entry]) for entry in varying]
    return np.concatenate([np.zeros((len(graph), 1), np.bool_), *columns], axis=1)


def ridge_scores(train: ConfigGraph, test: ConfigGraph) -> np.ndarray:
    """Fitted to the runtimes' ranks, which orders far better than a fit to the runtimes or their logarithms.

    Leave-one-out error on `train` chooses the penalty. A design of over MAX_CELLS keeps evenly spaced rows.
    """
    width = _design(train, train.take(np.arange(1))).shape[1]
    train = train.take(np.arange(0, len(train), -(-len(train) * width // MAX_CELLS)))
    design = _design(train, train).astype(np.float32)
    design -= design.mean(0)
    target = rankdata(train.timed()) / len(train)
    target -= target.mean()
    left, singular, right = np.linalg.svd(design, full_matrices=False)
    projected, squares = target @ left, left**2

    def left_out_error(penalty: float) -> float:
        shrink = singular**2 / (singular**2 + penalty)
        leverage = np.minimum(squares @ shrink + 1 / len(train), 1 - 1e-6)
        return float((((target - left @ (shrink * projected)) / (1 - leverage)) ** 2).mean())

    penalty = min(PENALTIES, key=left_out_error)
    weights = (singular / (singular**2 + penalty) * projected) @ right
    return np.einsum("ij,j->i", _design(train, test), weights)
