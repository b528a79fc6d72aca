"""One setting of the graph network changed at a time, inside unet3d (2,774 nodes), with 30% held out."""

import argparse
import statistics
import time

import placement as pl
from benchmarks.common import add_data_option, data_file, print_table
from benchmarks.rank_common import LAYOUT_FILES, SEEDS, keep, mean_and_range

# Small, so that the whole table takes minutes. GraphSAGE sees every node, so segments matter to it.
BASE = {"model": "sage", "steps": 200, "batch": 16, "width": 16, "learning_rate": 0.01}
CHANGES = {
    "GraphSAGE, early join, hinge, segments of 1,000": {},
    "Late join": {"join": "late"},
    "ListMLE": {"loss": "listmle"},
    "MSE": {"loss": "mse"},
    "Segments of 100": {"segment_size": 100},
    "Segments of 500": {"segment_size": 500},
    "Whole graph": {"segment_size": None},
    "METIS segments": {"partition": "metis"},
    "Other segments fresh": {"other_segments": "fresh"},
    "MLP": {"model": "mlp"},
    "Residual GCN": {"model": "gcn"},
    "Pruned": {"model": "pruned"},
    "Pruned, with attention": {"model": "pruned", "attention": True},
}


def rows(graph):
    results = {}
    pl.train_ranker(graph, **BASE | {"steps": 1})  # so that no row pays for imports
    for name, change in CHANGES.items():
        started = time.process_time()
        runs = [pl.evaluate_ranker(graph, holdout=0.3, seed=seed, **BASE | change) for seed in SEEDS]
        seconds = (time.process_time() - started) / len(SEEDS)
        results[name] = runs
        keep("ablation", results)
        accuracy = statistics.mean(run["ordered_pair_accuracy"] for run in runs)
        yield (
            name,
            mean_and_range([run["kendall_tau"] for run in runs]),
            f"{accuracy:.3f}",
            f"{seconds:.0f} s",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    graph = pl.load_configs(data_file(parser.parse_args().data, LAYOUT_FILES["unet3d"]))
    print_table(["Setting", "Kendall tau", "Pair accuracy", "CPU time"], rows(graph))
