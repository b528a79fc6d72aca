"""A language model's plan as arguments for llama.cpp."""

import json
import re
from dataclasses import asdict
from typing import Any

from placement.envs.costs.serving import Prediction
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.export.folder import KIND, MANIFEST, replacing
from placement.graphs.formats.language.llama_cpp import LlamaCppError
from placement.graphs.support.errors import InfeasibleError, some
from placement.graphs.support.files import PathLike
from placement.language.arguments import arguments, gpus_of, server_words, setting_words
from placement.language.counting import Counted, count, excess, listed_gpus, over_by
from placement.language.measuring import OWN_ARGUMENTS
from placement.language.planning import graph_of, token_figures

VERSION = 1
FILE = "llama.cpp.json"
USUAL_NAMES = re.compile(r"(CUDA|Vulkan|ROCm|SYCL|MTL|MUSA|CANN|RPC)\d+|Metal|GPUOpenCL")


def _placing_words(problem: Problem, plan: Plan) -> tuple[list[str], list[str]]:
    """With notes. llama.cpp's own placement holds only for the settings that it was measured with."""
    graph, own = graph_of(problem), plan.results.get(OWN_ARGUMENTS)
    ours, settings = arguments(graph, problem.cluster, plan), setting_words(graph)
    if not isinstance(own, list):
        return ours, []
    if own[: len(settings)] != settings or plan.cluster != problem.cluster:
        return ours, ["llama.cpp's own placement was measured with other settings, so the plan's is exported"]
    return [*map(str, own)], [
        "this is llama.cpp's own placement, which measured fastest; the predictions are of ours"
    ]


def _count(problem: Problem, words: list[str]) -> tuple[Counted, list[str]]:
    """With notes. Empty where llama.cpp cannot be asked."""
    try:
        gpus = listed_gpus(problem)
        return {} if gpus is None or not {*gpus_of(words)} <= {*gpus} else count(problem, words), []
    except LlamaCppError as error:
        return {}, [f"llama.cpp could not confirm the plan: {error}"]


def export_llama_cpp(
    problem: Problem, plan: Plan, folder: PathLike, prediction: Prediction
) -> dict[str, Any]:
    graph = graph_of(problem)
    words, notes = _placing_words(problem, plan)
    counted, failures = _count(problem, words)
    if over := excess(problem, counted):
        raise InfeasibleError(f"the plan does not fit: {over_by(over)}")
    memory = {
        name: max(use, counted.get(name, use), key=lambda x: x.total)
        for name, use in prediction.memory.items()
    }
    figures = {"arguments": words + server_words(graph, problem.cluster, memory), **token_figures(prediction)}
    figures |= {"counted_memory": {name: asdict(use) for name, use in counted.items()}} if counted else {}
    files = [FILE, MANIFEST]
    with replacing(folder) as draft:
        (draft / FILE).write_text(
            json.dumps({"version": VERSION, "model": graph.name, **figures}, indent=2) + "\n"
        )
        manifest = {"version": VERSION, "kind": KIND, "model": graph.name, "files": files}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    if odd := [name for name in gpus_of(words) if not USUAL_NAMES.fullmatch(name)]:
        notes.append(f"{some(odd)} must be spelt as llama-server --list-devices prints them, such as CUDA0")
    if any(name.startswith("RPC") for name in gpus_of(words)):
        notes.append("put --rpc with the servers' addresses before these arguments")
    return {"files": files, **figures, "notes": notes + failures}
