"""The simulator against its own kernel run uncompiled, and a batch on all cores against one."""

import argparse
import statistics
import time

import numpy as np

import placement as pl
from benchmarks.common import add_data_option, cluster_file, data_file, print_table
from placement.envs.workers import Pool

ROUNDS = 15
OPS_IN_BATCH, OPS_IN_UNCOMPILED_BATCH = 2_000_000, 10_000


def nanoseconds_per_op(problem, devices, threads):
    started = time.perf_counter()
    pl.evaluate(problem, devices, threads=threads)
    return (time.perf_counter() - started) / devices.size * 1e9


def rows(data, uncompiled):
    for name in ("inception_v3", "nasnetamobile"):
        graph = pl.load_graph(data_file(data, f"pipedream/{name}.txt"))
        problem = pl.Problem(graph, pl.load_cluster(cluster_file("four-gpus")))
        devices = np.random.default_rng(0).integers(
            4, size=(OPS_IN_BATCH // len(graph), len(graph)), dtype=np.int32
        )
        few = devices[: OPS_IN_UNCOMPILED_BATCH // len(graph)]
        pl.evaluate(problem, devices)
        timings = [
            (
                uncompiled.run(nanoseconds_per_op, problem, few, 1).unwrap(),
                nanoseconds_per_op(problem, devices, 1),
                nanoseconds_per_op(problem, devices, 2),
            )
            for _ in range(ROUNDS)
        ]
        plain, one, two = map(statistics.median, zip(*timings, strict=True))
        yield name, f"{plain:,.0f}", f"{one:.1f}", f"{two:.1f}", f"{plain / one:.0f}x", f"{one / two:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    args = parser.parse_args()
    header = ("Graph", "Uncompiled, ns/op", "One core", "Two cores", "Compiled gain", "Two-core gain")
    with Pool(1, env={"NUMBA_DISABLE_JIT": "1"}) as uncompiled:
        print_table(header, rows(args.data, uncompiled))


if __name__ == "__main__":
    main()
