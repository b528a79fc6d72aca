"""Holding a problem's costs against the unsplit model as it runs now, before a search relies on them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from placement.envs.measure.workload import Workload
from placement.envs.problem.problem import Problem
from placement.graphs.formats.dims import ranges_in
from placement.graphs.formats.pieces import models_of
from placement.graphs.graph import Graph
from placement.graphs.support import progress
from placement.graphs.support.errors import InfeasibleError, InputError, some
from placement.proof.baselines import likely_baselines
from placement.proof.earlier_runs import STALE_NOTE, is_stale, may_be_stale, profiled_again
from placement.proof.race import Race
from placement.proof.ranges import heat_workload
from placement.proof.reference import Reference


class Vetted(NamedTuple):
    problem: Problem
    notes: tuple[str, ...] = ()
    profiled_again: bool = False


def vet(problem: Problem, reference: Reference, timed: bool) -> Vetted:
    """Keep each model off runtimes that get it wrong. If it may be `timed`, also renew a stale profile."""
    progress.report("proof 1 of 4: running the unsplit model")
    baselines = list(likely_baselines(problem))
    reference.stopwatch.compile(baselines)
    is_renewed = False
    if timed and reference.is_local and may_be_stale(problem):
        top = tuple((name, high) for name, (_, high) in ranges_in(problem.graph.source.dims).items())
        race = Race(problem, reference, Workload(top), step="proof 1 of 4, the unsplit model")
        race.run(baselines)
        if is_renewed := is_stale(problem, race.seconds):
            problem = profiled_again(problem)
    notes = [STALE_NOTE] * is_renewed
    for model in models_of(problem.graph):
        wrong, rounding = reference.disagreeing(model.outputs, heat_workload(problem), baselines)
        if wrong or rounding:
            problem, kept = _on_runtimes_that_agree(problem, model, wrong, rounding)
            notes.append(f"the runtimes disagree on the outputs of {model.name}, so it keeps to {kept}")
    return Vetted(problem, tuple(notes), is_renewed)


def _on_runtimes_that_agree(
    problem: Problem, model: Graph, wrong: Collection[str], rounding: Collection[str]
) -> tuple[Problem, str]:
    """A runtime that only rounds quantised ops its own way may take the whole model, if it is the faster."""
    backends = np.array([str(device.backend) for device in problem.cluster.devices])
    rows = np.array([problem.graph.position[op] for op in model.position])
    choices = [set(backends.tolist()) - {*wrong, *rounding}, *({name} for name in rounding)]

    def seconds(kept: set[str]) -> float:
        return problem.seconds[rows][:, np.isin(backends, list(kept))].sum(axis=0).min(initial=np.inf)

    def narrowed() -> Iterator[tuple[Problem, str]]:
        for kept in sorted(filter(None, choices), key=seconds):
            table = problem.seconds.copy()
            table[np.ix_(rows, np.flatnonzero(~np.isin(backends, list(kept))))] = np.inf
            with suppress(InfeasibleError, InputError):  # pins or op support call for another runtime
                yield problem.with_costs(replace(problem.costs, seconds=table)), " and ".join(sorted(kept))

    if (found := next(narrowed(), None)) is None:
        raise InfeasibleError(
            f"the runtimes disagree: the outputs of {model.name} on {some([*wrong, *rounding])} differ from "
            "the unsplit model's on onnxruntime, and no plan can do without it"
        )
    return found
