"""What a placer may spend, and the record of the best plans that it has scored."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import Schedule, Scores, evaluate, plan_from, plan_to_arrays, simulate
from placement.envs.simulator.batch import evaluate_with_stages
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError
from placement.graphs.support.loops import clock_without_compiling
from placement.graphs.support.text import format_seconds

KEPT_CANDIDATES = 8
ROUNDING = 1e-9  # times that differ by a smaller share are equal: the same sum in another order


def rounded(seconds: np.ndarray | float) -> np.ndarray:
    """Without the last bits, in which the same sum in another order differs."""
    fraction, exponent = np.frexp(seconds)
    return np.ldexp(np.round(fraction * 2**36), exponent - 36)


class Placer(Protocol):
    """Any callable from a problem and a budget to a plan: a heuristic, a search or a policy."""

    def __call__(self, problem: Problem, budget: "Budget", /) -> Plan: ...


@dataclass(frozen=True, eq=False)
class Candidate:
    """A scored placement. `plan` is set when its stages are not those that staging would give."""

    seconds: float
    excess_bytes: float
    violations: int
    devices: np.ndarray
    order: np.ndarray
    plan: Plan | None = None
    stages: float = math.inf  # how many, if known

    @property
    def feasible(self) -> bool:
        return self.violations == 0 and self.excess_bytes == 0

    @cached_property
    def rank(self) -> tuple[int, float, float, float]:
        """Lower is better. Among plans of equal time, the one with fewer stages wins."""
        return self.violations, self.excess_bytes, float(rounded(self.seconds)), self.stages

    def to_plan(self, problem: Problem) -> Plan:
        return self.plan or plan_from(problem, self.devices, self.order)


def check_limits(evaluations: int | None, seconds: float | None, seed: int) -> None:
    if evaluations is not None and evaluations < 1:
        raise InputError(f"the budget must be at least 1 evaluation, not {evaluations}")
    if seconds is not None and not seconds > 0:
        raise InputError(f"seconds must be above 0, not {seconds}")
    if seed < 0:
        raise InputError(f"the seed must be 0 or more, not {seed}")


class BudgetSpent(Exception):
    """The evaluations ran out in the middle of a batch."""


class Meter:
    """Counts simulator evaluations and seconds against their limits, for a search or for a training run."""

    def __init__(self, evaluations: int | None = None, seconds: float | None = None) -> None:
        self.evaluations, self.seconds = evaluations, seconds
        self.spent = 0
        self.effort_spent = 0.0  # the share of its default effort that a placer has used
        self._started = clock_without_compiling()

    def resume(self, spent: int, elapsed: float) -> None:
        """Count on from where an earlier run stopped."""
        self.spent, self._started = spent, clock_without_compiling() - elapsed

    @property
    def has_limit(self) -> bool:
        return self.evaluations is not None or self.seconds is not None

    @property
    def elapsed(self) -> float:
        return clock_without_compiling() - self._started

    @property
    def evaluations_left(self) -> float:
        return math.inf if self.evaluations is None else max(0, self.evaluations - self.spent)

    @property
    def seconds_left(self) -> float:
        return math.inf if self.seconds is None else max(0.0, self.seconds - self.elapsed)

    @property
    def exhausted(self) -> bool:
        return self.evaluations_left == 0 or self.seconds_left == 0

    @property
    def share_spent(self) -> float:
        """From 0 to 1, of whichever ends first: the evaluations, the seconds or the default effort."""
        by_count, by_clock = (
            self.spent / (self.evaluations or math.inf),
            self.elapsed / (self.seconds or math.inf),
        )
        return min(1.0, max(by_count, by_clock, self.effort_spent))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Loading, compiling and measuring are not search time."""
        before = clock_without_compiling()
        try:
            yield
        finally:
            self._started += clock_without_compiling() - before

    @contextmanager
    def by_default(self, evaluations: int) -> Iterator[None]:
        """If there is no limit, allow so many more evaluations for the time being."""
        given = self.evaluations
        if not self.has_limit:
            self.evaluations = self.spent + evaluations
        try:
            yield
        finally:
            self.evaluations = given

    def evaluate_within_limit(self, problem: Problem, devices: np.ndarray, orders: np.ndarray) -> Scores:
        """For environments, which know of no limit: score what it allows, and raise if that is not all."""
        count = int(min(len(devices), self.evaluations_left))
        if count:
            scores = self._evaluate(problem, devices[:count], orders[:count])
        if count < len(devices):
            raise BudgetSpent
        return scores

    def _evaluate(self, problem: Problem, devices: np.ndarray, orders: np.ndarray) -> Scores:
        self.spent += len(devices)
        return evaluate(problem, devices, orders, threads=1)


