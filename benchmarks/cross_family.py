"""Train on two families of graphs, test on all four and on public graphs, and take structure-aware apart.

    python -m benchmarks.cross_family                        # runs what is missing, then reports
    python -m benchmarks.cross_family --placer my_module:my_placer
    python -m benchmarks.cross_family --quick --rows structure-aware sweep

All times are simulated.
"""

import pkgutil

import placement as pl
from benchmarks import study
from benchmarks.common import add_data_option, print_table
from benchmarks.cross_family_problems import load_set
from benchmarks.study import BEST, FOLDS, MAIN

TRAINING_OPS, TRAINING_PROBLEMS = (40, 150), 500
MOST_OPS = 1500  # larger problems, and those with a memory limit, have a column of their own
UPDATES = 2000


def ours(**changes):
    return pl.Contender(MAIN, {"updates": UPDATES} | changes)


ROWS = {
    **study.CLASSICAL,
    "pretrained": pl.Contender("pretrained"),
    MAIN: ours(),
    "untrained": ours(updates=1, learning_rate=1e-9),
    "no messages": ours(encoder="none", rounds=0),
    "no parsing": ours(grouper="none"),
    "no position": ours(encoder="message", features=["fractal"]),
    "no fractal": ours(features=["position"]),
    "path order": ours(order="path"),
}


def family_of(entry, problem):
    is_hard = entry["ops"] >= MOST_OPS or any(device.memory for device in problem.cluster.devices)
    return f"{entry['family']}/{'hard' if is_hard else entry['regime']}"


def run(regime, rows, args):
    """The runs' results, and the best known plans in the same form."""
    tests, best = {}, []
    for entry, problem in load_set(args.data)[1]:
        if entry["regime"] == regime and (entry["ops"] <= 130 or not args.quick):
            family = tests.setdefault(name := family_of(entry, problem), [])
            best.append(study.best_result(name, len(family), entry["best_seconds"]))
            family.append(problem)
    folds, count = (
        FOLDS if any(x.is_trained for x in rows.values()) else (),
        12 if args.quick else TRAINING_PROBLEMS,
    )
    training = {fold: study.with_room(fold, "train", TRAINING_OPS, regime, count) for fold in folds}
    return [*study.run_rows(rows, regime, training, tests, args), *best]


def column_of(result):
    family, kind = result.tested_on.split("/")
    if family in result.trained_on.split("+"):
        return "Same families" if kind == "overlap" else None
    if kind == "overlap":
        return "Public" if family == "public" else "Overlap"
    return "In turns" if kind == "sequential" else "Large or limited"


def report(results, rows):
    columns = "Overlap", "Public", "In turns", "Large or limited", "Same families"

    def over(row, rival, *wanted):
        return study.over(results, row, rival, lambda result: column_of(result) in wanted)

    def cells(row):
        means, rival = (
            (study.mean_text(over(row, BEST, x)) for x in columns),
            over(row, MAIN, "Overlap", "Public"),
        )
        return f"`{row}`", study.effort(results, row), *means, rival if row != MAIN and rival.ratio else ""

    print("Simulated time over the best known, as a geometric mean.\n")
    print_table(("Row", "Updates", *columns, f"Over `{MAIN}`, overlap and public"), map(cells, rows))


def main():
    parser = study.new_parser(__doc__, ROWS, "cross-family")
    add_data_option(parser)
    parser.add_argument(
        "--placer", action="append", default=[], metavar="MODULE:NAME", help="add your own as a row"
    )
    args = parser.parse_args()
    rows = {name: pl.Contender(pkgutil.resolve_name(name)) for name in args.placer}
    rows |= {name: ROWS[name] for name in args.rows}
    report([result for regime in args.regimes for result in run(regime, rows, args)], rows)


if __name__ == "__main__":
    main()
