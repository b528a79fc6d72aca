"""From a problem to a plan: search, check the hard limits, and on real devices measure."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from placement import language
from placement.budget import ROUNDING, Placer
from placement.envs import data_sizes
from placement.envs.auto_problem import AutoProblem
from placement.envs.costs.estimate import estimate_range
from placement.envs.costs.profile import ProfiledCosts
from placement.envs.costs.sharded import problem_for
from placement.envs.plan import Plan
from placement.envs.problem import Problem
from placement.envs.simulator import Schedule, simulate
from placement.graphs import progress
from placement.graphs.errors import InputError
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.garbage import without_collecting
from placement.graphs.ops import RUN
from placement.graphs.text import format_seconds
from placement.methods import find_placer
from placement.placer_runs import PlacerRuns
from placement.placers.baselines import unsplit_seconds
from placement.placers.bounds import check_room, lower_bound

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
    """`place`, with the options of `prove` and the address of a `ray` cluster to measure on."""
    placer = find_placer(method) if isinstance(method, str) else method
    name = method if isinstance(method, str) else _name_of(method)
    can_run = problem.cluster.is_real and problem.graph.source.model is not None
    if measure and not can_run:
        raise InputError(
            "measuring needs a model that can run, and a cluster whose devices all have a backend"
        )
    if isinstance(problem.graph, LanguageGraph):
        placer = language.within_runtime(placer, name)
    else:
        data_sizes.refuse_guesses(problem)
        check_room(problem)
        if problem.tables.has_memory_limit and data_sizes.sized_by(problem.graph, RUN):
            proof_options["shards"] = False  # the sizes within a shard would be guesses
    will_measure = can_run and (not problem.costs.elsewhere if measure is None else measure)
    if will_measure and name in OPEN_ENDED_METHODS and budget is seconds is None:
        budget = _short_budget(problem)
    search = PlacerRuns(placer, name, budget, seconds, seed, repeats=will_measure and name in QUICK_METHODS)
    if will_measure:
        plan = search_and_measure(problem, search, **proof_options)
    elif can_run and isinstance(problem.costs, ProfiledCosts) and problem.graph.source.format == "onnx":
        plan = _search_vetted(problem, search)
    else:
        plan = search.run(problem)[0]
    if measure is False:
        plan = _with_warning_of_loss(problem, plan)
    return _with_results(problem, plan, search)


def search_and_measure(
    problem: Problem, search: PlacerRuns, ray: str | None = None, shards: bool = True, exclusive: bool = False
) -> Plan:
    """From a costed problem to the plan that measures fastest. Ctrl-C returns the best so far."""
    from placement.proof import candidates, race, reference, verdict, vetting

    with reference.Reference(problem, ray) as checker:
        problem, notes, profiled_again = vetting.vet(problem, checker, timed=True)
        plans = search.run(problem)
        if search.interrupted:
            return plans[0]
        heats = race.Race(problem, checker, step="proof 2 of 4, the heats")
        try:
            variants = (
                candidates.variants_of(problem, plans[0], shards, search.mixes) if search.repeats else ()
            )
            found = [(x, search.again(x.problem, x.start) if x.is_searched else []) for x in variants]
            count = candidates.SPLITS_PER_SEARCH if search.repeats else candidates.SPLITS_OF_ONLY_SEARCH
            splits, heats.workload, skipped = candidates.choose_candidates(
                problem, plans, found, count, search.mixes
            )
            notes += skipped
            heats.run(heats.baselines)
            heats.run(splits)
            if heats.best() is None:  # anything that runs is better than nothing
                heats.run(plans)
            plan = verdict.choose(heats, exclusive)
        except KeyboardInterrupt:
            plan = verdict.best_so_far(heats, plans[0])
    return _with_notes(replace(plan, results={**plan.results, "profiled_again": profiled_again}), notes)


def _search_vetted(problem: Problem, search: PlacerRuns) -> Plan:
    """Even when nothing is timed, no plan uses a runtime that gets the example's outputs wrong."""
    from placement.proof import reference, vetting

    with reference.Reference(problem) as checker:
        problem, notes, _ = vetting.vet(problem, checker, timed=False)
    return _with_notes(search.run(problem)[0], notes)


