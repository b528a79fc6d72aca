"""Train a placement policy on one or more models and clusters.

examples:
  placement train model.onnx -o policy.safetensors
  placement train a.onnx b.onnx --cluster lab.toml --cluster edge.toml -o policy.safetensors
  placement train family:cnn/train/0 family:cnn/train/1 --cluster lab.toml --method placeto \\
      --set encoder=dagnn --curves curves.jsonl -o policy.safetensors
  placement train d.onnx --start pretrained --validate e.onnx --plot curves.png -o policy.safetensors
  placement place c.onnx --policy policy.safetensors -o plan.json

Progress is kept in POLICY.checkpoint. After a kill or Ctrl-C, the same command resumes from it.
A run that diverges stops, and leaves its last good weights there.
With --keep-checkpoint, a larger --budget, --seconds or --set updates=N later extends the run.
"""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support import progress
from placement.graphs.support.errors import InfeasibleError, InputError
from placement.graphs.support.files import check_writable
from placement.graphs.support.text import format_seconds
from placement.learn.settings import PRESETS, find_settings

if TYPE_CHECKING:
    from placement.envs.problem.problem import Problem
    from placement.learn.policy import Policy

SHOWN_PROBLEMS = 20


def setting(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    if name in ("features", "attributes"):
        return name, [part.strip() for part in value.split(",") if part.strip()]
    with suppress(ValueError, RecursionError):
        return name.replace("-", "_"), json.loads(value)
    return name.replace("-", "_"), value


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser, several=True)
    add("-o", "--output", required=True, metavar="POLICY", help="where to save the policy")
    add(
        "--cluster",
        action="append",
        metavar="FILE",
        help="devices, as TOML; may repeat (default: this machine's)",
    )
    add("--method", metavar="M", help=f"one of {', '.join(PRESETS)} (default hsdag)")
    add("--start", metavar="POLICY", help="fine-tune this file, or `pretrained`")
    add(
        "--validate",
        action="append",
        default=[],
        metavar="MODEL",
        help="a held-out model, scored every 50 updates; may repeat",
    )
    add("--set", type=setting, action="append", default=[], metavar="NAME=VALUE", help="change a setting")
    options.add_budget(parser)
    options.add_seed(parser)
    options.add_objective(parser)
    add("--measure", action="store_true", help="learn from timings on real devices, not from the simulator")
    add("--curves", metavar="FILE", help="write the learning curves as JSON Lines")
    add("--plot", metavar="FILE", help="draw them, as .png, .svg or .pdf (extra plot)")
    add("--keep-checkpoint", action="store_true", help="keep it at the end, to extend the run later")
    add("--tensorboard", metavar="DIR", help="write them for TensorBoard (extra tensorboard)")
    add(
        "--checkpoint-seconds",
        type=options.positive_float,
        default=10.0,
        metavar="S",
        help="time between checkpoints (default 10)",
    )
    add("--processor", default="auto", metavar="P", help="auto, cpu or cuda (untried): where it trains")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.graphs.formats.recognition import with_folders_opened

    args.models, args.validate = with_folders_opened(args.models), with_folders_opened(args.validate)
    settings, checkpoint = dict(args.set), Path(f"{args.output}.checkpoint")
    find_settings(args.method or "hsdag", settings)
    if args.start and "start" in settings:
        raise InputError("a policy given as --start keeps its own setting start, so --set cannot change that")
    for output in filter(None, (args.output, args.curves, args.plot)):
        check_writable(output)
        options.check_not_input(output, *args.models, *args.validate, *(args.cluster or ()))
    if args.curves and Path(args.curves).resolve() in (Path(args.output).resolve(), checkpoint.resolve()):
        raise InputError(f"{args.curves}: the curves and the policy need files of their own")
    problems = _load_problems(args, args.models)
    validation = _load_problems(args, args.validate) if args.validate else None
    progress.report("loading torch")
    from placement.learn.policy_file import load_policy
    from placement.learn.training import train

    if checkpoint.exists():
        note(f"resuming from {checkpoint}")
    given = "seed budget seconds measure curves plot tensorboard checkpoint_seconds processor"
    passed = {name: getattr(args, name) for name in given.split()}
    if args.start:
        settings["start"] = load_policy(args.start)
    try:
        policy = train(
            problems, args.method, validation=validation, checkpoint=checkpoint, **passed, **settings
        )
    except KeyboardInterrupt:
        if checkpoint.exists():
            note(f"{checkpoint} holds the policy so far; the same command resumes from it")
        raise
    policy.save(args.output)
    if not args.keep_checkpoint:
        checkpoint.unlink(missing_ok=True)
    _show(policy, problems, args)
    return 0


def _load_problems(args: argparse.Namespace, models: list[str]) -> list["Problem"]:
    from placement.envs.costs.costing import cost_problem
    from placement.envs.problem.cluster_file import load_cluster
    from placement.graphs.load import load_graph

    clusters = [load_cluster(path) for path in args.cluster] if args.cluster else [None]
    problems: list[Problem] = []
    for model in models:
        progress.report(f"loading {model}")
        graph = load_graph(model, default_dims=dict(args.dim))
        problems += [cost_problem(graph, cluster, objective=args.objective) for cluster in clusters]
    unused = [name for name, _ in args.dim if all(name not in p.graph.source.dims for p in problems)]
    if unused and models is args.models:
        raise InputError(f"no model has a symbolic dimension {unused[0]!r}")
    for remark in dict.fromkeys(remark for problem in problems for remark in problem.notes):
        note(f"note: {remark}")
    return problems


def _predict(problem: "Problem", placer: "Policy | str", seed: int) -> float | None:
    from placement.api import place

    with suppress(InfeasibleError):
        return float(place(problem, placer, seed=seed, measure=False).results["predicted_seconds"])
    return None


def _show(policy: "Policy", problems: list["Problem"], args: argparse.Namespace) -> None:
    rows: list[dict[str, Any]] = [
        {
            "graph": problem.graph.name,
            "devices": list(problem.cluster.names),
            "single_predicted_seconds": _predict(problem, "single", args.seed),
            "predicted_seconds": _predict(problem, policy, args.seed),
        }
        for problem in problems[: None if args.json else SHOWN_PROBLEMS]
    ]
    facts = policy.training
    if args.json:
        say_json({"method": policy.method, "policy": args.output, **facts, "problems": rows})
        return
    say_table(
        ("graph", "devices", "one device, predicted", "policy, predicted"),
        ((graph, len(devices), *map(_format, times)) for graph, devices, *times in map(dict.values, rows)),
    )
    if len(problems) > len(rows):
        say(f"and {len(problems) - len(rows)} more")
    if "validation_over_unsplit" in facts:
        say(f"Held-out models: {facts['validation_over_unsplit']:.3f} of the unsplit time, predicted.")
    scored = f"{facts['evaluations']:,} {'measured' if args.measure else 'simulated'} placements"
    say(f"\nTrained {policy.method} on {scored} in {facts['seconds']:.1f} s. Saved {args.output}.")


def _format(seconds: float | None) -> str:
    return "does not fit" if seconds is None else format_seconds(seconds)
