"""One set of results over another, paired by problem, with an interval."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from placement.matrix.runs import MatrixResult

FEWEST_PROBLEMS, FEWEST_SEEDS = 8, 2  # for an interval
RESAMPLES = 4000
FAILURE = (
    4.0  # a run with no plan counts as this many times the fastest plan, or as the slowest if that is more
)
TINY_SECONDS = 1e-30

Key = tuple[str, int]


class PairedRatio(NamedTuple):
    ratio: float | None  # None if the two sides share no problem that either placed
    low: float | None = None
    high: float | None = None
    problems: int = 0
    failed: int = 0  # of the first side's results

    def __str__(self) -> str:
        if self.ratio is None:
            return "no plan"
        interval = "" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})"
        return f"{self.ratio:.3f}{interval}" + (f", {self.failed} failed" if self.failed else "")


def paired_ratio(ours: Iterable[MatrixResult], theirs: Iterable[MatrixResult]) -> PairedRatio:
    """The geometric mean of our time over theirs, on the problems that both have.

    The 95% interval comes from resampling the problems, and each side's seeds. Results of one seed on one
    problem, as from several training families, are averaged first.
    """
    sides = list(ours), list(theirs)
    found: dict[Key, list[float]] = defaultdict(list)
    for result in (*sides[0], *sides[1]):
        if result.predicted_seconds is not None:
            found[_key(result)].append(result.predicted_seconds)
    keys = sorted(found.keys() & map(_key, sides[0]) & set(map(_key, sides[1])))
    failed = sum(result.predicted_seconds is None for result in sides[0])
    if not keys:
        return PairedRatio(None, failed=failed)
    penalties = {key: max(FAILURE * min(found[key]), *found[key]) for key in keys}
    first, second = (_logs(side, penalties) for side in sides)
    ratio = float(np.exp(first.mean() - second.mean()))
    if len(keys) < FEWEST_PROBLEMS or max(first.shape[1], second.shape[1]) < FEWEST_SEEDS:
        return PairedRatio(ratio, None, None, len(keys), failed)
    rng = np.random.default_rng(0)

    def shares(count: int) -> np.ndarray:
        """(resamples, count): how much of each resample each one makes up."""
        return rng.multinomial(count, np.full(count, 1 / count), RESAMPLES) / count

    of_problems = shares(len(keys))
    one, other = (((of_problems @ logs) * shares(logs.shape[1])).sum(axis=1) for logs in (first, second))
    low, high = np.exp(np.quantile(one - other, [0.025, 0.975])).tolist()
    return PairedRatio(ratio, low, high, len(keys), failed)


def _key(result: MatrixResult) -> Key:
    return result.tested_on, result.problem


def _logs(results: Sequence[MatrixResult], penalties: Mapping[Key, float]) -> np.ndarray:
    """(problems, seeds) log times. Where a seed has not run a problem yet, the others' mean stands in."""
    rows = {key: row for row, key in enumerate(penalties)}
    columns = {seed: column for column, seed in enumerate(sorted({result.seed for result in results}))}
    sums, counts = np.zeros((2, len(rows), len(columns)))
    for result in results:
        if (key := _key(result)) in rows:
            seconds = penalties[key] if result.predicted_seconds is None else result.predicted_seconds
            sums[rows[key], columns[result.seed]] += np.log(max(seconds, TINY_SECONDS))
            counts[rows[key], columns[result.seed]] += 1
    means = sums.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
    return np.where(counts > 0, sums / np.maximum(counts, 1), means)


Table = dict[tuple[str, str], dict[str, PairedRatio]]


def tabulate(results: Sequence[MatrixResult], against: str) -> Table:
    """By method and training family, then by test family: the time over that of the method `against`.

    If that is trained, a row is held against its runs on the same training family.
    """
    cells: dict[tuple[str, str], dict[str, Any]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        cells[result.method, result.trained_on][result.tested_on].append(result)

    def rival(trained_on: str, tested_on: str) -> list[MatrixResult]:
        rows = [row for row in cells if row == (against, trained_on)] or [x for x in cells if x[0] == against]
        return [result for row in rows for result in cells[row].get(tested_on, ())]

    return {
        row: {tested_on: paired_ratio(ours, rival(row[1], tested_on)) for tested_on, ours in columns.items()}
        for row, columns in cells.items()
        if row[0] != against
    }
