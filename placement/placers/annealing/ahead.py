"""Compiling the annealer in another process, while this one compiles and runs the starts."""

from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager

import numpy as np

from placement.envs.hardware.threads import core_count
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.problem import Problem
from placement.graphs.graph import Graph, Op
from placement.graphs.support import progress
from placement.graphs.support.loops import is_compiled
from placement.placers.annealing.chain import Chain, Slice
from placement.placers.annealing.local import LocalChain
from placement.placers.annealing.whole import WholeChain
from placement.placers.budget import Budget, Candidate
from placement.placers.merging import compile_merging

USUAL_SECONDS = 8


@contextmanager
def compiling_ahead(problem: Problem, budget: Budget) -> Iterator[None]:
    """The code reaches this process through the disk cache. If that fails, it is simply compiled here."""
    kind: type[Chain] = LocalChain if LocalChain.serves(problem) else WholeChain
    with budget.paused():
        is_needed = core_count() > 1 and not is_compiled(kind.loop)
        if is_needed:
            from placement.envs.measure.workers import Pool
    if not is_needed:
        yield
        return
    with Pool(1) as pool:
        compiling = pool.submit(_compile, kind)
        yield
        if not (budget.exhausted or budget.solved):
            with budget.paused():
                progress.report(
                    f"compiling, which later runs reuse: the annealer, about {USUAL_SECONDS} s in all"
                )
                while not wait([compiling], 0.2).done:  # in steps, so that Ctrl-C is heard
                    pass


def _compile(kind: type[Chain]) -> None:
    """Loops are compiled for the types of their arrays, so the smallest problem will do."""
    problem = Problem(Graph([Op("op", "Op")], []), Cluster([Device("a"), Device("b")]), costs=np.ones((1, 2)))
    start = Candidate(1.0, 0.0, 0, np.zeros(1, np.int32), np.zeros(1, np.int32))
    for job in kind(problem, start, 1).jobs(Slice(1, 1.0, 0.0, 1.0), np.random.default_rng(0)):
        job()
    compile_merging(problem)
