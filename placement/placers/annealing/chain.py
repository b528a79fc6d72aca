"""What the two kinds of annealing chain share."""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from placement.envs.problem.problem import Problem
from placement.graphs.support.loops import inlined
from placement.placers.annealing.moves import Solution, uniform
from placement.placers.budget import Candidate

# Latency alone is flat off the critical path. A small charge for busy time keeps needless transfers out.
BUSY_WEIGHT = 0.05
# A chain gives up after this many proposals for each evaluation, as it must when nothing may move.
PROPOSALS_PER_EVALUATION = 30


class Slice(NamedTuple):
    """A part of a round, at one temperature. Evaluations are those of one thread."""

    evaluations: int
    temperature: float
    progress: float  # of the round, from 0 to 1
    round_evaluations: float


class Chain(Protocol):
    loop: ClassVar[Callable]  # the compiled one
    best: tuple[np.ndarray, np.ndarray]  # devices and order

    def __init__(self, problem: Problem, start: Candidate, threads: int) -> None: ...

    @staticmethod
    def most_threads(problem: Problem) -> int:
        """How many threads can work on one chain."""

    @staticmethod
    def nominal_seconds(problem: Problem) -> float:
        """About what an evaluation takes. It sizes rounds without a clock."""

    @staticmethod
    def usual_evaluations(problem: Problem) -> int:
        """About what one round needs to settle."""

    @staticmethod
    def temperatures(effort: float) -> tuple[float, float]:
        """For a round of this share of the usual evaluations: its first, in mean op times, and the factor
        by which it cools. A short round could not recover from a hot start."""

    @staticmethod
    def least_slice(problem: Problem) -> int:
        """The fewest evaluations that are worth the overhead of a slice."""

    def jobs(self, part: Slice, rng: np.random.Generator) -> list[Callable[[], int]]:
        """One for each of its threads. Each returns the evaluations that it spent."""

    def end_slice(self) -> None:
        """Gather the jobs' results, and update `best`."""


@inlined
def allowance(x: Solution, temperature: float) -> float:
    """By how much this move may be worse and still be accepted: the Metropolis rule."""
    return -temperature * math.log(1 - uniform(x))


@inlined
def weights_over(x: Solution, room: np.ndarray) -> float:
    """The bytes of weights and state beyond each device's room, in all."""
    excess = 0.0
    for here in range(len(room)):
        excess += max(0.0, x.load[here] - room[here] - 0.5)
    return excess
