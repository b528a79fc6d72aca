"""The flags of a language model, and what the commands say about its plan."""

import argparse
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from placement.cli.terminal import say, say_table
from placement.graphs.support.text import format_bytes, format_seconds

if TYPE_CHECKING:
    from placement.envs.problem.cluster import Device
    from placement.envs.problem.plan import Plan
    from placement.envs.problem.problem import Problem
    from placement.graphs.formats.language.blocks import LanguageGraph

OPTIONS = ("weights", "cache", "runtime", "phase")


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "language models",
        "Their dimensions are context (the tokens in each sequence: by default 4096, and for llama.cpp at "
        "most the model's limit), prompt (the tokens before the first answer: 512) and batch (1).",
    )
    group.add_argument(
        "--weights",
        metavar="P",
        help="a config's precision (default: its own): f32, f16, bf16; in transformers int8, int4, fp8, "
        "mxfp4; in llama.cpp any type of llama-quantize, such as q4_k_m",
    )
    group.add_argument(
        "--cache", metavar="P", help="llama.cpp's cache: f16 (default), or another type of its -ctk"
    )
    group.add_argument(
        "--runtime",
        type=str.lower,
        choices=("llama.cpp", "transformers"),
        help="whose limits hold (default: llama.cpp for GGUF, its quantised types, and experts that are not "
        "int8, int4 or fp8; else transformers)",
    )
    group.add_argument("--phase", choices=("decode", "prompt"), help="what to make fast (default decode)")


def options(args: argparse.Namespace, plan: "Plan | None" = None) -> dict[str, Any]:
    """For load_graph. Flags win over what a plan remembers."""
    from placement.graphs.load import is_gguf
    from placement.language.planning import SETTINGS

    given = {key: getattr(args, key) for key in OPTIONS if getattr(args, key, None) is not None}
    saved = None if plan is None else plan.results.get(SETTINGS)
    if not isinstance(saved, dict):
        return given
    saved = {key: saved.get(key) for key in OPTIONS}
    if is_gguf(args.model):
        saved["weights"] = None
    if saved["runtime"] == "transformers":  # its cache follows the weights
        saved["cache"] = None
    return saved | given


def with_token_figures(problem: "Problem", plan: "Plan", common: Mapping[str, Any]) -> dict[str, Any]:
    """The `common` figures of any plan, with a language model's times for a token and its memory."""
    from placement.envs.costs.serving import predict
    from placement.language.planning import fill_in_order, likely_range, token_figures

    prediction, in_order = predict(problem, plan), fill_in_order(problem)
    devices = {
        device.name: common["devices"][device.name]
        | asdict(use)
        | {"peak_bytes": use.total, "reserve_bytes": int(device.reserve)}
        | {"left_bytes": None if device.memory is None else int(device.memory - use.total)}
        for device, use in zip(problem.cluster.devices, prediction.memory.values(), strict=True)
    }
    return {
        **common,
        **token_figures(prediction),
        **likely_range(problem, plan, prediction),
        "feasible": not prediction.violations,
        "violations": prediction.violations,
        "devices": devices,
        "in_order": None if in_order is None else token_figures(in_order),
    }


def describe(graph: "LanguageGraph") -> str:
    serving = graph.serving
    weights = "" if serving.weights is None else f"{serving.weights} weights, "
    return (
        f"{serving.runtime}, {weights}{serving.cache} cache, context {serving.context}, "
        f"prompt {serving.prompt}, batch {serving.batch}"
    )


def say_prediction(problem: "Problem", graph: "LanguageGraph", figures: Mapping[str, Any]) -> None:
    say(f"For {describe(graph)}")
    _say_figures(problem, graph, figures)
    if "predicted_range_seconds" in figures:
        low, high = map(format_seconds, figures["predicted_range_seconds"])
        step = "a token" if graph.serving.phase == "decode" else "to the first token"
        say(f"That is an estimate: by its errors on published timings, expect {low} to {high} {step}")
    if problem.objective == "throughput":
        period = figures["predicted_seconds"]
        say(
            f"Predicted period, if a server overlaps the steps on different devices: {format_seconds(period)}"
        )
    if (in_order := figures["in_order"]) is None:
        say("\nFilling the devices in order with whole layers does not fit.")
    elif in_order["holds"] == figures["holds"]:
        say("Filling the devices in order gives the same plan.")
    else:
        say("\nFilling the devices in order would give")
        _say_figures(problem, graph, in_order)


def say_checks(problem: "Problem", results: Mapping[str, Any]) -> None:
    """What llama.cpp counted and measured."""
    if counted := results.get("counted_memory"):
        totals = {problem.cluster.device(name): sum(use.values()) for name, use in counted.items()}
        parts = (
            f"{x.name} {format_bytes(total)}" + (x.memory is not None) * f" ({_left(x, total)} left free)"
            for x, total in totals.items()
        )
        say(f"\nllama.cpp confirms that it fits, and counts: {', '.join(parts)}")
    if bench := results.get("llama_bench"):
        decodes = "measured_token_seconds" in results

        def cells(trial: Mapping[str, Any]) -> tuple[str, str, str]:
            seconds = trial["measured_seconds"]
            figure = (
                "not timed"
                if seconds is None
                else f"{1 / seconds:,.1f}"
                if decodes
                else format_seconds(seconds)
            )
            return trial["plan"], figure, "kept" * (trial["plan"] == bench["kept"])

        say()
        unit = f"tokens a second after {bench['depth']}" if decodes else "to the first token"
        say_table(("measured by llama-bench", unit, ""), map(cells, bench["trials"]))


def _left(device: "Device", used: float) -> str:
    """Its reserve is a part of this."""
    return "" if device.memory is None else format_bytes(max(0, device.memory - used))


def _say_figures(problem: "Problem", graph: "LanguageGraph", figures: Mapping[str, Any]) -> None:
    rows = []
    for device in problem.cluster.devices:
        sizes = figures["predicted_memory"][device.name].values()
        limit = "any" if device.memory is None else format_bytes(device.memory - device.reserve)
        rows.append(
            (
                device.name,
                figures["holds"][device.name],
                *map(format_bytes, sizes),
                limit,
                _left(device, sum(sizes)),
            )
        )
    say_table(("device", "holds", "weights", "cache", "working", "limit", "left free"), rows)
    rate = graph.serving.batch / figures["predicted_token_seconds"]
    say(
        f"Predicted: {rate:,.{2 if rate < 10 else 1}f} tokens a second at the full context, and "
        f"{format_seconds(figures['predicted_first_token_seconds'])} to the first token"
    )
