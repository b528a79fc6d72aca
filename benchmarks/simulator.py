"""Nanoseconds an op to score random placements in a batch, staging included."""

import argparse
import time
from dataclasses import replace

import numpy as np

import placement as pl
from benchmarks.common import add_data_option, cluster_file, data_file, print_table

GRAPHS = ("inception_v3", "nasnetamobile")
BATCHES, OPS_IN_BATCH = 15, 500_000


def problems(paths):
    cluster = pl.load_cluster(cluster_file("four-gpus"))
    tight = replace(cluster, devices=[replace(device, memory=1e9) for device in cluster.devices])
    for name, graph in zip(GRAPHS, map(pl.load_graph, paths), strict=True):
        yield name, pl.Problem(graph, cluster)
    yield f"{name}, memory that binds", pl.Problem(graph, tight)
    yield f"{name}, host copies", pl.Problem(graph, replace(cluster, transfers="host"))


def nanoseconds_per_op(problem, devices, threads):
    started = time.perf_counter()
    pl.evaluate(problem, devices, threads=threads)
    return (time.perf_counter() - started) / devices.size * 1e9


def row(name, problem):
    ops = len(problem.graph)
    devices = np.random.default_rng(0).integers(4, size=(OPS_IN_BATCH // ops, ops), dtype=np.int32)
    pl.evaluate(problem, devices)  # compiles
    turns = [[nanoseconds_per_op(problem, devices, threads) for threads in (1, 2)] for _ in range(BATCHES)]
    return name, *(f"{median:.0f}" for median in np.median(turns, axis=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    args = parser.parse_args()
    paths = [data_file(args.data, f"pipedream/{name}.txt") for name in GRAPHS]
    print_table(("Problem", "One core", "Two cores"), (row(*named) for named in problems(paths)))


if __name__ == "__main__":
    main()
