"""structure-aware against Placeto, within and across families, and Placeto's encoders against each other.

    python -m benchmarks.placeto --workers 2 --picture docs/placeto.png

All times are simulated. The graphs are small, since Placeto encodes the whole graph before every move.
"""

import json
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import placement as pl
from benchmarks import study
from benchmarks.common import predicted, print_table
from benchmarks.cross_family_problems import FAMILIES, distribution
from benchmarks.study import BEST, FOLDS, MAIN
from placement.matrix.jobs import CURVES

OPS, TRAINING_DRAWS, MOST_DRAWS = (20, 50), 800, 1500
TESTS, VALIDATIONS = 16, 6  # of each family
BEST_KNOWN_BUDGET = 50_000
UPDATES, SECONDS = 1000, 37  # those updates take structure-aware at most so many seconds
# placeto's defaults chase the best plan of one graph. Over many graphs it does better with these, and with
# the published random start. It gets the order of ops that structure-aware gets.
PLACETO = {"baseline": "batch", "reheat": 1.0, "learning_rate": 4e-3, "order": "ready", "start": "random"}
ENCODERS = ("pooled", "position", "message", "none", "dagnn")


def trained(method, updates=UPDATES, **changes):
    settings = {"updates": updates, "validate_every": updates // 10} | changes
    return pl.Contender(method, (PLACETO if method == "placeto" else {}) | settings)


# Each row, and the one that it is held against.
IN_BOTH_REGIMES = {
    **{name: (row, MAIN) for name, row in study.CLASSICAL.items()},
    MAIN: (trained(MAIN), None),
    "placeto": (trained("placeto"), MAIN),
    "placeto, equal time": (trained("placeto", seconds=SECONDS), MAIN),
}
ROWS = IN_BOTH_REGIMES | {
    **{f"{name}, half as long": (trained(name, UPDATES // 2), name) for name in (MAIN, "placeto")},
    # The default head pools attributes by device itself. The published one knows only what its encoder says.
    **{
        f"replay, {name}": (trained("placeto", head="replay", passes=1, encoder=name), "replay, pooled")
        for name in ENCODERS
    },
}
COLUMNS = {
    "Within": ("overlap", True),
    "Across": ("overlap", False),
    "In turns, within": ("sequential", True),
    "In turns, across": ("sequential", False),
}


def held_out(family, split, regime, count):
    """(problem, best known seconds) where one device and HEFT both leave room, and no memory limit binds."""
    found = []
    for problem in distribution(family, split, OPS, regime, MOST_DRAWS):
        if len(found) == count:
            break
        if any(device.memory for device in problem.cluster.devices):
            continue
        enough = min(predicted(problem, "single"), predicted(problem, "heft-links")) / study.ROOM
        # Most have no room, and a short search shows it.
        if enough < np.inf and predicted(problem, "auto", budget=BEST_KNOWN_BUDGET // 25) < enough:
            found.append((problem, predicted(problem, "auto", budget=BEST_KNOWN_BUDGET)))
    return found


def run(regime, rows, args):
    """The results with the best known plans among them, and each fold's best validation score."""
    draws, tested, validated = (12, 1, 1) if args.quick else (TRAINING_DRAWS, TESTS, VALIDATIONS)
    tests = {f"{family}/{regime}": held_out(family, "test", regime, tested) for family in FAMILIES}
    best = [study.best_result(name, i, x[1]) for name, found in tests.items() for i, x in enumerate(found)]
    training = {fold: study.with_room(fold, "train", OPS, regime, draws) for fold in FOLDS}
    valid = {
        fold: [x for f in fold.split("+") for x in held_out(f, "valid", regime, validated)] for fold in FOLDS
    }
    floors = {
        fold: geometric_mean(s / predicted(p, "single") for p, s in found) for fold, found in valid.items()
    }
    tests, valid = ({name: [p for p, _ in found] for name, found in part.items()} for part in (tests, valid))
    return [*study.run_rows(rows, regime, training, tests, args, valid), *best], floors


def over(results, row, rival, column):
    regime, is_within = COLUMNS[column]

    def is_wanted(result):
        family, kind = result.tested_on.split("/")
        return kind == regime and (
            not result.trained_on or (family in result.trained_on.split("+")) == is_within
        )

    return study.over(results, row, rival, is_wanted)


def report(results, rows):
    def means(row):
        return (
            f"`{row}`",
            study.effort(results, row),
            *(study.mean_text(over(results, row, BEST, x)) for x in COLUMNS),
        )

    def paired(row):
        ratios = (over(results, row, ROWS[row][1], column) for column in COLUMNS)
        return f"`{row}`", f"`{ROWS[row][1]}`", *(x if x.ratio else "" for x in ratios)

    print("Simulated time over the best known, as a geometric mean.\n")
    print_table(("Row", "Updates", *COLUMNS), map(means, rows))
    print("\nPaired, with 95% intervals.\n")
    print_table(("Row", "Over", *COLUMNS), (paired(row) for row in rows if ROWS[row][1] not in (None, row)))


def curves(results, row, floors):
    """(runs, 3, points): updates, seconds, and percent above the best known on the validation problems."""
    runs = {r.folder: r.trained_on for r in results if r.method == row and r.tested_on.endswith("overlap")}
    found = []
    for folder, fold in runs.items():
        lines = map(json.loads, Path(folder, CURVES).read_text(encoding="utf-8").splitlines())
        found.append(
            [
                (x["update"], x["training_seconds"], 100 * (x["validation_over_unsplit"] / floors[fold] - 1))
                for x in lines
                if "validation_over_unsplit" in x
            ]
        )
    return np.array(found).swapaxes(1, 2)


def draw(results, floors, path):
    from matplotlib.figure import Figure

    both = {name: name for name in (MAIN, "placeto")}
    panels = [
        ("At equal updates", 0, both),
        ("At equal time", 1, both),
        ("Encoders under Placeto's published head", 0, {f"replay, {name}": name for name in ENCODERS}),
    ]
    figure = Figure((11, 3.2), dpi=100, layout="constrained")
    for axes, (title, axis, labels) in zip(figure.subplots(1, 3), panels, strict=True):
        for row in filter({r.method for r in results}.__contains__, labels):
            runs = curves(results, row, floors)
            x, mean = runs[:, axis].mean(axis=0), runs[:, 2].mean(axis=0)
            axes.plot(x, mean, label=labels[row])
            axes.fill_between(x, runs[:, 2].min(axis=0), runs[:, 2].max(axis=0), alpha=0.1)
        axes.set_title(title, fontsize=10)
        axes.set(xlabel=("updates", "seconds of training")[axis], xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=9, ncols=2)
    figure.supylabel("simulated time above the best known, %", fontsize=9)
    figure.savefig(path)


def main():
    parser = study.new_parser(__doc__, ROWS, "placeto")
    parser.add_argument("--picture", type=Path, help="also draw the learning curves where devices overlap")
    args = parser.parse_args()
    results, floors = [], {}
    for regime in args.regimes:
        if rows := {x: ROWS[x][0] for x in args.rows if regime == "overlap" or x in IN_BOTH_REGIMES}:
            found, floors[regime] = run(regime, rows, args)
            results += found
    report(results, args.rows)
    if args.picture and "overlap" in floors:
        draw(results, floors["overlap"], args.picture)


if __name__ == "__main__":
    main()
