"""Exporting a language model's plan for the runtime that a target stands for."""

from typing import Any

from placement.api import place
from placement.envs.costs.costing import cost_problem
from placement.envs.costs.serving import predict
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan
from placement.export.llama_cpp import export_llama_cpp
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.model import LLAMA_CPP, TRANSFORMERS
from placement.graphs.formats.language.settings import LanguageOptions, language_graph
from placement.graphs.support.errors import InfeasibleError, InputError
from placement.graphs.support.files import PathLike
from placement.language.planning import SETTINGS, token_figures

RUNTIME_OF = {"llama.cpp": LLAMA_CPP, "device-map": TRANSFORMERS}


def export_language_model(
    graph: LanguageGraph, cluster: Cluster, plan: Plan, target: str, folder: PathLike
) -> tuple[LanguageGraph, dict[str, Any]]:
    """The graph as the target runs it, and facts to tell the user.

    A plan that was made for the other runtime is made again, since its costs and limits do not hold.
    """
    if target not in RUNTIME_OF:
        raise InputError(f"a language model is exported to {' or '.join(RUNTIME_OF)}, not to {target}")
    runtime, serving, notes = RUNTIME_OF[target], graph.serving, []
    if serving.runtime != runtime:
        options = LanguageOptions(serving.weights, None, runtime, serving.phase)
        graph = language_graph(graph.model, graph.source.dims, {}, options)
    problem = cost_problem(graph, cluster, objective=plan.objective)
    if SETTINGS in plan.results and serving.runtime != runtime:
        plan = place(problem)
        notes.append(
            f"the plan is for {serving.runtime}, so the model was placed again for {runtime}; "
            f"give --runtime {runtime} to `place` to see that plan"
        )
    prediction = predict(problem, plan)
    if prediction.violations:
        raise InfeasibleError(f"{runtime} cannot run the plan: {'; '.join(prediction.violations)}")
    if runtime == LLAMA_CPP:
        facts = export_llama_cpp(problem, plan, folder, prediction)
    else:
        from placement.export.device_map.layers import export_layer_map

        facts = export_layer_map(graph, problem.cluster, plan, folder, token_figures(prediction))
    return graph, facts | {"notes": [*notes, *facts["notes"]]}