def _with_notes(plan: Plan, notes: Sequence[str]) -> Plan:
    return (
        replace(plan, results={**plan.results, "notes": [*notes, *plan.results.get("notes", ())]})
        if notes
        else plan
    )


def _short_budget(problem: Problem) -> int | None:
    """None, the method's full effort, if the model must be split."""
    if math.isinf(unsplit_seconds(problem)):
        return None
    return int(np.clip(OPS_SCORED_BEFORE_MEASURING // len(problem.graph), *EVALUATIONS_BEFORE_MEASURING))


def _with_warning_of_loss(problem: Problem, plan: Plan) -> Plan:
    if len(plan.stages) == 1:
        return plan
    seconds, unsplit = simulate(problem, plan).seconds, unsplit_seconds(problem)
    if seconds <= unsplit * (1 + ROUNDING):
        return plan
    warning = (
        f"this plan is predicted to take {format_seconds(seconds)}, and one device alone "
        f"{format_seconds(unsplit)}; use the method auto, or do not split"
    )
    return _with_notes(plan, [warning])


def simulate_plan(problem: Problem, plan: Plan) -> Schedule:
    """Predict a plan's timeline and memory, with the sizes that it records for data-dependent tensors."""
    if (graph := data_sizes.with_recorded_sizes(problem.graph, plan)) is not problem.graph:
        costs = None if set(problem.costs.sources) == {"estimated"} else problem.costs
        problem = AutoProblem(graph, problem.cluster, costs=costs, objective=problem.objective)
    schedule = simulate(problem := problem_for(problem, plan), plan)
    data_sizes.refuse_guesses(problem, schedule.plan)
    return schedule


def problem_behind(problem: Problem, plan: Plan) -> Problem:
    """The problem that a plan from `place` was judged on: measuring may renew the profile or add shards."""
    if plan.results.get("profiled_again"):
        from placement.proof.earlier_runs import profiled_again

        problem = profiled_again(problem, refresh=False)
    return problem_for(problem, plan)


@without_collecting()
def _with_results(problem: Problem, plan: Plan, search: PlacerRuns) -> Plan:
    """The plan, with its figures and all that `run` and `export` need to know."""
    progress.report("checking the plan")
    searched, problem = problem, problem_behind(problem, plan)
    bound = search.bound if problem is searched else lower_bound(problem)
    predicted = simulate(problem, plan).seconds
    results = {
        "predicted_seconds": predicted,
        "lower_bound_seconds": bound,
        "gap": predicted / bound - 1 if bound else None,
        "evaluations": search.spent,
        "search_seconds": search.elapsed,
        **plan.results,
        **search.explanation(plan),
        **data_sizes.sizes_to_record(problem.graph),
        **(language.results(problem, plan) if isinstance(problem.graph, LanguageGraph) else {}),
        "interrupted": search.interrupted or plan.results.get("interrupted", False),
    }
    if problem.cluster.is_real and problem.graph.source.model is not None:
        results.setdefault("outputs_match", None)
    used = {problem.cluster.index(name) for name in {stage.device for stage in plan.stages}}
    if (likely := estimate_range(problem.costs, used, predicted)) is not None:
        results["predicted_range_seconds"] = list(likely)
    graph = problem.graph
    return replace(
        plan,
        cluster=plan.cluster or problem.cluster,
        fingerprint=graph.fingerprint,
        digests=graph.digests,
        shapes=graph.source.dims,
        objective=problem.objective,
        method=search.name,
        seed=search.seed,
        results=results,
    )


def _name_of(placer: Placer) -> str:
    return str(getattr(placer, "method", None) or getattr(placer, "__name__", type(placer).__name__))
