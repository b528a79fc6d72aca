"""The ranker's model for few timings, as a guide for a search over named settings such as compiler flags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from placement.graphs.support.errors import InputError
from placement.rank.configs import ConfigGraph
from placement.rank.ridge import fit_kernel_ridge

NamedValues = Mapping[str, bool | int | float | str]


def score_settings(
    timed: Sequence[NamedValues], seconds: Sequence[float], candidates: Sequence[NamedValues]
) -> np.ndarray:
    """Learn from the timed choices, and score each candidate; lower is predicted faster.

    A missing key stands for its default, and inf for a failed trial. Until two trials differ, all score 0.
    """
    times = np.array(seconds, np.float64)
    if len(times) != len(timed) or not (times > 0).all():
        raise InputError("each timed choice needs one time above 0, or inf if it failed")
    finished = np.isfinite(times)
    if not finished.any() or not candidates:
        return np.zeros(len(candidates))
    times[~finished] = 2 * times[finished].max()
    whole = ConfigGraph(
        name="settings",
        node_features=np.zeros((1, 1), np.float32),
        opcodes=np.zeros(1, np.int64),
        edges=np.zeros((0, 2), np.int64),
        configs=_encode([*timed, *candidates]),
        columns="settings",
    )
    known = replace(whole.take(np.arange(len(timed))), runtimes=times).distinct()
    if np.ptp(known.timed()) == 0:
        return np.zeros(len(candidates))
    return fit_kernel_ridge(known).score(whole)[len(timed) :]


def _encode(choices: Sequence[NamedValues]) -> np.ndarray:
    """A column of categories for each key. A number also gets "is above" columns, so that order counts."""
    columns: list[Sequence[int]] = [[0] * len(choices)]
    for key in sorted({key for choice in choices for key in choice}):
        values = [choice.get(key) for choice in choices]
        codes = {text: code for code, text in enumerate(sorted(set(map(repr, values))))}
        columns.append([codes[repr(value)] for value in values])
        numbers = [None if isinstance(value, bool | str) else value for value in values]
        steps = sorted({number for number in numbers if number is not None})
        if len(steps) > 2:
            columns += [[-1 if n is None else int(n > step) for n in numbers] for step in steps[:-1]]
    return np.array(columns, np.float32).T.copy()
