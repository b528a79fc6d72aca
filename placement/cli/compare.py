"""Compare methods and policies on models, over seeds and at equal budgets.

examples:
  placement compare zoo:inception-v3 zoo:bert-base --cluster lab.toml
  placement compare model.onnx --methods heft,anneal,hsdag --budget 20000 --seeds 5 --csv runs.csv
  placement compare my-graphs/ --cluster lab.toml --methods heft,policy.safetensors
  placement compare model.onnx --methods heft,policy.safetensors --measure

Times are predicted by the simulator. --measure also runs each plan, checks its outputs and times it,
beside each device alone and, with two OpenVINO plugins, OpenVINO's own HETERO placement.
"""

import argparse
from typing import TYPE_CHECKING, Any

from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import check_writable, write_atomically
from placement.graphs.support.text import format_seconds, to_csv

if TYPE_CHECKING:
    from placement.envs.problem.problem import Problem
    from placement.placers.comparison import Run

DEFAULT_METHODS = "single,random,heft,cpop,etf,metis,contiguous,anneal,auto"
DEFAULT_BUDGET = 20_000


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, several=True)
    options.add_cluster(parser)
    options.add_methods(parser, DEFAULT_METHODS)
    options.add_budget(parser)
    options.add_objective(parser)
    parser.add_argument("--measure", action="store_true", help="also time the plans on real devices")
    parser.add_argument(
        "--measure-seconds",
        type=options.positive_float,
        default=1.0,
        metavar="S",
        help="time to measure each plan (default 1)",
    )
    options.add_runs(parser)
    parser.add_argument("--csv", metavar="FILE", help="also save every run")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.cli.loading import load_methods, load_problems
    from placement.graphs.formats.recognition import with_folders_opened
    from placement.placers.comparison import compare, with_measured_times

    methods = load_methods(args.methods or [DEFAULT_METHODS])
    args.models = with_folders_opened(args.models)
    if args.csv is not None:
        check_writable(args.csv)
        options.check_not_input(args.csv, *args.models, *methods, args.cluster, args.profile, args.inputs)
    args.budget = DEFAULT_BUDGET if args.budget is None and args.seconds is None else args.budget
    seeds = range(args.seed, args.seed + args.seeds)
    problems, status = load_problems(args), 0
    if args.measure:
        _check_measurable(problems, args)
    found: dict[str, list[Run]] = {model: [] for model in problems}
    try:
        for finished in compare(problems, methods, seeds, args.budget, args.seconds, args.workers, args.ray):
            found[finished.model].append(finished)
        for model, problem in problems.items() if args.measure else ():
            found[model] = with_measured_times(model, problem, found[model], args.measure_seconds, args.ray)
    except KeyboardInterrupt:
        note("interrupted: only the finished runs are given")
        status = 130
    runs = [one for own in found.values() for one in own]
    if args.csv is not None and runs:
        if status and options.holds_data(args.csv):
            args.csv = options.set_aside(args.csv)
            note(f"the earlier table stays, and these runs are in {args.csv}")
        write_atomically(args.csv, to_csv([one.figures for one in runs]))
    _show(runs, list(dict.fromkeys(problem.objective for problem in problems.values())), args)
    return status or int(all(one.error for one in runs) or any(one.measuring_error for one in runs))


def _check_measurable(problems: dict[str, "Problem"], args: argparse.Namespace) -> None:
    for model, problem in problems.items():
        if problem.graph.source.model is None or not problem.cluster.is_real:
            raise InputError(f"{model}: --measure needs a model that can run, on devices that have a backend")
        if problem.costs.elsewhere and args.ray is None:
            raise InputError(
                f"{args.profile}: it is of another machine, so its plans cannot be measured here"
            )


def _show(runs: list["Run"], objectives: list[str], args: argparse.Namespace) -> None:
    from placement.placers.comparison import summarise

    for model, method, error in dict.fromkeys((r.model, r.method, r.error) for r in runs if r.error):
        note(f"note: {method} gave no plan for {model}: {error}")
    for model, method, cause in dict.fromkeys((r.model, r.method, r.measuring_error) for r in runs):
        if cause:
            note(f"error: the plan of {method} for {model} has no measured time: {cause}")
    rows = summarise(runs)
    if args.json:
        limits = {"objective": " or ".join(objectives), "budget": args.budget, "seconds": args.seconds}
        say_json(limits | {"summary": rows, "runs": [one.figures for one in runs]})
        return
    quantity = " or ".join("period" if name == "throughput" else name for name in objectives)
    kind = "measured" if args.measure else "predicted"
    say(f"{kind.capitalize()} {quantity}, over {args.seeds} seed{'s' * (args.seeds > 1)}\n")
    more = ("gain over one device", "predicted", "stages") if args.measure else ("evaluations", "search")
    say_table(("model", "method", "median", "best", "worst", *more), (_cells(row, kind) for row in rows))


def _cells(row: dict[str, Any], kind: str) -> list[str]:
    def cell(key: str, form: str | None = None) -> str:
        return "" if row[key] is None else form.format(row[key]) if form else format_seconds(row[key])

    times = [cell(f"{which}{kind}_seconds") for which in ("", "best_", "worst_")]
    method = row["method"] + (f" ({row['failed']} failed)" if row["failed"] and times[0] else "")
    if kind == "measured":
        more = [cell("measured_speedup", "{:.2f}x"), cell("predicted_seconds"), cell("stages", "{:g}")]
    else:
        more = [cell("evaluations", "{:,.0f}"), cell("search_seconds", "{:.2f} s")]
    missing = "no plan" if row["predicted_seconds"] is None else "not measured"
    return [row["model"], method, times[0] or missing, *times[1:], *more]
