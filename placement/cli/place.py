"""Find the fastest plan for a model, and on real devices measure it against the unsplit model.

examples:
  placement place model.onnx -o plan.json
  placement place model.onnx --dim batch=1 --method hsdag -o plan.json
  placement place model.onnx --dim batch=1:32 --dim length=8:256 -o plan.json
  placement place encoder.onnx reranker.onnx --dim batch=1 -o plan.json
  placement place model.gguf -o plan.json
  placement place zoo:inception-v3 --cluster lab.toml --seconds 20 -o plan.json
"""

import argparse
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import check_writable
from placement.graphs.support.text import format_seconds
from placement.placers.methods import METHODS, check_method

if TYPE_CHECKING:
    from placement.envs.problem.plan import Plan
    from placement.envs.problem.problem import Problem
    from placement.placers.budget import Placer


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="PLAN", help="where to save the plan")
    options.add_cluster(parser)
    parser.add_argument("--method", metavar="M", help=f"one of {', '.join(METHODS)} (default auto)")
    parser.add_argument("--policy", metavar="FILE", help="place with a policy from `placement train`")
    options.add_budget(parser)
    options.add_seed(parser)
    options.add_objective(parser)
    parser.add_argument("--no-measure", action="store_true", help="trust the simulator, and time no plan")
    parser.add_argument("--no-shards", action="store_true", help="never cut the batch into shards")
    parser.add_argument(
        "--exclusive",
        action="store_true",
        help="no other program uses the cores, so keep any split that gains",
    )
    options.add_ray(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.cli.loading import load_problem, start_worker_early

    start_worker_early(args)
    from placement.api import place_with
    from placement.envs.problem.plan_results import DATA_SIZES
    from placement.figures import problem_behind

    check_writable(args.output)
    options.check_not_input(args.output, args.model, args.cluster, args.profile, args.policy, args.inputs)
    method = _method(args)
    problem = load_problem(args, args.model)
    measure = False if args.no_measure else None
    proof = {"ray": args.ray, "shards": not args.no_shards, "exclusive": args.exclusive}
    plan = place_with(problem, method, args.budget, args.seconds, args.seed, measure, **proof)
    if DATA_SIZES in plan.results:
        plan.results[DATA_SIZES]["inputs"] = os.path.abspath(args.inputs)
    if is_set_aside := plan.results["interrupted"] and options.holds_data(args.output):
        note(f"interrupted: {args.output} stays as it was")
        args.output = options.set_aside(args.output)
    plan.save(args.output)
    _show(problem_behind(problem, plan), plan, args)
    return 130 if is_set_aside else 0


def _method(args: argparse.Namespace) -> "str | Placer":
    method = args.method or "auto"
    check_method(method)
    if args.policy is None:
        return method
    from placement.learn.policy_file import load_policy

    policy = load_policy(args.policy)
    trained_by = getattr(policy, "method", None)
    if args.method not in (None, "auto", "pretrained", trained_by):
        raise InputError(f"{args.policy}: holds a policy of {trained_by}, and --method is {args.method}")
    return policy


def _show(problem: "Problem", plan: "Plan", args: argparse.Namespace) -> None:
    from placement.cli import summary

    for remark in plan.results.get("notes", ()):
        note(f"note: {remark}")
    if plan.results["interrupted"]:
        note(f"interrupted: the best plan so far is saved as {args.output}")
    if args.json:
        figures = summary.predicted_figures(problem, plan)
        say_json({"method": plan.method, "plan": args.output, **figures, **plan.results})
    else:
        summary.say_placed(problem, plan)
        _say_proof(plan.results)
        say(f"\nSaved {args.output}. Next:\n  {summary.next_command(problem, args)}")


def _say_proof(results: Mapping[str, Any]) -> None:
    def at(sizes: Mapping[str, int]) -> str:
        return ", ".join(f"{name}={size}" for name, size in sizes.items())

    def against(seconds: float, unsplit: float | None) -> list[str]:
        rival = ["", ""] if unsplit is None else [format_seconds(unsplit), f"{unsplit / seconds:.2f}x"]
        return [format_seconds(seconds), *rival]

    if (busy := results.get("busy_measured_seconds")) is not None:
        own, unsplit, gain = against(busy, results["busy_baseline_measured_seconds"])
        where = f", at {at(results['busy_sizes'])}" if "busy_sizes" in results else ""
        rival = f" (unsplit: {unsplit}, gain {gain})" if unsplit not in ("", own) else ""
        say(f"Measured with one core busy{where}: {own}{rival}")
    if rows := results.get("sizes"):
        say()
        say_table(
            ("size", "runs as", "measured", "best unsplit", "gain"),
            (
                [
                    at(row["sizes"]),
                    row["plan"],
                    *against(row["measured_seconds"], row["baseline_measured_seconds"]),
                ]
                for row in rows
            ),
        )
