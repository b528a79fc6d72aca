"""The one timer: `time_calls` times one call, and `time_interleaved` has contenders take turns at it."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from placement.envs.measure.faster import clearly_faster

MIN_ROUNDS = 5
MAX_ROUNDS = 200
# A turn lasts about this long. Its first call is not timed if others follow: it meets cold caches, and
# the last contender's threads still spinning.
TURN_SECONDS = 0.02
MAX_CALLS_A_TURN = 10
LONG_CALL_SECONDS = 0.05  # cold caches hardly slow a call this long, so it is a turn by itself
# A race tests after every round, and each test may err. So it drops a contender only at a small risk, or
# when that is far behind in every round.
RACE_RISK = 0.005
FAR_BEHIND = 1.3
NOISY_SPREAD = 1.6  # the 90th percentile over the 10th
NOISE_NOTE = "the timings vary widely; other work on this machine takes the cores that a split needs"

Clock = Callable[[], float]


@dataclass(frozen=True)
class Measurement:
    """One plan's timings, or why it has none."""

    samples: tuple[float, ...] = ()  # seconds: the median of each round, so that rounds can be paired
    error: str | None = None
    precisions: Mapping[str, str] = field(default_factory=dict)  # by device
    machine: Mapping[str, str] = field(default_factory=dict)  # the processor and the libraries' versions

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def seconds(self) -> float:
        """The median; inf for a failure."""
        return self.percentile(50)

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.samples, percent)) if self.samples else math.inf

    @property
    def spread(self) -> dict[str, float]:
        return {
            name: self.percentile(at) for name, at in (("min", 0), ("p10", 10), ("p90", 90), ("max", 100))
        }

    @property
    def is_noisy(self) -> bool:
        return self.percentile(90) > NOISY_SPREAD * self.percentile(10)

    def speedups_over(self, other: "Measurement") -> np.ndarray:
        """The ratio in each round that two measurements of one interleaved run have in common."""
        shared = min(len(self.samples), len(other.samples))
        return np.divide(other.samples[:shared], self.samples[:shared])

    def speedup_over(self, other: "Measurement") -> float:
        """The median ratio of two measurements from one interleaved run."""
        return float(np.median(self.speedups_over(other)))


def rounds(seconds: float, least: int, most: float = math.inf) -> Iterator[int]:
    """Count from 1 to `least`, and on towards `most` until `seconds` have passed."""
    deadline = time.perf_counter() + seconds
    for number in itertools.count(1):
        yield number
        if number >= least and (number >= most or time.perf_counter() >= deadline):
            return


def time_calls(
    call: Callable[[], object], seconds: float = 0.0, least: int = 1, clock: Clock = time.perf_counter
) -> list[float]:
    """The seconds of each call in a row: `least` of them, and more until `seconds` have passed."""
    taken = []
    for _ in rounds(seconds, least):
        started = clock()
        call()
        taken.append(clock() - started)
    return taken


def time_interleaved(
    calls: Sequence[Callable[[], object]],
    seconds: float = 1.0,
    min_rounds: int = MIN_ROUNDS,
    *,
    clock: Clock = time.perf_counter,
    warm_up_calls: int = 1,
    race_after: int | None = None,
) -> list[Measurement]:
    """Warm the calls up, then time them in shuffled rounds for about `seconds` in all.

    Taking turns makes a change in the machine's load hit them all alike.
    After `race_after` rounds, those that have clearly lost drop out, and it ends when one is left.
    """
    for call in list(calls) * warm_up_calls:
        call()
    samples: list[list[float]] = [[] for _ in calls]
    running = list(range(len(calls)))
    shuffler = np.random.default_rng(0)
    for number in rounds(seconds, min_rounds, MAX_ROUNDS):
        for i in shuffler.permutation(running):
            samples[i].append(_turn(calls[i], clock))
        if race_after is not None and number >= race_after and len(running) > 1:
            leader = min((samples[i] for i in running), key=np.median)
            running = [i for i in running if not _has_lost(np.divide(samples[i], leader))]
            if len(running) == 1:
                break
    return [Measurement(tuple(taken)) for taken in samples]


def _has_lost(slowdowns: np.ndarray) -> bool:
    return slowdowns.min() > FAR_BEHIND or clearly_faster(slowdowns, risk=RACE_RISK)


def _turn(call: Callable[[], object], clock: Clock) -> float:
    (first,) = time_calls(call, clock=clock)
    if first >= LONG_CALL_SECONDS:
        return first
    count = int(np.clip(TURN_SECONDS / max(first, 1e-9), 1, MAX_CALLS_A_TURN))
    return float(np.median(time_calls(call, least=count, clock=clock)))
