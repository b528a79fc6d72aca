"""Placing a language model within its runtime's limits, and saying what would fit when it does not."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from placement.envs.costs.estimate import estimate_range
from placement.envs.costs.serving import Prediction, device_numbers, predict, serving_costs
from placement.envs.problem.plan import Plan
from placement.envs.problem.plan_results import SETTINGS
from placement.envs.problem.problem import Problem
from placement.envs.simulator import plan_from
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.memory import CELL_PADDING
from placement.graphs.formats.language.model import LLAMA_CPP
from placement.graphs.formats.language.precision import FLOATS, USUAL_WEIGHTS, packing_of, weight_bytes
from placement.graphs.support.errors import InfeasibleError
from placement.graphs.support.text import format_bytes
from placement.placers.budget import Budget, Placer
from placement.placers.layers import FINALISTS, LayerSearch

TRIALS_FOR_ADVICE = 300
# A plan this close to the fastest, and no slower than filling in order, wins if it answers much sooner.
CLOSE, MUCH_SOONER = 0.01, 0.75


def graph_of(problem: Problem) -> LanguageGraph:
    assert isinstance(problem.graph, LanguageGraph)
    return problem.graph


def place_layers(problem: Problem, budget: Budget) -> Plan:
    """What `auto` does for a language model."""
    search = LayerSearch(problem)
    trials = search.best(stop=lambda: not budget.seconds_left)
    by_main: dict[
        int, np.ndarray
    ] = {}  # the main GPU decides how soon a prompt gets through the host's blocks
    for score, devices in trials:
        if score[:3] == trials[0][0][:3]:
            by_main.setdefault(search.main_gpu(devices), devices)
    finalists = [*list(by_main.values())[:FINALISTS], _in_order(problem, search)]
    plans = [plan_from(problem, x) for x in finalists[: int(min(len(finalists), budget.evaluations_left))]]
    scored = [(predict(problem, budget.simulate(plan).plan), plan) for plan in plans]
    if not (fitting := [pair for pair in scored if not pair[0].violations]):
        raise InfeasibleError(_does_not_fit(problem, scored[0][0]))
    best, plan = min(fitting, key=lambda pair: pair[0].seconds)
    slowest = min(
        best.seconds * (1 + CLOSE), fitting[-1][0].seconds if fitting[-1] is scored[-1] else math.inf
    )
    close = [pair for pair in fitting if pair[0].seconds <= slowest]
    soonest, other = min(close, key=lambda pair: pair[0].first_token_seconds)
    return other if soonest.first_token_seconds < MUCH_SOONER * best.first_token_seconds else plan


def within_runtime(placer: Placer, name: str) -> Placer:
    """A method that knows nothing of runtimes has its plan moved to the nearest that the runtime can run."""

    def place(problem: Problem, budget: Budget) -> Plan:
        if not _might_fit(problem):
            return place_layers(problem, budget)  # which says why not
        plan = placer(problem, budget)
        if not isinstance(plan, Plan) or not predict(problem, plan).violations:
            return plan
        search = LayerSearch(problem)
        split = search.descend(search.nearest(device_numbers(problem, plan)), stop=lambda score: score.fits)
        plan = plan_from(problem, search.devices(split))
        if violations := predict(problem, plan).violations:
            raise InfeasibleError(
                f"the plan of {name} does not fit in {graph_of(problem).serving.runtime}: "
                f"{'; '.join(violations)}. The method auto searches within its limits."
            )
        return plan

    return place_layers if name == "auto" else place


def _in_order(problem: Problem, search: LayerSearch) -> np.ndarray:
    cluster = problem.cluster
    return search.homes(search.packed(tuple(d for d in range(len(cluster)) if d != cluster.host_index)))


def fill_in_order(problem: Problem) -> Prediction | None:
    """Whole layers on each GPU in turn, as the cluster lists them, and the rest on the host; None if over."""
    prediction = predict(problem, plan_from(problem, _in_order(problem, LayerSearch(problem))))
    return None if prediction.violations else prediction


def token_figures(prediction: Prediction) -> dict[str, Any]:
    return {
        "predicted_seconds": prediction.seconds,
        "predicted_token_seconds": prediction.token_seconds,
        "predicted_first_token_seconds": prediction.first_token_seconds,
        "predicted_memory": {name: asdict(use) for name, use in prediction.memory.items()},
        "holds": dict(prediction.holds),
    }


def likely_range(problem: Problem, plan: Plan, prediction: Prediction) -> dict[str, list[float]]:
    """A host that only looks up the embedding takes no time to speak of."""
    likely = estimate_range(
        problem.costs, set(device_numbers(problem, plan)[1:].tolist()), prediction.seconds
    )
    return {} if likely is None else {"predicted_range_seconds": list(likely)}


def results(problem: Problem, plan: Plan) -> dict[str, Any]:
    """What a language model's plan records, beyond those of other models."""
    serving, prediction = graph_of(problem).serving, predict(problem, plan)
    return (
        token_figures(prediction)
        | likely_range(problem, plan, prediction)
        | {
            "lower_bound_seconds": None,  # the usual one ignores memory, which is what decides here
            "gap": None,
            SETTINGS: {key: getattr(serving, key) for key in ("weights", "cache", "runtime", "phase")},
        }
    )


