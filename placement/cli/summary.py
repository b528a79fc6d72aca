"""What `place` and `simulate` say about a plan."""

import argparse
import math
import os
import shlex
import subprocess
from collections import Counter
from collections.abc import Mapping
from typing import Any

from placement.cli import language
from placement.cli.terminal import say, say_table
from placement.envs.costs.estimate import estimate_range
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.model import LLAMA_CPP
from placement.graphs.support.text import format_bytes, format_seconds
from placement.placers.baselines import unsplit_seconds


def predicted_figures(problem: Problem, plan: Plan) -> dict[str, Any]:
    """By their keys in --json."""
    schedule = simulate(problem, plan)
    stages, ops = Counter(stage.device for stage in plan.stages), Counter(plan.devices.values())
    unsplit = unsplit_seconds(problem)
    figures: dict[str, Any] = {
        "objective": problem.objective,
        "predicted_seconds": schedule.seconds,
        "predicted_latency_seconds": schedule.latency,
        "baseline_predicted_seconds": unsplit if math.isfinite(unsplit) else None,
        "stages": len(plan.stages),
        "requests_in_flight": schedule.requests_in_flight,
        "feasible": schedule.feasible,
        "violations": schedule.violations,
        "devices": {
            name: {
                "ops": ops[name],
                "stages": stages[name],
                "peak_bytes": schedule.peak_memory[name],
                "costs": source,
            }
            for name, source in zip(problem.cluster.names, problem.costs.sources, strict=True)
        },
    }
    if isinstance(problem.graph, LanguageGraph):
        figures = language.with_token_figures(problem, plan, figures)
    likely = estimate_range(problem.costs, map(problem.cluster.index, stages), figures["predicted_seconds"])
    return figures if likely is None else figures | {"predicted_range_seconds": list(likely)}


def say_prediction(problem: Problem, figures: Mapping[str, Any]) -> None:
    if isinstance(problem.graph, LanguageGraph):
        language.say_prediction(problem, problem.graph, figures)
        return
    rows = []
    for device, use in zip(problem.cluster.devices, figures["devices"].values(), strict=True):
        limit = "" if device.memory is None else f" of {format_bytes(device.memory - device.reserve)}"
        rows.append(
            (device.name, use["ops"], use["stages"], format_bytes(use["peak_bytes"]) + limit, use["costs"])
        )
    say_table(("device", "ops", "stages", "predicted memory", "op times"), rows)
    if (count := figures["requests_in_flight"]) > 1:
        say(f"Memory counts the {count} requests that this pipeline keeps in flight.")
    say()
    _say_gain(
        problem,
        "predicted",
        figures["predicted_seconds"],
        figures["baseline_predicted_seconds"],
        "one device",
    )
    if "predicted_range_seconds" in figures:
        low, high = map(format_seconds, figures["predicted_range_seconds"])
        say(f"That is an estimate: by its errors on published timings, expect {low} to {high}")


def _say_gain(problem: Problem, how: str, seconds: float, baseline: float | None, name: str) -> None:
    against = "no one device can run it all"
    if baseline is not None:
        against = f"{name}: {format_seconds(baseline)}" + (
            f", gain {baseline / seconds:.2f}x" if seconds else ""
        )
    quantity = "period" if problem.objective == "throughput" else "latency"
    say(f"{how.capitalize()} {quantity}: {format_seconds(seconds)} ({against})")


def say_placed(problem: Problem, plan: Plan) -> None:
    results = plan.results
    spent = f"{results['evaluations']:,} evaluations in {results['search_seconds']:.1f} s"
    say(f"{problem.graph.name}: {len(problem.graph):,} ops placed by {plan.method}, {spent}\n")
    figures = predicted_figures(problem, plan) | {"predicted_seconds": results["predicted_seconds"]}
    say_prediction(problem, figures)
    if results["gap"] is not None:
        bound = format_seconds(results["lower_bound_seconds"])
        say(f"Predicted lower bound: {bound}; the plan is {results['gap']:.1%} above it")
    if isinstance(problem.graph, LanguageGraph):
        language.say_checks(problem, results)
    elif results.get("measured_seconds") is not None:
        unsplit = f"best unsplit, {results.get('baseline')}"
        _say_gain(
            problem, "measured", results["measured_seconds"], results["baseline_measured_seconds"], unsplit
        )
    if results.get("outputs_match", True) is None:
        say("Its outputs have not been compared with the model's.")
    is_settled = plan.method != "single" and not results["interrupted"] and "llama_bench" not in results
    if len(plan.stages) == 1 and len(problem.cluster) > 1 and is_settled:
        say(f"Do not split: no plan found was faster than {plan.stages[0].device} alone.")


def next_command(problem: Problem, args: argparse.Namespace) -> str:
    words = ["placement", "run", args.model, args.output]
    if isinstance(graph := problem.graph, LanguageGraph):
        target = LLAMA_CPP if graph.serving.runtime == LLAMA_CPP else "device-map"
        words = ["placement", "export", args.model, args.output, "--to", target, "-o", "deployed"]
    elif not problem.cluster.is_real or problem.graph.source.model is None:
        words = ["placement", "report", args.model, args.output, "-o", "report.html"]
    elif args.inputs is not None:
        words += ["--inputs", args.inputs]
    return quoted(words)


def quoted(words: list[str]) -> str:
    """A command for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
