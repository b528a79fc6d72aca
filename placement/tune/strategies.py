"""Which points to time next. A strategy keeps no state but the history, so any search can resume."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping

from placement.tune.jobs.space import Point, Space

History = Mapping[Point, float]
"""The speedup of each point tried, in order; 0 for a failure. The default is in it, at 1."""

Strategy = Callable[[Space, History, random.Random], Iterator[Point]]
"""Suggests points, best first. `propose` passes over those that are repeats or not in the space."""

MAX_SUGGESTIONS = 5000
PARENTS = 6
START_TEMPERATURE = 0.05  # in log speedup: at first a loss of 5% is taken one time in three
COOLING = 0.97
UNGUIDED_TRIALS = 8
RANKED_CANDIDATES = 256


def exhaustive(space: Space, history: History, rng: random.Random) -> Iterator[Point]:
    return (point for point in space if point not in history)


def at_random(space: Space, history: History, rng: random.Random) -> Iterator[Point]:
    while True:
        yield space.draw(rng)


def annealing(space: Space, history: History, rng: random.Random) -> Iterator[Point]:
    """Neighbours of the point that a Metropolis walk through the history has reached."""
    current, coin = space.default, random.Random(0)
    for step, (point, speedup) in enumerate(history.items()):
        temperature = max(START_TEMPERATURE * COOLING**step, 1e-6)
        if speedup > 0 and math.log(speedup / history[current]) > temperature * math.log(1 - coin.random()):
            current = point
    for attempt in itertools.count():
        point = current
        for _ in range(1 + attempt // 200):  # further afield once the neighbours are used up
            point = space.neighbour(point, rng)
        yield point


def evolution(space: Space, history: History, rng: random.Random) -> Iterator[Point]:
    """Each single change first, since most do nothing or harm; then children of the fastest points."""
    yield from itertools.takewhile(lambda point: sum(map(bool, point)) == 1, space)
    parents = _fastest(history, PARENTS)
    while True:
        first, second = (parents[int(len(parents) * rng.random() ** 2)] for _ in range(2))
        child = tuple(_inherit(pair, rng) for pair in zip(first, second, strict=True))
        yield space.neighbour(child, rng) if child in history or rng.random() < 0.25 else child


def _inherit(pair: tuple[int, int], rng: random.Random) -> int:
    """A change is what made its parent fast, so it mostly wins over the default."""
    changes = [value for value in pair if value]
    return rng.choice(changes if changes and rng.random() < 0.7 else pair)


def guided(space: Space, history: History, rng: random.Random) -> Iterator[Point]:
    """Fit the ranker to the trials so far, and take what it expects to be fastest."""
    if len(history) <= UNGUIDED_TRIALS:
        yield from at_random(space, history, rng)
    from placement.rank.guide import score_settings

    def described(point: Point) -> dict[str, bool | int | float | str]:
        settings = space.settings(point)
        return {**settings.sizes, **settings.flags}

    leaders = _fastest(history, 3)
    drawn = [space.draw(rng) for _ in range(RANKED_CANDIDATES)]
    drawn += [space.neighbour(rng.choice(leaders), rng) for _ in range(RANKED_CANDIDATES)]
    candidates = [point for point in dict.fromkeys(drawn) if point not in history and point in space]
    if candidates:
        times = [1 / speedup if speedup else math.inf for speedup in history.values()]
        timed, untimed = [*map(described, history)], [*map(described, candidates)]
        scores = score_settings(timed, times, untimed)
        yield from (candidates[position] for position in scores.argsort(kind="stable"))


def _fastest(history: History, count: int) -> list[Point]:
    return sorted((point for point in history if history[point]), key=lambda point: -history[point])[:count]


STRATEGIES: dict[str, Strategy] = {
    "evolution": evolution,
    "exhaustive": exhaustive,
    "random": at_random,
    "anneal": annealing,
    "guided": guided,
}


def propose(strategy: Strategy, space: Space, history: History, count: int, seed: int) -> list[Point]:
    """Up to `count` new points; none only when the whole space has been tried."""
    if len(history) >= space.count:
        return []
    rng = random.Random(f"{seed} {len(history)}")
    suggested = itertools.chain(itertools.islice(strategy(space, history, rng), MAX_SUGGESTIONS), space)
    chosen: dict[Point, None] = {}
    for point in suggested:
        if point not in history and point in space:
            chosen[point] = None
            if len(chosen) == count:
                break
    return list(chosen)
