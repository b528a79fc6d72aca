"""From a problem to a plan: search, check the hard limits, and on real devices measure."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from placement.envs.costs import data_sizes
from placement.envs.costs.profile import ProfiledCosts
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.figures import with_figures, with_notes, with_warning_of_loss
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.support.errors import InputError
from placement.language import planning
from placement.language.measuring import checked_by_runtime
from placement.placers.baselines import unsplit_seconds
from placement.placers.bounds import check_room
from placement.placers.budget import Placer
from placement.placers.methods import find_placer
from placement.placers.runs import PlacerRuns

# These also search the variants of a problem that is measured. Training a policy twice would take too long.
QUICK_METHODS = {"auto", "anneal", "heft", "heft-links", "cpop", "etf", "metis", "contiguous"}
QUICK_METHODS |= {"pretrained", "sweep"}
# A profile is some per cent off, so before measuring, a longer search would only fit its errors.
OPEN_ENDED_METHODS = ("auto", "anneal")
OPS_SCORED_BEFORE_MEASURING = 12_000_000
EVALUATIONS_BEFORE_MEASURING = (3_000, 60_000)  # the least and the most


def place(
    problem: Problem,
    method: str | Placer = "auto",
    *,
    budget: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    measure: bool | None = None,
    shards: bool = True,
    exclusive: bool = False,
) -> Plan:
    """Find a plan that keeps every hard limit, or raise InfeasibleError.

    `method` is a name or any placer. `budget` caps simulator evaluations, and `seconds` search time.
    On real devices the best few plans are then timed against the unsplit model, unless `measure` is False.
    Those may cut the batch into `shards`. A split that suffers from a busy neighbour is kept only if the
    cores are `exclusive`. Ctrl-C returns the best plan so far. The figures are in `plan.results`.
    """
    return place_with(problem, method, budget, seconds, seed, measure, shards=shards, exclusive=exclusive)


def place_with(
    problem: Problem,
    method: str | Placer,
    budget: int | None,
    seconds: float | None,
    seed: int,
    measure: bool | None,
    **proof_options: Any,
) -> Plan:
    """`place`, with the options of `search_and_measure`."""
    if isinstance(problem.graph, LanguageGraph):
        search = _search_for(problem, method, budget, seconds, seed, will_measure=False)
        plan = checked_by_runtime(problem, search.run(problem)[0], measure, has_others=search.mixes)
        return with_figures(
            problem, with_warning_of_loss(problem, plan) if measure is False else plan, search
        )
    can_run = problem.cluster.is_real and problem.graph.source.model is not None
    if measure and not can_run:
        raise InputError(
            "measuring needs a model that can run, and a cluster whose devices all have a backend"
        )
    will_measure = can_run and (not problem.costs.elsewhere if measure is None else measure)
    search = _search_for(problem, method, budget, seconds, seed, will_measure)
    if will_measure:
        plan = search_and_measure(problem, search, **proof_options)
    elif can_run and isinstance(problem.costs, ProfiledCosts) and problem.graph.source.format == "onnx":
        plan = _search_vetted(problem, search)
    else:
        plan = search.run(problem)[0]
    if measure is False:
        plan = with_warning_of_loss(problem, plan)
    return with_figures(problem, plan, search)


def search_and_measure(
    problem: Problem, search: PlacerRuns, ray: str | None = None, shards: bool = True, exclusive: bool = False
) -> Plan:
    """The straight line from a costed problem to the plan that measures fastest."""
    from placement.proof.candidates import choose_candidates, variants_of
    from placement.proof.race import run_heats
    from placement.proof.reference import Reference
    from placement.proof.verdict import choose
    from placement.proof.vetting import vet

    with Reference(problem, ray) as reference:
        problem, notes, profiled_again = vet(problem, reference, timed=True)
        plans = search.run(problem)
        try:
            variants = variants_of(problem, plans[0], shards, search.mixes) if search.repeats else ()
            found = [(x, search.again(x.problem, x.start) if x.is_searched else []) for x in variants]
            if search.interrupted:
                raise KeyboardInterrupt
            candidates = choose_candidates(problem, plans, found, search.repeats, search.mixes)
            race = run_heats(problem, reference, candidates.workload, candidates.splits, spares=plans)
            plan = with_notes(choose(race, exclusive), candidates.notes)
        except KeyboardInterrupt:  # before anything was timed
            plan = replace(plans[0], results={"interrupted": True})
    return with_notes(replace(plan, results={**plan.results, "profiled_again": profiled_again}), notes)


def _search_vetted(problem: Problem, search: PlacerRuns) -> Plan:
    """Even when nothing is timed, no plan uses a runtime that gets the example's outputs wrong."""
    from placement.proof.reference import Reference
    from placement.proof.vetting import vet

    with Reference(problem) as reference:
        problem, notes, _ = vet(problem, reference, timed=False)
    return with_notes(search.run(problem)[0], notes)


def _search_for(
    problem: Problem,
    method: str | Placer,
    budget: int | None,
    seconds: float | None,
    seed: int,
    will_measure: bool,
) -> PlacerRuns:
    """Raises at once if no plan can fit."""
    placer = find_placer(method) if isinstance(method, str) else method
    name = method if isinstance(method, str) else _name_of(method)
    if isinstance(problem.graph, LanguageGraph):
        placer = planning.within_runtime(placer, name)
    else:
        data_sizes.refuse_guesses(problem)
        check_room(problem)
    if will_measure and name in OPEN_ENDED_METHODS and budget is seconds is None:
        budget = _short_budget(problem)
    return PlacerRuns(placer, name, budget, seconds, seed, repeats=will_measure and name in QUICK_METHODS)


def _short_budget(problem: Problem) -> int | None:
    """None, the method's full effort, if the model must be split."""
    if math.isinf(unsplit_seconds(problem)):
        return None
    return int(np.clip(OPS_SCORED_BEFORE_MEASURING // len(problem.graph), *EVALUATIONS_BEFORE_MEASURING))


def _name_of(placer: Placer) -> str:
    return str(getattr(placer, "method", None) or getattr(placer, "__name__", type(placer).__name__))
