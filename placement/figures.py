"""What a finished plan records: its predicted figures, and all that `run` and `export` need to know."""

from collections.abc import Sequence
from dataclasses import replace

from placement.envs.costs import data_sizes
from placement.envs.costs.costing import cost_problem
from placement.envs.costs.estimate import estimate_range
from placement.envs.costs.sharded import problem_for
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import Schedule, simulate
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.support import progress
from placement.graphs.support.garbage import without_collecting
from placement.graphs.support.text import format_seconds
from placement.language import planning
from placement.placers.baselines import unsplit_seconds
from placement.placers.bounds import lower_bound
from placement.placers.budget import ROUNDING
from placement.placers.runs import PlacerRuns


def with_notes(plan: Plan, notes: Sequence[str]) -> Plan:
    if not notes:
        return plan
    return replace(plan, results={**plan.results, "notes": [*notes, *plan.results.get("notes", ())]})


def with_warning_of_loss(problem: Problem, plan: Plan) -> Plan:
    if len(plan.stages) == 1:
        return plan
    seconds, unsplit = simulate(problem, plan).seconds, unsplit_seconds(problem)
    if seconds <= unsplit * (1 + ROUNDING):
        return plan
    warning = (
        f"this plan is predicted to take {format_seconds(seconds)}, and one device alone "
        f"{format_seconds(unsplit)}; use the method auto, or do not split"
    )
    return with_notes(plan, [warning])


def simulate_plan(problem: Problem, plan: Plan) -> Schedule:
    """Predict a plan's timeline and memory, with the sizes that it records for data-dependent tensors."""
    if (graph := data_sizes.with_recorded_sizes(problem.graph, plan)) is not problem.graph:
        costs = None if set(problem.costs.sources) == {"estimated"} else problem.costs
        problem = cost_problem(graph, problem.cluster, costs=costs, objective=problem.objective)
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
def with_figures(problem: Problem, plan: Plan, search: PlacerRuns) -> Plan:
    """The plan, with its figures and all that `run` and `export` need to know."""
    progress.report("checking the plan")
    searched, problem = problem, problem_behind(problem, plan)
    bound = search.bound if problem is searched else lower_bound(problem)
    schedule = simulate(problem, plan)
    predicted = schedule.seconds
    results = {
        "predicted_seconds": predicted,
        **({"requests_in_flight": schedule.requests_in_flight} if problem.tables.throughput else {}),
        "lower_bound_seconds": bound,
        "gap": predicted / bound - 1 if bound else None,
        "evaluations": search.spent,
        "search_seconds": search.elapsed,
        **plan.results,
        **search.explanation(plan),
        **data_sizes.sizes_to_record(problem.graph),
        **(planning.results(problem, plan) if isinstance(problem.graph, LanguageGraph) else {}),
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
