"""Learn to rank a graph's configurations by runtime, from data in the TpuGraphs format.

examples:
  placement rank evaluate --holdout 0.3 alexnet.npz
  placement rank generate -o timings
  placement rank train timings/tile/cpu -o tile.ranker
  placement rank evaluate timings/tile/cpu --ranker tile.ranker
  placement rank predict npz/tile/xla --ranker tile.ranker -o submission.csv
"""

import argparse
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support.errors import InputError, import_extra, some
from placement.graphs.support.files import check_writable
from placement.rank.settings import CHOICES, MAX_BYTES, RankerSettings

SPLIT_WORDS = {
    "configuration": "split by distinct configuration, inside each graph",
    "graph": "split by graph: the ranker was trained on none of these",
    "none": "not held out: the ranker was trained on graphs that it is scored on here",
}


def _segment_size(text: str) -> int | None:
    return None if text == "whole" else options.positive_int(text)


def _add_data(parser: argparse.ArgumentParser, split: str) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help=f".npz files, or folders (their {split} split)"
    )
    parser.add_argument(
        "--max-bytes",
        default=f"{MAX_BYTES // 2**30} GiB",
        metavar="SIZE",
        help="what one file may inflate to (default %(default)s)",
    )


def _add_training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--holdout", type=float, metavar="SHARE", help="keep this share of a graph's configurations to score"
    )
    group = parser.add_argument_group("training", argument_default=argparse.SUPPRESS)

    def add(key: str, text: str, **more: Any) -> None:
        default = getattr(RankerSettings, key)
        if key in CHOICES:
            more["choices"] = CHOICES[key]
        text += "" if default is None or default is False else f" (default: {default})"
        group.add_argument(f"--{key.replace('_', '-')}", help=text, **more)

    add("model", "the default blends pruned and table with ridge regression and counts of changes")
    add("join", "where the configuration meets the graph")
    add("loss", "what training minimises")
    add("attention", "attend across configurations; scores then depend on their batch", action="store_true")
    add("steps", "gradient steps (default: 1500, and 50 for each graph)", type=int, metavar="N")
    add("batch", "configurations in a step", type=int, metavar="N")
    add("width", "of the hidden layers", type=int, metavar="N")
    add("learning_rate", "at its peak", type=float, metavar="RATE")
    add("segment_size", "nodes that get gradients in a step, or 'whole'", type=_segment_size, metavar="N")
    add("partition", "how segments are cut")
    add("other_segments", "read from a table of old embeddings, or computed again")
    add("stale_keep", "the chance that a stale embedding is kept", type=float, metavar="P")
    add("seed", "of the split and of training", type=options.seed, metavar="N")


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(function: Any) -> argparse.ArgumentParser:
        text = function.__doc__.replace("\n    ", "\n")
        command = actions.add_parser(
            function.__name__.removeprefix("_"),
            help=text.splitlines()[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(action=function)
        options.add_json(command)
        return command

    train = action(_train)
    _add_data(train, "train")
    train.add_argument("-o", "--output", required=True, metavar="RANKER", help="the file to write")
    _add_training(train)

    evaluate = action(_evaluate)
    _add_data(evaluate, "valid")
    evaluate.add_argument("--ranker", metavar="FILE", help="a file of `placement rank train`")
    _add_training(evaluate)

    predict = action(_predict)
    _add_data(predict, "test")
    predict.add_argument("--ranker", required=True, metavar="FILE", help="a file of `placement rank train`")
    predict.add_argument("-o", "--output", required=True, metavar="CSV", help="the file to write")

    generate = action(_generate)
    generate.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write in")
    generate.add_argument("--programs", nargs="+", metavar="NAME", help="only these (default: all)")
    generate.add_argument(
        "--configs", type=int, default=24, metavar="N", help="for each program and collection (default 24)"
    )
    options.add_seed(generate)


def run(args: argparse.Namespace) -> int:
    args.action(args)
    return 0


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {field.name: getattr(args, field.name) for field in fields(RankerSettings) if field.name in args}
    RankerSettings(**given)  # a bad value is refused before torch loads
    return given


def _max_bytes(args: argparse.Namespace) -> int:
    from placement.envs.problem.units import parse_quantity

    return int(parse_quantity(args.max_bytes, "bytes", "--max-bytes"))


def _check_output(args: argparse.Namespace) -> None:
    check_writable(args.output)
    found = [str(path) for folder in args.data for path in Path(folder).rglob("*.npz")]
    options.check_not_input(args.output, *args.data, *found, vars(args).get("ranker"))


def _show(result: dict[str, Any]) -> None:
    keys = [key for key, value in result.items() if isinstance(value, float)]

    def cells(row: dict[str, Any]) -> list[str]:
        values = ((key, row.get(key, math.nan)) for key in keys)
        return [
            "-" if math.isnan(v) else f"{v:.3%}" if key.endswith("error") else f"{v:.3f}" for key, v in values
        ]

    rows = [[row["name"], f"{row['configurations']:,}", *cells(row)] for row in result["graphs"]]
    say(f"Predicted order against measured runtimes; {SPLIT_WORDS[result['split']]}.")
    mean = [["mean", "", *cells(result)]] if len(rows) > 1 else []
    say_table(["graph", "configurations", *(key.replace("_", " ") for key in keys)], rows + mean)


def _train(args: argparse.Namespace) -> None:
    """Train a ranker, and score it on a folder's valid split or on held-out configurations.

    examples:
      placement rank train npz/layout/xla/default -o layout.ranker
      placement rank train alexnet.npz --holdout 0.3 -o alexnet.ranker
    """
    settings, limit = _settings(args), _max_bytes(args)
    _check_output(args)
    from placement.rank.dataset import find_files, load_configs

    files = find_files(args.data, "train")
    from placement.learn.divergence import DivergedError
    from placement.rank.evaluation import evaluate_ranker, summary, train_with_holdout
    from placement.rank.training import train_ranker

    scores = None
    if args.holdout is not None and len(files) != 1:
        raise InputError(f"--holdout splits one graph, and {len(files)} were given")
    try:
        if args.holdout is None:
            ranker = train_ranker(files, max_bytes=limit, **settings)
        else:
            graph = load_configs(files[0], max_bytes=limit)
            ranker, row = train_with_holdout(graph, args.holdout, **settings)
            scores = summary([row])
    except DivergedError as error:  # the output may be a good ranker of an earlier run
        error.last_good.save(checkpoint := f"{args.output}.checkpoint")
        raise DivergedError(f"{error}. The last good weights are in {checkpoint}") from None
    ranker.save(args.output)
    if ranker.skipped:
        note(f"note: left out {some(ranker.skipped)}: no two distinct configurations differ in runtime")
    valid = [path for folder in args.data for path in sorted(Path(folder).rglob("valid/*.npz"))]
    if scores is None and valid and ranker.network is not None:
        scores = evaluate_ranker(valid, ranker, max_bytes=limit)
    facts = {"ranker": args.output, "trained_graphs": len(ranker.fingerprints), "schema": ranker.schema}
    if args.json:
        say_json({**facts, **(scores or {"split": "none"})})
        return
    say(f"Wrote {args.output}, trained on {len(ranker.fingerprints)} graph(s) of {ranker.schema}.")
    if scores is None:
        say("Nothing was held out, so it is not scored.")
    else:
        _show(scores)


def _evaluate(args: argparse.Namespace) -> None:
    """Score a trained ranker on other graphs, or train and score one inside each graph.

    Its rival is the rule of fewest changes or, with --holdout, ridge regression.

    examples:
      placement rank evaluate --holdout 0.3 alexnet.npz --json
      placement rank evaluate npz/layout/xla/default --ranker layout.ranker
    """
    settings, limit = _settings(args), _max_bytes(args)
    from placement.rank.checkpoint import load_ranker
    from placement.rank.evaluation import evaluate_ranker

    ranker = None if args.ranker is None else load_ranker(args.ranker)
    result = evaluate_ranker(args.data, ranker, holdout=args.holdout, max_bytes=limit, **settings)
    (say_json if args.json else _show)(result)


def _predict(args: argparse.Namespace) -> None:
    """Write each graph's configurations, predicted fastest first, as the Kaggle competition's CSV.

    examples:
      placement rank predict npz/layout/xla/default --ranker layout.ranker -o submission.csv
    """
    limit = _max_bytes(args)
    _check_output(args)
    from placement.rank.checkpoint import load_ranker

    count = load_ranker(args.ranker).write_csv(args.data, args.output, max_bytes=limit)
    if args.json:
        say_json({"csv": args.output, "ranked_graphs": count})
    else:
        say(f"Wrote {args.output}, with the predicted order for {count} graph(s).")


def _generate(args: argparse.Namespace) -> None:
    """Time JAX programs on this machine's CPU, and write a layout and a tile collection.

    examples:
      placement rank generate -o timings
      placement rank generate -o timings --programs attention stencil --configs 8
    """
    import_extra("jax", "jax")
    from placement.rank.generate.writer import generate

    files = []
    for written in generate(args.output, args.programs, args.configs, args.seed):
        files.append({**vars(written), "path": str(written.path)})
        for failure in written.failures:
            note(f"note: left out of {written.path}: {failure}")
        if not args.json:
            say(f"{written.path}: {written.configs} configurations, measured {written.spread:.2f}x apart")
    if args.json:
        say_json({"files": files})
