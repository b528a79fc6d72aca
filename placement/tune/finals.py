"""From quick looks to one candidate: time the leaders again, then drop the settings that do nothing."""

import statistics
from collections.abc import Iterable, Sequence
from functools import reduce

from placement.envs.tuned.store import Settings
from placement.graphs import progress
from placement.tune.confirmation import LEAST_SPEEDUP
from placement.tune.lab import Bench

FINALISTS = 8
LAST_ROUND = 3
LEAST_EFFECT = 1.015


def _speedups(bench: Bench, candidates: Sequence[Settings], seconds: float) -> list[float]:
    return [timing.speedup for timing in bench.race(candidates, seconds)]


def _best(timed: Iterable[tuple[Settings, float]], count: int) -> list[tuple[Settings, float]]:
    """Each setting has to earn its place, so of two that are about as fast the simpler comes first."""
    return sorted(timed, key=lambda pair: -pair[1] / LEAST_EFFECT ** len(pair[0].names))[:count]


def pick_winner(
    bench: Bench, tried: Sequence[tuple[Settings, float]], incumbent: Settings | None, seconds: float
) -> Settings | None:
    """The best of many noisy figures is mostly luck. None if nothing clearly beats what jobs use now."""
    progress.report("timing the leaders again")
    hopefuls = [(settings, speedup) for settings, speedup in tried if speedup > 1 and settings != incumbent]
    field = _best(hopefuls, FINALISTS)
    if not field:
        return None
    quick = {settings.key: speedup for settings, speedup in field}
    finalists = [settings for settings, _ in field]
    field = _best(zip(finalists, _speedups(bench, finalists, seconds / 2), strict=True), LAST_ROUND)
    finalists = [settings for settings, _ in field]
    last = _speedups(bench, [*finalists, incumbent] if incumbent else finalists, seconds / 2)
    to_beat = LEAST_SPEEDUP * (max(1, last.pop()) if incumbent else 1)
    # The median of its three timings, since a neighbour's burst of work can spoil any one of them.
    scores = [
        (settings, statistics.median([quick[settings.key], second, third]))
        for (settings, second), third in zip(field, last, strict=True)
        if second and third
    ]
    winners = _best((pair for pair in scores if pair[1] >= to_beat), 1)
    return winners[0][0] if winners else None


def simplify(bench: Bench, winner: Settings, seconds: float) -> tuple[Settings, dict[str, float]]:
    """The winner without its idle settings, and the speedup that is lost without each one that remains."""
    if len(winner.names) == 1:
        return winner, {}
    progress.report("finding the settings that matter")
    _, effects = _effects(bench, winner, [], seconds / 2)
    lean = reduce(Settings.without, [name for name in effects if effects[name] < LEAST_EFFECT], winner)
    if lean.names and lean != winner and bench.can_build(lean):
        # Two settings may each stand in for the other, so check.
        (lean_speedup, full_speedup), lean_effects = _effects(bench, lean, [winner], seconds / 2)
        if lean_speedup * LEAST_EFFECT >= full_speedup:
            return lean, lean_effects
    return winner, effects


def _effects(
    bench: Bench, settings: Settings, rivals: Sequence[Settings], seconds: float
) -> tuple[list[float], dict[str, float]]:
    """The speedups of the settings and their rivals, and each setting's effect, from one run."""
    names = [
        name for name in settings.names if len(settings.names) > 1 and bench.can_build(settings.without(name))
    ]
    contenders = [settings, *rivals]
    speedups = _speedups(bench, [*contenders, *map(settings.without, names)], seconds)
    # Where the rest fails without a setting, the whole gain depends on it.
    withouts = zip(names, speedups[len(contenders) :], strict=True)
    return speedups[: len(contenders)], {name: round(speedups[0] / (rest or 1), 3) for name, rest in withouts}
