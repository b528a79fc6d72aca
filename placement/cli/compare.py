"""Compare methods on models in the simulator, over seeds and at equal budgets.

examples:
  placement compare zoo:inception-v3 zoo:bert-base --cluster lab.toml
  placement compare model.onnx --methods heft,anneal,hsdag --budget 20000 --seeds 5 --csv runs.csv
"""

import argparse
from dataclasses import asdict

from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import check_writable, write_atomically
from placement.graphs.support.text import format_seconds

DEFAULT_METHODS = "single,random,heft,cpop,etf,metis,contiguous,anneal,auto"
DEFAULT_BUDGET = 20_000


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, several=True)
    options.add_cluster(parser)
    parser.add_argument(
        "--methods",
        "--method",
        action="append",
        metavar="A,B",
        help=f"may repeat (default {DEFAULT_METHODS})",
    )
    options.add_budget(parser)
    parser.add_argument(
        "--seeds", type=options.positive_int, default=3, metavar="N", help="how many (default 3)"
    )
    options.add_seed(parser)
    options.add_objective(parser)
    parser.add_argument(
        "--workers", type=options.positive_int, metavar="N", help="run in this many processes"
    )
    options.add_ray(parser)
    parser.add_argument("--csv", metavar="FILE", help="also save every run")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.cli.loading import load_problems
    from placement.graphs.formats.recognition import with_folders_opened
    from placement.placers.comparison import compare, summarise, to_csv
    from placement.placers.methods import check_method

    methods = list(dict.fromkeys(",".join(args.methods or [DEFAULT_METHODS]).replace(",", " ").split()))
    if not methods:
        raise InputError("--methods names no method")
    for method in methods:
        check_method(method)
    args.models = with_folders_opened(args.models)
    if args.csv is not None:
        check_writable(args.csv)
        options.check_not_input(args.csv, *args.models, args.cluster, args.profile)
    budget = DEFAULT_BUDGET if args.budget is None and args.seconds is None else args.budget
    seeds = range(args.seed, args.seed + args.seeds)
    problems, runs, status = load_problems(args), [], 0
    try:
        for finished in compare(problems, methods, seeds, budget, args.seconds, args.workers, args.ray):
            runs.append(finished)
    except KeyboardInterrupt:
        note("interrupted: only the finished runs are given")
        status = 130
    if args.csv is not None and runs:
        if status and options.holds_data(args.csv):
            args.csv = options.set_aside(args.csv)
            note(f"the earlier table stays, and these runs are in {args.csv}")
        write_atomically(args.csv, to_csv(runs))
    for model, method, error in dict.fromkeys((r.model, r.method, r.error) for r in runs if r.error):
        note(f"note: {method} gave no plan for {model}: {error}")

    rows, objectives = summarise(runs), dict.fromkeys(problem.objective for problem in problems.values())
    if args.json:
        limits = {"objective": " or ".join(objectives), "budget": budget, "seconds": args.seconds}
        say_json(limits | {"summary": rows, "runs": [asdict(one) for one in runs]})
    else:
        quantity = " or ".join("period" if name == "throughput" else name for name in objectives)
        say(f"Predicted {quantity}, over {args.seeds} seed{'s' * (args.seeds > 1)}\n")
        say_table(("model", "method", "median", "best", "worst", "evaluations", "search"), map(_cells, rows))
    return status or int(all(one.error for one in runs))


def _cells(row: dict) -> list[str]:
    if row["predicted_seconds"] is None:
        return [row["model"], row["method"], "no plan"]
    times = [format_seconds(row[f"{which}predicted_seconds"]) for which in ("", "best_", "worst_")]
    method = row["method"] + (f" ({row['failed']} failed)" if row["failed"] else "")
    return [row["model"], method, *times, f"{row['evaluations']:,.0f}", f"{row['search_seconds']:.2f} s"]