class Budget(Meter):
    """The meter of a search on one problem. It also keeps the best few placements.

    A placer scores through it and stops when it is `exhausted`. With neither limit set, a placer runs its
    own default effort. With only `evaluations` set, its result must not depend on the clock.
    """

    def __init__(
        self, problem: Problem, evaluations: int | None = None, seconds: float | None = None, seed: int = 0
    ) -> None:
        check_limits(evaluations, seconds, seed)
        super().__init__(evaluations, seconds)
        self.problem, self.seed = problem, seed
        self.candidates: list[Candidate] = []  # the best first
        self.activity = "searching"
        self._bound = 0.0

    @property
    def solved(self) -> bool:
        """Whether the best plan meets the bound, and so is optimal."""
        best = self.candidates[0] if self.candidates else None
        return best is not None and best.feasible and best.seconds <= self._bound * (1 + ROUNDING)

    @property
    def bound(self) -> float:
        """Seconds that the placer has proved no plan can beat."""
        return self.candidates[0].seconds if self.solved else self._bound

    @bound.setter
    def bound(self, seconds: float) -> None:
        self._bound = seconds

    def _evaluate(self, problem: Problem, devices: np.ndarray, orders: np.ndarray) -> Scores:
        return self.evaluate(devices, orders)

    def evaluate(self, devices: np.ndarray, orders: np.ndarray | None = None) -> Scores:
        """Score a batch of placements, as `placement.evaluate` does, and count each."""
        scores, stages = evaluate_with_stages(self.problem, devices, orders)
        devices = np.atleast_2d(devices)
        orders = np.atleast_2d(np.arange(devices.shape[1]) if orders is None else orders)
        self.spent += len(devices)
        ranking = np.lexsort((stages, rounded(scores.seconds), scores.excess_bytes, scores.violations))
        for row in ranking[:KEPT_CANDIDATES]:
            figures = float(scores.seconds[row]), float(scores.excess_bytes[row]), int(scores.violations[row])
            placed = devices[row].astype(np.int32), orders[row % len(orders)].astype(np.int32)
            self.keep(Candidate(*figures, *placed, stages=int(stages[row])))
        return scores

    def simulate(self, plan: Plan) -> Schedule:
        """Score one plan with its own stages, and count it."""
        schedule = simulate(self.problem, plan)
        self.spent += 1
        over = int((np.array(list(schedule.peak_memory.values())) > self.problem.tables.capacity).sum())
        figures = schedule.seconds, schedule.excess_bytes, len(schedule.violations) - over
        self.keep(
            Candidate(*figures, *plan_to_arrays(self.problem, plan), schedule.plan, len(schedule.plan.stages))
        )
        return schedule

    def keep(self, candidate: Candidate) -> None:
        """Record a placement that was scored already. Of those with the same devices, the best stays."""
        if len(self.candidates) < KEPT_CANDIDATES or candidate.rank < self.candidates[-1].rank:
            self._insert(candidate)
        self.count(0)

    def _insert(self, candidate: Candidate) -> None:
        twins = [other for other in self.candidates if np.array_equal(other.devices, candidate.devices)]
        if not twins or candidate.rank < twins[0].rank:
            others = [other for other in self.candidates if other not in twins]
            self.candidates = sorted([*others, candidate], key=lambda kept: kept.rank)[:KEPT_CANDIDATES]

    def count(self, evaluations: int) -> None:
        """Add evaluations that a placer made by itself."""
        self.spent += evaluations
        found = "nothing fits yet"
        if self.candidates and self.candidates[0].feasible:
            found = f"best {format_seconds(self.candidates[0].seconds)} predicted"
        share = self.share_spent
        done = f"{share:.0%}, " if share else ""
        progress.report(f"{self.activity}: {done}{self.spent:,} evaluations, {found}")

    def best_plan(self) -> Plan:
        """The best plan scored so far; if none keeps the limits, the one that comes closest."""
        progress.report("listing the plan's stages")
        return self.candidates[0].to_plan(self.problem)
