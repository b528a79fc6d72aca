"""Train on each family of graphs and test on each, in the simulator.

examples:
  placement matrix cnn transformer recurrent -o study
  placement matrix cnn my-graphs/ --methods hsdag,placeto,sweep --set updates=300 --workers 4 -o study
  placement matrix cnn transformer --methods placeto --vary encoder=pooled,dagnn,none -o study

A FAMILY is a generated one, or a folder of models. DIR gets runs.csv, matrix.png, and under runs/ each
run's policy and learning curves. The same command resumes, and a changed one runs only what is new.
"""

import argparse
import importlib.util
import os
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.cli.train import setting
from placement.graphs.support.errors import InputError, not_installed
from placement.learn.settings import PRESETS, find_settings

if TYPE_CHECKING:
    from placement.matrix.jobs import Contender
    from placement.matrix.ratios import Table

PICTURE = "matrix.png"
VALIDATION_PROBLEMS = 8


def choices(text: str) -> list[tuple[str, Any]]:
    """A value that is itself a list has + between its parts."""
    name, equals, values = text.partition("=")
    is_list = name.strip() in ("features", "attributes")
    return [setting(name + equals + (x.replace("+", ",") if is_list else x)) for x in values.split(",")]


def sizes(text: str) -> tuple[int, int]:
    low, _, high = text.partition(":")
    return options.positive_int(low), options.positive_int(high or low)


def configure(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.positive_int
    add("families", nargs="+", metavar="FAMILY", help="cnn, transformer, recurrent, recommender, or a folder")
    add("-o", "--output", required=True, metavar="DIR", help="where the runs are kept")
    add("--test", action="append", default=[], metavar="FAMILY", help="one only to test on; may repeat")
    options.add_methods(parser, "hsdag")
    add("--against", default="heft", metavar="M", help="the row that times are divided by (default heft)")
    add("--set", type=setting, action="append", default=[], metavar="NAME=VALUE", help="change a setting")
    add(
        "--vary", type=choices, action="append", default=[], metavar="NAME=A,B", help="try each of its values"
    )
    add("--budget", type=count, metavar="N", help="most simulator evaluations of a training run")
    add("--seconds", type=options.positive_float, metavar="S", help="most time of a training run")
    add("--test-budget", type=count, default=16, metavar="N", help="evaluations for each test (default 16)")
    add("--cluster", metavar="FILE", help="the devices, as TOML (default: a file's own, or random ones)")
    add(
        "--regime", default="overlap", metavar="R", help="overlap (default), staged, sequential or throughput"
    )
    add(
        "--ops",
        type=sizes,
        default=(50, 200),
        metavar="LOW:HIGH",
        help="of generated graphs (default 50:200)",
    )
    add(
        "--train-count",
        type=count,
        default=200,
        metavar="N",
        help="problems a generated family (default 200)",
    )
    add("--test-count", type=count, default=16, metavar="N", help="the same, to test on (default 16)")
    options.add_runs(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.matrix.ratios import tabulate
    from placement.matrix.runs import TABLE, run_matrix

    contenders = _contenders(args)
    train, validation, test = _families(args)
    seeds = range(args.seed, args.seed + args.seeds)
    where = {"validation": validation, "workers": args.workers, "ray": args.ray}
    try:
        results = run_matrix(contenders, train, test, args.output, seeds=seeds, **where)
    except KeyboardInterrupt:
        note(f"{args.output} holds the finished runs; the same command resumes from them")
        raise
    untrained = [x for x in results if x.trained_on and x.updates is None]
    for method, family, seed, error in dict.fromkeys(
        (x.method, x.trained_on, x.seed, x.error) for x in untrained
    ):
        note(f"error: {method} on {family} with seed {seed} did not finish: {error}")
    table, saved = tabulate(results, args.against), [Path(args.output, TABLE)]
    if importlib.util.find_spec("matplotlib") is None:
        note(f"note: there is no picture, since {not_installed('matplotlib', 'plot')}")
    else:
        from placement.matrix.picture import draw_matrix

        saved.append(Path(args.output, PICTURE))
        draw_matrix(table, args.against, saved[-1])
    if args.json:
        cells = [
            {"method": method, "trained_on": family, "tested_on": tested_on, **ratio._asdict()}
            for (method, family), row in table.items()
            for tested_on, ratio in row.items()
        ]
        say_json({"against": args.against, "matrix": cells, "runs": [asdict(x) for x in results]})
    else:
        _say(table, list(test), args)
        say(f"\nSaved {' and '.join(map(str, saved))}.")
    return int(bool(untrained) or all(x.error for x in results))


def _contenders(args: argparse.Namespace) -> dict[str, "Contender"]:
    """A learned method has a row for each combination of the values to `--vary`."""
    from placement.cli.loading import load_methods
    from placement.matrix.jobs import Contender

    limits = {key: getattr(args, key) for key in ("budget", "seconds") if getattr(args, key) is not None}
    contenders = {}

    def add(lists: list[str]) -> None:
        for name, method in load_methods(lists).items():
            if name not in PRESETS:
                contenders[name] = Contender(method, test_budget=args.test_budget)
            for varied in product(*args.vary) if name in PRESETS else ():
                find_settings(name, settings := dict([*args.set, *varied]))
                words = (f"{key}={'+'.join(x) if isinstance(x, list) else x}" for key, x in varied)
                contenders[" ".join([name, *words])] = Contender(name, settings | limits, args.test_budget)

    add(args.methods or ["hsdag"])
    if args.against not in contenders:
        add([args.against])
    if args.against not in contenders or len(contenders) < 2:
        raise InputError(
            f"--against must name one row beside the others; the rows are {', '.join(contenders)}"
        )
    if (args.set or args.vary or limits) and not any(x.is_trained for x in contenders.values()):
        raise InputError(
            "--set, --vary, --budget and --seconds are for training, and no method here is trained"
        )
    return contenders


def _families(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The problems to train, to validate and to test on. A folder that is only tested is tested whole."""
    from placement.envs.gym.model_families import has_splits, models_of_split
    from placement.envs.gym.problems import is_folder, problems
    from placement.envs.problem.cluster_file import load_cluster

    cluster = None if args.cluster is None else load_cluster(args.cluster)
    train, validation, test = {}, {}, {}

    def drawn(family: str, split: str | None, count: int) -> Any:
        size = None if is_folder(family) else count
        return problems(family, split, ops=args.ops, regime=args.regime, cluster=cluster, count=size)

    for family in [*args.families, *args.test]:
        if (name := os.path.normpath(family) if is_folder(family) else family) != family and not is_folder(
            name
        ):
            name = os.path.join(os.curdir, name)  # a folder that is called like a generated family
        if name in test:
            continue
        is_whole = family not in args.families and is_folder(family) and not has_splits(family)
        test[name] = drawn(family, None if is_whole else "test", args.test_count)
        if family in args.families:
            train[name] = drawn(family, "train", args.train_count)
            if not is_folder(family) or models_of_split(family, "valid"):
                validation[name] = drawn(family, "valid", min(VALIDATION_PROBLEMS, args.test_count))
    return train, validation, test


def _say(table: "Table", families: list[str], args: argparse.Namespace) -> None:
    seeds = f"{args.seeds} seed{'s' * (args.seeds > 1)}"
    say(f"Predicted time over that of {args.against}: geometric means over {seeds}, with 95% intervals\n")
    rows = ([*row, *(cells[name] for name in families)] for row, cells in table.items())
    say_table(("method", "trained on", *families), rows)
