"""What the two studies of learned placers share: folds, problems with room to gain, options and pairing."""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

import placement as pl
from benchmarks.common import RUNS, predicted
from benchmarks.cross_family_problems import REGIMES, distribution
from placement.matrix.runs import MatrixResult

FOLDS = ("cnn+recommender", "transformer+recurrent")
MAIN, BEST = "structure-aware", "best"
ROOM = 1.05  # trained on problems where one device is nearly the best, a policy learns never to split
CLASSICAL = {
    **{name: pl.Contender(name) for name in ("single", "heft-links", "sweep")},
    "anneal": pl.Contender("anneal", test_budget=None, test_seconds=0.1),
}


def with_room(families, split, ops, regime, count):
    """Of `count` problems, those on which splitting gains."""
    drawn = distribution(families.split("+"), split, ops, regime, count)
    return [p for p in drawn if predicted(p, "single") > ROOM * predicted(p, "sweep", budget=4)]


def new_parser(description, rows, folder):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help=f"some of: {'; '.join(rows)}")
    add("--regimes", nargs="+", choices=REGIMES, default=REGIMES)
    add("--seeds", type=int, default=3)
    add("--quick", action="store_true", help="two updates and the smallest problems, to check every step")
    add("--workers", type=int, help="run in this many processes")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    add("--out", type=Path, default=RUNS / folder)
    return parser


def run_rows(rows, regime, training, tests, args, validation=None):
    """One `run_matrix` for each regime, so a second start resumes."""
    changes = {"processor": "cpu"} | ({"updates": 2, "seconds": None} if args.quick else {})
    rows = {
        name: replace(x, settings={**x.settings, **changes}) if x.is_trained else x
        for name, x in rows.items()
    }
    seeds, out = range(1 if args.quick else args.seeds), args.out / (regime + "-quick" * args.quick)
    where = {"workers": args.workers, "ray": args.ray}
    return pl.run_matrix(rows, training, tests, out, seeds=seeds, validation=validation, **where)


def best_result(family, number, seconds):
    return MatrixResult(BEST, "", 0, family, number, predicted_seconds=seconds)


def over(results, row, rival, is_wanted):
    """One row's time over another's, on the wanted results. A rival that is not trained has them all."""
    own = [r for r in results if r.method == row and is_wanted(r)]
    return pl.paired_ratio(
        own, [r for r in results if r.method == rival and (not r.trained_on or is_wanted(r))]
    )


def mean_text(ratio):
    return f"{ratio.ratio:.3f}" + f", {ratio.failed} failed" * bool(ratio.failed) if ratio.ratio else ""


def effort(results, row):
    trained = [(r.updates, r.training_seconds) for r in results if r.method == row and r.updates]
    return (
        "{:,.0f} in {:.0f} s".format(*map(statistics.median, zip(*trained, strict=True))) if trained else ""
    )
