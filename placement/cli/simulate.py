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
    options.add_objective(parser, default=None)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.cli import summary
    from placement.cli.loading import load_problem_and_plan

    problem, plan = load_problem_and_plan(args)
    facts = summary.facts(problem, plan)
    if args.json:
        say_json(facts)
    else:
        summary.say_prediction(problem, facts)
    for violation in facts["violations"]:
        note(f"error: the plan does not fit: {violation}")
    return 1 if facts["violations"] else 0
