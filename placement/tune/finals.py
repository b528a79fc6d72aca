"""From short timings to one candidate: time the leaders again, then drop the settings that do nothing.

This only chooses. Whether the candidate is faster is decided by `confirmation`, on timings of its own.
"""

import statistics
from collections.abc import Iterable, Sequence
from functools import reduce

from placement.graphs.support import progress
from placement.tune.confirmation import MIN_SPEEDUP
from placement.tune.jobs.store import CompilerSettings
from placement.tune.runner import TrialRunner

FINALISTS = 8
LAST_ROUND = 3
MIN_EFFECT = 1.015


def _speedups(runner: TrialRunner, candidates: Sequence[CompilerSettings], seconds: float) -> list[float]:
    return [timing.speedup for timing in runner.compare(candidates, seconds)]


def _best(
    timed: Iterable[tuple[CompilerSettings, float]], count: int
) -> list[tuple[CompilerSettings, float]]:
    """Of two that are about as fast, the one with fewer settings comes first."""
    return sorted(timed, key=lambda pair: -pair[1] / MIN_EFFECT ** len(pair[0].names))[:count]


def pick_winner(
    runner: TrialRunner,
    tried: Sequence[tuple[CompilerSettings, float]],
    incumbent: CompilerSettings | None,
    seconds: float,
) -> CompilerSettings | None:
    """Time the leaders twice more, since the best of many noisy figures is mostly luck.

    None if none leads what jobs use now by the least gain.
    """
    progress.report("timing the leaders again")
    faster = [(settings, speedup) for settings, speedup in tried if speedup > 1 and settings != incumbent]
    leaders = _best(faster, FINALISTS)
    if not leaders:
        return None
    quick = {settings.key: speedup for settings, speedup in leaders}
    finalists = [settings for settings, _ in leaders]
    leaders = _best(zip(finalists, _speedups(runner, finalists, seconds / 2), strict=True), LAST_ROUND)
    finalists = [settings for settings, _ in leaders]
    last = _speedups(runner, [*finalists, incumbent] if incumbent else finalists, seconds / 2)
    to_beat = MIN_SPEEDUP * (max(1, last.pop()) if incumbent else 1)
    # The median of its three timings, since other work on the machine can spoil any one of them.
    scores = [
        (settings, statistics.median([quick[settings.key], second, third]))
        for (settings, second), third in zip(leaders, last, strict=True)
        if second and third
    ]
    winners = _best((pair for pair in scores if pair[1] >= to_beat), 1)
    return winners[0][0] if winners else None


def simplify(
    runner: TrialRunner, winner: CompilerSettings, seconds: float
) -> tuple[CompilerSettings, dict[str, float]]:
    """The winner without its idle settings, and the speedup that is lost without each one that remains."""
    if len(winner.names) == 1:
        return winner, {}
    progress.report("finding the settings that matter")
    _, effects = _effects(runner, winner, [], seconds / 2)
    lean = reduce(CompilerSettings.without, [name for name in effects if effects[name] < MIN_EFFECT], winner)
    if lean.names and lean != winner and runner.can_build(lean):
        # Two settings may each stand in for the other, so check.
        (lean_speedup, full_speedup), lean_effects = _effects(runner, lean, [winner], seconds / 2)
        if lean_speedup * MIN_EFFECT >= full_speedup:
            return lean, lean_effects
    return winner, effects


def _effects(
    runner: TrialRunner, settings: CompilerSettings, rivals: Sequence[CompilerSettings], seconds: float
) -> tuple[list[float], dict[str, float]]:
    """The speedups of the settings and their rivals, and each setting's effect, from one run."""
    names = [
        name
        for name in settings.names
        if len(settings.names) > 1 and runner.can_build(settings.without(name))
    ]
    contenders = [settings, *rivals]
    speedups = _speedups(runner, [*contenders, *map(settings.without, names)], seconds)
    # Where the rest fails without a setting, the whole gain depends on it.
    withouts = zip(names, speedups[len(contenders) :], strict=True)
    return speedups[: len(contenders)], {name: round(speedups[0] / (rest or 1), 3) for name, rest in withouts}
