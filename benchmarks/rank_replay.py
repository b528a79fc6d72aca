"""A search replayed over each layout file's recorded timings: guided by the ranker, and at random."""

import argparse
import math

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

import placement as pl
from benchmarks.common import RUNS, add_data_option, data_file, print_table
from benchmarks.rank_common import LAYOUT_FILES, keep

FIRST_RANDOM = 8
PLOTTED = 60  # timings
RANDOM_SEARCHES = 1000


def guided_search(graph, goal, seed):
    """The runtimes in the order timed. It goes on until it has reached the goal and filled the plot."""
    timed = np.random.default_rng(seed).permutation(len(graph))[:FIRST_RANDOM]
    while len(timed) < PLOTTED or graph.runtimes[timed].min() > goal:
        scores = pl.train_ranker(graph.take(timed), model="table", seed=seed).score(graph)
        scores[timed] = np.inf
        timed = np.append(timed, np.argsort(scores, kind="stable")[: max(4, len(timed) // 6)])
    return graph.runtimes[timed]


def plot(axes, name, graph, goal, guided):
    random = np.random.default_rng(0)
    blind = [random.choice(graph.runtimes, PLOTTED, replace=False) for _ in range(RANDOM_SEARCHES)]
    best, spent = graph.runtimes.min(), np.arange(1, PLOTTED + 1)
    for label, searches in (("guided", guided), ("random", blind)):
        found = np.minimum.accumulate([search[:PLOTTED] for search in searches], axis=1)
        low, middle, high = np.percentile(1e6 * (found / best - 1), [25, 50, 75], axis=0)
        axes.step(spent, middle, where="post", label=label)
        axes.fill_between(spent, low, high, step="post", alpha=0.2)
    axes.axhline(1e6 * (goal / best - 1), color="grey", linestyle=":", label="fastest 1%")
    axes.set_yscale("symlog", linthresh=1)
    axes.set(title=name, xlabel="timings spent")
    axes.set_ylim(bottom=max(0, axes.get_ylim()[0]))


def rows(files, searches, figure):
    for axes, (name, path) in zip(figure.subplots(1, len(files)), files.items(), strict=True):
        graph = pl.load_configs(path).distinct()
        goal = np.sort(graph.runtimes)[math.ceil(len(graph) / 100) - 1]
        guided = [guided_search(graph, goal, seed) for seed in range(searches)]
        keep(f"replay-{name}", {"goal": goal, "searches": [search.tolist() for search in guided]})
        plot(axes, name, graph, goal, guided)
        needed = [1 + int(np.argmax(search <= goal)) for search in guided]
        at_random = (len(graph) + 1) / ((graph.runtimes <= goal).sum() + 1)  # exact, without replacement
        mean = f"{np.mean(needed):.0f} ± {np.std(needed, ddof=1) / math.sqrt(searches):.0f}"
        yield (
            name,
            mean,
            f"{min(needed)} to {max(needed)}",
            f"{at_random:.0f}",
            f"{np.mean(needed) / at_random:.2f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--searches", type=int, default=12, help="for each file, each with its own seed")
    parser.add_argument("--plot", default=RUNS / "rank" / "replay.svg")
    args = parser.parse_args()
    files = {name: data_file(args.data, path) for name, path in LAYOUT_FILES.items()}
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    header = ["File", "Guided: mean timings", "Range", "Random: expected timings", "Ratio"]
    print_table(header, rows(files, args.searches, figure))
    figure.axes[0].set_ylabel("best found, ppm over the fastest")
    figure.axes[0].legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "replay"}):
        figure.savefig(args.plot, metadata={"Date": None})
