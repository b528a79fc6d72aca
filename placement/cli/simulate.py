"""Predict a plan's time and memory without running it.

examples:
  placement simulate model.onnx plan.json
  placement simulate model.onnx plan.json --cluster other.toml
"""

import argparse

from placement.cli import options
from placement.cli.terminal import note, say_json


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_plan(parser)
    options.add_objective(parser)
    parser.add_argument(
        "--time-stages",
        action="store_true",
        help="JAX and PyTorch: time the stages on one device, and simulate only the communication",
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.cli import summary
    from placement.cli.loading import load_graph_and_plan, load_problem_and_plan, make_problem
    from placement.envs.costs.data_sizes import refuse_guesses

    if args.time_stages:
        from placement.envs.costs.stages import time_stages

        graph, cluster, plan = load_graph_and_plan(args)
        timed = time_stages(graph, plan, cluster)
        problem = make_problem(graph, timed.cluster, None, args.objective or plan.objective, timed.costs)
    else:
        problem, plan = load_problem_and_plan(args)
    refuse_guesses(problem, plan)
    figures = summary.predicted_figures(problem, plan)
    if args.json:
        say_json(figures)
    else:
        summary.say_prediction(problem, figures)
    for violation in figures["violations"]:
        note(f"error: the plan does not fit: {violation}")
    return 1 if figures["violations"] else 0
