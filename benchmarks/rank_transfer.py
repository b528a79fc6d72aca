"""Ranking programs that the ranker never saw, on the timings of `placement rank generate`.

Each seed holds out a different third of the programs, so every program is scored once.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

import placement as pl
from benchmarks.common import RUNS, print_table
from benchmarks.rank_common import SEEDS, keep, mean_and_range

STEPS = 1000
MODELS = {"default": {}, "MLP, late join": {"model": "mlp", "join": "late"}}


def changes_from_default(graph):
    """A rule that needs no training: the more that differs from the default, the slower."""
    changed = graph.configs != graph.configs[0]
    scores = (changed.any(2) if graph.kind == "layout" else changed).sum(1)
    return {
        "kendall_tau": kendalltau(scores, graph.runtimes).statistic,
        "top_1_error": graph.runtimes[scores.argmin()] / graph.runtimes.min() - 1,
    }


def unseen(graphs, seed, settings):
    held = graphs[seed :: len(SEEDS)]
    if settings is None:
        return [changes_from_default(graph) for graph in held]
    ranker = pl.train_ranker(
        [graph for graph in graphs if graph not in held], seed=seed, steps=STEPS, **settings
    )
    return pl.evaluate_ranker(held, ranker)["graphs"]


def rows(folder):
    for kind in ("layout", "tile"):
        graphs = [
            pl.load_configs(path) for path in sorted((folder / kind).rglob("*.npz"), key=lambda p: p.name)
        ]
        for name, settings in {**MODELS, "fewest changes (no training)": None}.items():
            folds = [unseen(graphs, seed, settings) for seed in SEEDS]
            keep(f"transfer-{kind}-{name.split()[0].strip(',')}", folds)
            scored = [row for fold in folds for row in fold]
            yield (
                kind,
                name,
                mean_and_range([np.mean([row["kendall_tau"] for row in fold]) for fold in folds], 2),
                f"{sum(row['kendall_tau'] > 0 for row in scored)} of {len(scored)}",
                f"{np.mean([row['top_1_error'] for row in scored]):.1%}",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timings", type=Path, default=RUNS / "ranking-data", help="generated if absent")
    folder = parser.parse_args().timings
    if not folder.exists():
        words = ["placement", "rank", "generate", "-o", str(folder)]
        subprocess.run([sys.executable, "-m", *words], stdout=sys.stderr, check=True)
    print_table(
        ["Collection", "Ranker", "Kendall tau", "Programs with tau above 0", "Top-1 error"], rows(folder)
    )
