"""One setting of the graph network changed at a time, inside unet3d (2,774 nodes), with 30% held out."""

import argparse
import statistics
import time

import placement as pl
from benchmarks.common import add_data_option, data_file, print_table
from benchmarks.rank_common import LAYOUT_FILES, SEEDS, keep, mean_and_range

# Each part is a base and its changes. Pruning leaves too few nodes to cut, so segments are compared on
# GraphSAGE over all nodes, which is slow and so is trained briefly.
PARTS = {
    "pruned": (
        {"model": "pruned", "steps": 600},
        {
            "Early join, hinge": {},
            "Late join": {"join": "late"},
            "ListMLE": {"loss": "listmle"},
            "MSE": {"loss": "mse"},
        },
    ),
    "sage": (
        {"model": "sage", "steps": 200, "batch": 16, "width": 16, "learning_rate": 0.01},
        {
            "Segments of 100": {"segment_size": 100},
            "Segments of 500": {"segment_size": 500},
            "Segments of 1,000": {"segment_size": 1000},
            "Whole graph": {"segment_size": None},
        },
    ),
}


def rows(graph, parts, steps):
    pl.train_ranker(graph, model="pruned", steps=1)  # so that no row pays for imports
    for part in parts:
        base, changes = PARTS[part]
        base, results = base | {"steps": steps or base["steps"]}, {}
        for name, change in changes.items():
            started = time.process_time()
            runs = [pl.evaluate_ranker(graph, holdout=0.3, seed=seed, **base | change) for seed in SEEDS]
            seconds = (time.process_time() - started) / len(SEEDS)
            results[name] = runs
            keep(f"ablation-{part}", results)
            tau = mean_and_range([run["kendall_tau"] for run in runs])
            accuracy = statistics.mean(run["ordered_pair_accuracy"] for run in runs)
            yield part, base["steps"], name, tau, f"{accuracy:.3f}", f"{seconds:.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--steps", type=int, help="in place of each part's own")
    args = parser.parse_args()
    graph = pl.load_configs(data_file(args.data, LAYOUT_FILES["unet3d"]))
    header = ["Model", "Steps", "Setting", "Kendall tau", "Pair accuracy", "CPU time"]
    print_table(header, rows(graph, args.parts, args.steps))
