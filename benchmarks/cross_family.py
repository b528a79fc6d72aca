"""Train on two families of graphs, test on all four and on public graphs, and take the designs apart.

    python -m benchmarks.cross_family                        # runs what is missing, then reports
    python -m benchmarks.cross_family --placer my_module:my_placer
    python -m benchmarks.cross_family --quick --rows structure-aware sweep

All times are simulated. Each regime is one `run_matrix`, so a second start resumes.
"""

import argparse
import pkgutil
import statistics
from dataclasses import replace
from pathlib import Path

import placement as pl
from benchmarks.common import RUNS, add_data_option, predicted, print_table
from benchmarks.cross_family_problems import REGIMES, distribution, load_set
from placement.matrix.runs import MatrixResult

FOLDS = ("cnn+recommender", "transformer+recurrent")
TRAINING_OPS, TRAINING_PROBLEMS = (40, 150), 500
ROOM = 1.05  # trained on problems where one device is nearly the best, a policy learns never to split
MOST_OPS = 1500  # larger problems, and those with a memory limit, have a column of their own
MAIN, UPDATES, SECONDS = "structure-aware", 2000, 65  # those updates take it about so many seconds
# hsdag's and placeto's defaults chase the best plan of one graph. Over many graphs, both get these.
FOR_MANY_GRAPHS = {"baseline": "batch", "reheat": 1.0, "learning_rate": 4e-3}
PLACETO = FOR_MANY_GRAPHS | {"order": "ready"}  # the order of ops that structure-aware gets


def ours(**changes):
    return pl.Contender(MAIN, {"updates": UPDATES} | changes)


ROWS = {
    **{name: pl.Contender(name) for name in ("single", "heft-links", "sweep", "pretrained")},
    "anneal": pl.Contender("anneal", test_budget=None, test_seconds=0.1),
    MAIN: ours(),
    "untrained": ours(updates=1, learning_rate=1e-9),
    "no messages": ours(encoder="none", rounds=0),
    "no parsing": ours(grouper="none"),
    "no position": ours(encoder="message", features=["fractal"]),
    "no fractal": ours(features=["position"]),
    "path order": ours(order="path"),
    "placeto, equal time": pl.Contender("placeto", PLACETO | {"seconds": SECONDS}),
    "hsdag, equal time": pl.Contender("hsdag", FOR_MANY_GRAPHS | {"seconds": SECONDS}),
}
# These take hours, and run only when they are named.
LONG_ROWS = {
    f"placeto, {encoder}": pl.Contender("placeto", PLACETO | {"updates": UPDATES, "encoder": encoder})
    for encoder in ("pooled", "position", "dagnn", "message", "none")
}
PICTURED = ("single", "placeto, equal time", "heft-links", MAIN, "sweep", "anneal", "pretrained")


def training_problems(fold, regime, count):
    drawn = distribution(fold.split("+"), "train", TRAINING_OPS, regime, count)
    return [p for p in drawn if predicted(p, "single") > ROOM * predicted(p, "sweep", budget=4)]


def family_of(entry, problem):
    is_hard = entry["ops"] >= MOST_OPS or any(device.memory for device in problem.cluster.devices)
    return f"{entry['family']}/{'hard' if is_hard else entry['regime']}"


def run(regime, rows, args):
    """The runs' results, and the best known plans in the same form."""
    tests, best = {}, []
    for entry, problem in load_set(args.data)[1]:
        if entry["regime"] == regime and (entry["ops"] <= 130 or not args.quick):
            family = tests.setdefault(name := family_of(entry, problem), [])
            best.append(
                MatrixResult("best", "", 0, name, len(family), predicted_seconds=entry["best_seconds"])
            )
            family.append(problem)
    folds = FOLDS if any(row.is_trained for row in rows.values()) else ()
    training = {
        fold: training_problems(fold, regime, 12 if args.quick else TRAINING_PROBLEMS) for fold in folds
    }
    seeds, out = range(1 if args.quick else args.seeds), args.out / (regime + "-quick" * args.quick)
    return [
        *pl.run_matrix(rows, training, tests, out, seeds=seeds, workers=args.workers, ray=args.ray),
        *best,
    ]


def column_of(result):
    family, kind = result.tested_on.split("/")
    if family in result.trained_on.split("+"):
        return "Same families" if kind == "overlap" else None
    if kind == "overlap":
        return "Public" if family == "public" else "Overlap"
    return "In turns" if kind == "sequential" else "Large or limited"


def over(results, row, rival, *columns):
    sides = ([r for r in results if r.method == name] for name in (row, rival))
    own, theirs = next(sides), next(sides)
    theirs = [r for r in theirs if not r.trained_on or column_of(r) in columns]
    return pl.paired_ratio([r for r in own if column_of(r) in columns], theirs)


def report(results, rows):
    columns = "Overlap", "Public", "In turns", "Large or limited", "Same families"

    def cells(row):
        found = (over(results, row, "best", column) for column in columns)
        means = [f"{x.ratio:.3f}" + f", {x.failed} failed" * bool(x.failed) if x.ratio else "" for x in found]
        trained = [(r.updates, r.training_seconds) for r in results if r.method == row and r.updates]
        effort = (
            "{:,.0f} in {:.0f} s".format(*map(statistics.median, zip(*trained, strict=True)))
            if trained
            else ""
        )
        rival = over(results, row, MAIN, "Overlap", "Public")
        return f"`{row}`", effort, *means, rival if row != MAIN and rival.ratio else ""

    print("Simulated time over the best known, as a geometric mean.\n")
    print_table(("Row", "Updates", *columns, f"Over `{MAIN}`, overlap and public"), map(cells, rows))


def draw(results, path):
    from matplotlib.figure import Figure

    titles = {
        "Overlap": "Devices overlap: over the best known plan",
        "In turns": "Two devices take turns: over the optimum",
    }
    figure = Figure((9.5, 2.9), dpi=100, layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        extra = {row: 100 * (x - 1) for row in PICTURED if (x := over(results, row, "best", column).ratio)}
        colours = ["#1f6fb2" if row == MAIN else "#9aa3ad" for row in extra]
        axes.bar_label(axes.barh(list(extra), list(extra.values()), color=colours), fmt="%+.1f%%", padding=3)
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="extra simulated time, %")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, known = parser.add_argument, ROWS | LONG_ROWS
    add_data_option(parser)
    add("--rows", nargs="+", choices=known, default=ROWS, metavar="ROW", help=f"some of: {'; '.join(known)}")
    add("--placer", action="append", default=[], metavar="MODULE:NAME", help="add your own placer as a row")
    add("--regimes", nargs="+", choices=REGIMES, default=REGIMES)
    add("--seeds", type=int, default=3)
    add("--quick", action="store_true", help="two updates and the smallest problems, to check every step")
    add("--workers", type=int, help="run in this many processes")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    add("--picture", type=Path, help="also draw the main rows")
    add("--out", type=Path, default=RUNS / "cross-family")
    args = parser.parse_args()
    rows = {name: pl.Contender(pkgutil.resolve_name(name)) for name in args.placer}
    for name in args.rows:
        short = {"updates": 2, "seconds": None} if args.quick else {}
        rows[name] = row = known[name]
        if row.is_trained:
            rows[name] = replace(row, settings={**row.settings, **short, "processor": "cpu"})
    results = [result for regime in args.regimes for result in run(regime, rows, args)]
    report(results, rows)
    if args.picture:
        draw(results, args.picture)


if __name__ == "__main__":
    main()
