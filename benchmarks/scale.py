"""`auto` on large generated graphs and eight devices. Time and memory include generating the graph."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import placement as pl
from benchmarks.common import print_table


def place(kind, ops):
    """Runs in a new process, so that its peak memory is this job's."""
    devices = [pl.Device(f"gpu{i}") for i in range(8)]
    cluster = pl.Cluster(devices, pl.Link(bandwidth=7.6e9, latency=25e-6))
    started, cpu_started = time.perf_counter(), time.process_time()
    problem = pl.Problem(pl.load_graph(f"family:{kind}/test/0/{ops}"), cluster)
    found = pl.place(problem).results["predicted_seconds"]
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    ratio = found / pl.place(problem, "heft").results["predicted_seconds"]
    return (
        f"{len(problem.graph):,}",
        f"{ratio:.4f}",
        f"{seconds:.0f}",
        f"{cpu_seconds:.0f}",
        f"{peak / 1e9:.2f}",
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Run it once on a small size first, to compile."
    )
    parser.add_argument("--kinds", nargs="+", default=["cells", "nmt"])
    parser.add_argument("--ops", nargs="+", type=int, default=[50_000, 500_000])
    args = parser.parse_args()
    header = "Graph", "Ops", "Over HEFT, simulated", "Time, s", "CPU, s", "Peak GB"
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rows = ((kind, *pool.submit(place, kind, ops).result()) for ops in args.ops for kind in args.kinds)
        print_table(header, rows)


if __name__ == "__main__":
    main()
