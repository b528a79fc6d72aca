"""Placers against the proved optimum on small random task graphs, with transfers as plain delays.

They have two to four processors, and edges 0.1 to 5 times as long as tasks.
"""

import argparse
from itertools import combinations

import numpy as np

import placement as pl
from benchmarks.common import predicted, print_table
from placement.graphs.graph import Op, Tensor

METHODS = ("heft", "cpop", "etf", "sweep", "auto")
PROVED = 1e-5  # the solver rounds times down to its ticks


def random_problem(seed, tasks):
    """Two to four processors. A task's time on each differs from its mean by up to `spread`."""
    rng = np.random.default_rng(seed)
    devices, density = rng.integers(2, 5), rng.uniform(0.15, 0.5)
    ratio, spread = rng.choice([0.1, 0.5, 1, 2, 5]), rng.choice([0, 0.25, 0.5])
    edges = [edge for edge in combinations(range(tasks), 2) if rng.random() < density]
    tensors = [Tensor(str(edge), 0, copy_seconds=ratio * rng.uniform(0, 2)) for edge in edges]
    ops = [
        Op(str(task), "Task", *(tuple(str(edge) for edge in edges if edge[end] == task) for end in (1, 0)))
        for task in range(tasks)
    ]
    seconds = rng.uniform(0, 2, (tasks, 1)) * rng.uniform(1 - spread, 1 + spread, (tasks, devices))
    cluster = pl.Cluster([pl.Device(f"P{i}") for i in range(devices)], transfers="delays")
    return pl.Problem(pl.Graph(ops, tensors), cluster, costs=seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=60)
    parser.add_argument("--tasks", type=int, default=10)
    args = parser.parse_args()
    excess, proved = [], 0
    for seed in range(args.graphs):
        problem = random_problem(seed, args.tasks)
        exact = pl.place(problem, "exact").results
        proved += exact["gap"] < PROVED
        # Where the proof did not end, its bound stands for the optimum. That counts against a placer.
        excess.append([predicted(problem, method) / exact["lower_bound_seconds"] - 1 for method in METHODS])
    print(f"The optimum is proved for {proved} of {args.graphs} graphs.\n")
    print_table(
        ("Method", "Mean above it", "Worst", "Optimal"),
        (
            (f"`{method}`", f"{own.mean():.2%}", f"{own.max():.1%}", (own < PROVED).sum())
            for method, own in zip(METHODS, np.transpose(excess), strict=True)
        ),
    )


if __name__ == "__main__":
    main()
