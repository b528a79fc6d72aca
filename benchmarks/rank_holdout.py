"""`placement rank evaluate --holdout 0.3` on each labelled layout file, against ridge regression."""

import argparse
import json
import os
import subprocess
import sys

from benchmarks.common import add_data_option, data_file, print_table
from benchmarks.rank_common import LAYOUT_FILES, SEEDS, keep, mean_and_range


def evaluate(path, seed):
    """With the CPU seconds of the whole command, which a busy machine changes little."""
    words = ["placement", "rank", "evaluate", "--holdout", "0.3", str(path), "--seed", str(seed), "--json"]
    before = os.times()
    output = subprocess.run([sys.executable, "-m", *words], stdout=subprocess.PIPE, check=True).stdout
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return {**json.loads(output), "cpu_seconds": seconds}


def rows(files):
    for name, path in files.items():
        runs = [evaluate(path, seed) for seed in SEEDS]
        keep(f"holdout-{name}", runs)
        yield (
            name,
            mean_and_range([run["kendall_tau"] for run in runs]),
            mean_and_range([run["ridge_kendall_tau"] for run in runs]),
            f"{sum(run['kendall_tau'] > run['ridge_kendall_tau'] for run in runs)} of {len(runs)}",
            f"{max(run['cpu_seconds'] for run in runs):.0f} s",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    args = parser.parse_args()
    files = {name: data_file(args.data, path) for name, path in LAYOUT_FILES.items()}
    print_table(["File", "Ranker's tau", "Ridge's tau", "Splits won", "Most CPU time"], rows(files))
