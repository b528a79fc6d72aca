"""Measure a model's op times and its devices' overheads, and save them to plan with elsewhere.

examples:
  placement profile model.onnx
  placement profile model.onnx -o profile.json
  placement place model.onnx --profile profile.json -o plan.json
"""

import argparse
from itertools import permutations, starmap
from typing import TYPE_CHECKING, Any

from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support.files import check_writable
from placement.graphs.support.text import format_bytes, format_seconds

if TYPE_CHECKING:
    from placement.envs.problem.problem import Problem

SHOWN_OPS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="where to save the profile")
    parser.add_argument("--cluster", metavar="FILE", help="the devices, as TOML (default: this machine's)")
    parser.add_argument(
        "--inputs", metavar="FILE", help="example inputs as .npz (default: seeded random ones)"
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.cli.loading import with_inputs_from
    from placement.envs.costs.costing import cost_problem, default_cluster
    from placement.envs.costs.file import save_profile
    from placement.envs.costs.profile import profile_costs
    from placement.envs.problem.cluster_file import load_cluster
    from placement.graphs.load import load_graph

    if args.output is not None:
        check_writable(args.output)
        options.check_not_input(args.output, args.model, args.cluster, args.inputs)
    cluster = None if args.cluster is None else load_cluster(args.cluster)
    graph = with_inputs_from(load_graph(args.model, dims=dict(args.dim)), args.inputs)
    cluster = cluster or default_cluster(graph)
    costs = None if graph.source.model is None else profile_costs(graph, cluster, refresh=True, thorough=True)
    problem = cost_problem(graph, cluster, costs=costs)
    for remark in problem.notes:
        note(f"note: {remark}")
    if args.output is not None:
        save_profile(args.output, problem)
    figures = _profile_figures(problem)
    if args.json:
        say_json(figures | {"profile": args.output})
    else:
        _say(figures)
        if args.output is not None:
            say(f"\nSaved {args.output}. Plan with it on any machine: add --profile to `placement place`.")
    return 0


def _profile_figures(problem: "Problem") -> dict[str, Any]:
    import numpy as np

    graph, tables, names = problem.graph, problem.tables, problem.cluster.names
    runs = np.isfinite(problem.seconds)
    return {
        "ops": len(graph),
        "devices": {
            name: {
                "costs": problem.costs.sources[i],
                "supported_ops": int(runs[:, i].sum()),
                "op_seconds": problem.seconds[runs[:, i], i].sum(),
                "launch_seconds": tables.launch[i],
            }
            for i, name in enumerate(names)
        },
        "links": [
            {
                "from": names[i],
                "to": names[j],
                "latency_seconds": tables.latency[i, j],
                "seconds_per_byte": tables.seconds_per_byte[i, j],
            }
            for i, j in permutations(range(len(names)), 2)
        ],
        "median_cut_seconds": np.median(tables.cut_seconds) if len(tables.cut_seconds) else 0.0,
        "slowest_ops": [
            {"name": graph.ops[op].name, "type": graph.ops[op].type, "seconds": problem.seconds[op]}
            for op in np.argsort(-problem.seconds.min(axis=1), kind="stable")[:SHOWN_OPS]
        ],
    }


def _say(figures: dict[str, Any]) -> None:
    def device_row(name: str, device: dict[str, Any]) -> list[str]:
        times = map(_time, (device["op_seconds"], device["launch_seconds"]))
        return [name, device["costs"], f"{device['supported_ops']} of {figures['ops']}", *times]

    def link_row(link: dict[str, Any]) -> list[str]:
        return [
            link["from"],
            link["to"],
            _time(link["latency_seconds"]),
            _bandwidth(link["seconds_per_byte"]),
        ]

    devices = figures["devices"]
    say_table(
        ("device", "op times", "ops it runs", "their sum", "launch"), starmap(device_row, devices.items())
    )
    if figures["links"]:
        say()
        say_table(("from", "to", "latency", "bandwidth"), map(link_row, figures["links"]))
    say()
    rows = ((op["name"], op["type"], *map(_time, op["seconds"])) for op in figures["slowest_ops"])
    say_table(("slowest ops", "type", *devices), rows)
    if cut := figures["median_cut_seconds"]:
        say(f"\nA cut at the median tensor adds {_time(cut)}, fitted to measured cuts")


def _time(seconds: float) -> str:
    return format_seconds(seconds) if seconds < float("inf") else "cannot run"


def _bandwidth(seconds_per_byte: float) -> str:
    return f"{format_bytes(1 / seconds_per_byte)}/s" if seconds_per_byte > 1.01e-12 else "no cost seen"
