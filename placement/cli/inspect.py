"""Describe a model as the placers see it: its ops, weights, inputs and outputs.

examples:
  placement inspect zoo:resnet50
  placement inspect model.onnx --dim batch=1 --ops
"""

import argparse
from collections import Counter
from typing import TYPE_CHECKING, Any

from placement.cli import language, options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support.text import format_bytes, format_seconds

if TYPE_CHECKING:
    from placement.graphs.graph import Graph

LISTED = 8


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--ops", action="store_true", help="list every op, by the name that plans and pins use"
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.graphs.load import load_graph

    graph = load_graph(args.model, dims=dict(args.dim), **language.options(args))
    for remark in graph.source.notes:
        note(f"note: {remark}")
    figures = _graph_figures(graph)
    if args.json:
        say_json(figures | ({"op_names": list(graph.position)} if args.ops else {}))
        return 0
    _say_overview(graph, figures)
    say()
    if args.ops:
        sized = zip(graph.ops, graph.arrays.op_weight_bytes, graph.arrays.op_output_bytes, strict=True)
        rows = [(op.name, op.type, format_bytes(weights), format_bytes(made)) for op, weights, made in sized]
        say_table(("op", "type", "weights", "outputs"), rows)
    else:
        say_table(("type", "ops"), figures["op_types"].items())
    return 0


def _graph_figures(graph: "Graph") -> dict[str, Any]:
    def described(name: str) -> dict[str, Any]:
        return {"name": name, "dtype": graph.tensors[name].dtype, "shape": graph.tensors[name].shape}

    return {
        "name": graph.name,
        "format": graph.source.format,
        "fingerprint": graph.fingerprint,
        "ops": len(graph),
        "weight_bytes": graph.weight_bytes,
        "state_bytes": sum(op.state_bytes for op in graph.ops),
        "flops": sum(op.flops or 0 for op in graph.ops) or None,
        "recorded_seconds": sum(op.seconds or 0 for op in graph.ops) or None,
        "op_types": dict(Counter(op.type for op in graph.ops).most_common()),
        "inputs": list(map(described, graph.inputs)),
        "outputs": list(map(described, graph.outputs)),
    }


def _say_overview(graph: "Graph", figures: dict[str, Any]) -> None:
    from placement.graphs.formats.language.blocks import LanguageGraph

    sizes = [f"{len(graph):,} ops", f"{format_bytes(graph.weight_bytes)} of weights"]
    if flops := figures["flops"]:
        sizes.append(f"{flops / 1e9:.3g} GFLOP")
    if recorded := figures["recorded_seconds"]:
        sizes.append(f"{format_seconds(recorded)} recorded")
    say(f"{graph.name} ({graph.source.format}): {', '.join(sizes)}")
    if isinstance(graph, LanguageGraph):
        say(f"  {format_bytes(graph.arrays.state_bytes.sum())} of cache, for {language.describe(graph)}")
    for side in ("input", "output"):
        tensors = figures[f"{side}s"]
        for tensor in tensors[:LISTED]:
            shape = "" if tensor["shape"] is None else list(tensor["shape"])
            say(f"  {side} {tensor['name']} {tensor['dtype']}{shape}".rstrip())
        if len(tensors) > LISTED:
            say(f"  and {len(tensors) - LISTED} more {side}s")