def _needed_bytes(graph: LanguageGraph) -> tuple[int, int]:
    return graph.weight_bytes, sum(op.state_bytes for op in graph.ops)


def _room(problem: Problem) -> float:
    return float(problem.tables.capacity[problem.allowed[1:].any(axis=0)].sum())


def _might_fit(problem: Problem) -> bool:
    graph = graph_of(problem)
    return sum(_needed_bytes(graph)) - graph.arrays.op_weight_bytes[0] <= _room(problem)


def _fits(problem: Problem, **settings: Any) -> bool:
    graph, cluster = graph_of(problem).changed(**settings), problem.cluster
    try:
        changed = Problem(graph, cluster, costs=serving_costs(graph, cluster), objective=problem.objective)
    except InfeasibleError:
        return False
    return _might_fit(changed) and LayerSearch(changed).best(lambda: False, TRIALS_FOR_ADVICE)[0][0].fits


def _changes_that_fit(problem: Problem) -> Iterator[str]:
    graph = graph_of(problem)
    model, serving = graph.model, graph.serving

    def fits_context(context: int) -> bool:
        return _fits(problem, context=context, prompt=min(serving.prompt, context))

    contexts = range(CELL_PADDING, serving.context, CELL_PADDING)
    if contexts and fits_context(contexts[0]):
        longest = contexts[bisect_left(contexts, True, 1, key=lambda context: not fits_context(context)) - 1]
        yield f"--dim context={longest}" + (f" --dim prompt={longest}" if longest < serving.prompt else "")
    if serving.runtime == LLAMA_CPP and model.key_width % 32 == model.value_width % 32 == 0:
        smaller = [cache for cache in ("q8_0", "q4_0") if cache != serving.cache != "q4_0"]
        if cache := next((cache for cache in smaller if _fits(problem, cache=cache)), None):
            yield f"--cache {cache}"
    for weights in USUAL_WEIGHTS[serving.runtime]:
        # transformers computes, and so caches, in the precision of weights that are not packed.
        cache = (
            serving.cache if serving.runtime == LLAMA_CPP else weights if weights in FLOATS else model.dtype
        )
        is_smaller = (
            sum(weight_bytes(model, replace(serving, weights=weights)).values()) < 0.99 * graph.weight_bytes
        )
        if is_smaller and _fits(problem, weights=weights, cache=cache):
            yield (
                f"--weights {weights}"
                if model.stored is None
                else f"a file in {weights.upper()} (by estimate)"
            )
            break


def _does_not_fit(problem: Problem, closest: Prediction) -> str:
    graph, host = graph_of(problem), problem.cluster.host_index
    weights, cache = map(format_bytes, _needed_bytes(graph))
    sentences = [
        f"the model does not fit: it has {weights} of weights and {cache} of cache at a context of "
        f"{graph.serving.context}, and the devices have {format_bytes(_room(problem))}"
    ]
    if _might_fit(problem):
        sentences.append(f"In the closest plan, {'; '.join(closest.violations)}")
    if changes := ", or with ".join(_changes_that_fit(problem)):
        sentences.append(f"It would fit with {changes}")
    else:
        sentences.append("No one change of context or precision is enough")
    if not packing_of(graph.model, graph.serving) and (host < 0 or not problem.allowed[1:, host].any()):
        sentences.append('A [[device]] with name = "CPU" would let the host hold the rest')
    return ". ".join(sentences) + "."
