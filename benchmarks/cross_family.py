"""Train on two families of graphs, test on all four and on public graphs, and take the designs apart.

    python -m benchmarks.cross_family                        # runs what is missing, then reports
    python -m benchmarks.cross_family --placer my_module:my_placer
    python -m benchmarks.cross_family --quick --rows hsdag sweep

All times are simulated. Raw results go to results.csv, a line a run and problem. A second start resumes.
"""

import argparse
import csv
import os
import pkgutil
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import placement as pl
from benchmarks.common import RUNS, add_data_option, predicted
from benchmarks.cross_family_problems import REGIMES, distribution, load_set
from benchmarks.cross_family_report import report
from placement.envs.measure.workers import Pool

FOLDS = ("cnn+recommender", "transformer+recurrent")
TRAINING_OPS, TRAINING_PROBLEMS = (40, 150), 200
# hsdag's and placeto's defaults chase the best plan of one graph. Over many graphs, both get these.
FOR_MANY_GRAPHS = {"baseline": "batch", "reheat": 1.0, "learning_rate": 4e-3}
# All groups are placed at once, so that only the encoder can tell a group of the others.
ONE_SHOT = {"head": "mlp", "credit": "final", "samples": 32}
TEST_EVALUATIONS = 16
EQUAL_TIME = "anneal, equal time"
FIXED = ("single", "heft-links", "sweep", "pretrained", EQUAL_TIME)


def without(feature):
    return [name for name in ("degree", "type", "shape", "position", "fractal") if name != feature]


# Each is hsdag unless it says otherwise. `effort` scales its seconds of training.
TRAINED = {
    "hsdag": {},
    "hsdag, no training": {"effort": 1e-9, "learning_rate": 1e-9},
    "placeto": {"method": "placeto"},
    "placeto, 16 times as long": {"method": "placeto", "effort": 16},
    "hsdag, no encoder": {"encoder": "none"},
    "hsdag, no edge features": {"edge_features": False},
    "hsdag, no fractal": {"features": without("fractal")},
    "hsdag, no position": {"features": without("position"), "encoder": "message"},
    "hsdag, no parsing": {"grouper": "none"},
    "hsdag, one shot": ONE_SHOT,
    "hsdag, one shot, no encoder": ONE_SHOT | {"encoder": "none"},
    "hsdag-paper": {"method": "hsdag-paper"},
    "rnn": {"method": "rnn"},
    "placeto, message passing": {"method": "placeto", "encoder": "message"},
    "placeto, position-aware": {"method": "placeto", "encoder": "position"},
    "placeto-paper": {"method": "placeto-paper"},
    "placeto, DAGNN": {"method": "placeto", "encoder": "dagnn"},
}
COLUMNS = (
    "row trained_on seed training_seconds problem family regime ops predicted_seconds best_seconds "
    "updates set_version placement_version torch_version"
)


@cache
def training_problems(fold):
    families = fold.split("+")
    return [
        p
        for regime in REGIMES
        for p in distribution(families, "train", TRAINING_OPS, regime, TRAINING_PROBLEMS)
    ]


def trained(row, fold, seed, seconds):
    settings = dict(TRAINED[row])
    seconds *= settings.pop("effort", 1)
    if settings.get("method", "hsdag") in ("hsdag", "placeto"):
        settings = FOR_MANY_GRAPHS | settings
    return pl.train(training_problems(fold), seed=seed, seconds=seconds, processor="cpu", **settings)


def place(problem, method, seed):
    if method != EQUAL_TIME:
        return predicted(problem, method, budget=TEST_EVALUATIONS, seed=seed)
    predicted(problem, "anneal", budget=10_000)  # loads its loops
    taken = pl.place(problem, "pretrained", budget=TEST_EVALUATIONS, seed=seed).results["search_seconds"]
    return predicted(problem, "anneal", seconds=taken, seed=seed)


def perform(row, fold, seed, seconds, data, most_ops):
    """One run's lines of the CSV."""
    set_version, pairs = load_set(data)
    method = trained(row, fold, seed, seconds) if fold else row if row in FIXED else pkgutil.resolve_name(row)
    facts = [method.training["updates"] if fold else 0, set_version, pl.__version__, version("torch")]
    return [
        [
            *(row, fold, seed, seconds, entry["name"], entry["family"], entry["regime"], entry["ops"]),
            *(place(problem, method, seed), entry["best_seconds"], *facts),
        ]
        for entry, problem in pairs
        if entry["ops"] <= most_ops
    ]


def read_results(path):
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def add_results(path, lines):
    """All of a run's lines or none, whenever the process is killed."""
    earlier = [list(line.values()) for line in read_results(path)]
    with (draft := path.with_suffix(".draft")).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([COLUMNS.split(), *earlier, *lines])
    os.replace(draft, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, rows = parser.add_argument, [*FIXED, *TRAINED]
    add_data_option(parser)
    add("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help=f"some of: {'; '.join(rows)}")
    add(
        "--placer",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="add a placer of your own as a row",
    )
    add("--seconds", type=float, help="for each training run (default 25, or 0.2 with --quick)")
    add("--seeds", type=int, help="default 2, or 1 with --quick")
    add("--quick", action="store_true", help="only the smallest problems, to check that every step runs")
    add("--workers", type=int, help="default: one for each core")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    add("--report", action="store_true", help="run nothing, and report what is finished")
    add("--picture", type=Path, help="also draw the main rows")
    add("--out", type=Path, help="default: a folder under runs/")
    args = parser.parse_args()
    seconds, seeds = args.seconds or (0.2 if args.quick else 25), args.seeds or (1 if args.quick else 2)
    most_ops = 130 if args.quick else sys.maxsize
    path = (args.out or RUNS / "cross-family") / ("quick.csv" if args.quick else "results.csv")
    path.parent.mkdir(parents=True, exist_ok=True)

    runs = [
        (row, fold, seed, seconds if fold else 0)
        for seed in range(seeds)
        for row in [*args.placer, *args.rows]
        for fold in (FOLDS if row in TRAINED else [""])
    ]

    def key(line):
        return line["row"], line["trained_on"], int(line["seed"]), float(line["training_seconds"])

    finished = set(map(key, read_results(path)))
    missing, failures = [run for run in runs if not args.report and run not in finished], 0
    with Pool(args.workers, ray=args.ray) as pool:
        outcomes = pool.map(lambda run: perform(*run, args.data, most_ops), missing)
        for number, (run, outcome) in enumerate(zip(missing, outcomes, strict=True), 1):
            print(f"{number}/{len(missing)} {run} {outcome.error}", file=sys.stderr)
            failures += not outcome.ok
            add_results(path, outcome.value if outcome.ok else [])
    report([line for line in read_results(path) if key(line) in runs], args.picture)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    from benchmarks.cross_family import main as by_name  # so that each worker imports it and keeps its caches

    by_name()
