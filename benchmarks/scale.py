"""Large generated graphs on eight devices: `auto` against HEFT, and how each step grows with size."""

import argparse
import gc
import resource
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import placement as pl
from benchmarks.common import print_table
from placement.envs.workers import Pool
from placement.graphs.coarsening import coarsen
from placement.graphs.features import structural_features

CLUSTER = pl.Cluster([pl.Device(f"gpu{i}") for i in range(8)], pl.Link(bandwidth=7.6e9, latency=25e-6))
SMALL, LARGE = 5_000, 50_000


def place(kind, ops):
    """Runs in a new process, so that its peak memory is this job's. Generating the graph is timed too."""
    started = time.perf_counter()
    problem = pl.Problem(pl.load_graph(f"family:{kind}/test/0/{ops}"), CLUSTER)
    found = pl.place(problem).results["predicted_seconds"]
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    heft = pl.place(problem, "heft").results["predicted_seconds"]
    return kind, f"{len(problem.graph):,}", f"{found / heft:.3f}", f"{seconds:.0f} s", f"{peak / 1e9:.2f} GB"


def write_profile(graph, path):
    g = graph.arrays
    sized = zip(graph.ops, g.op_output_bytes, g.op_weight_bytes, strict=True)
    layers = [
        f"node{i} -- {op.type}() -- forward_compute_time={op.seconds * 1e3}, backward_compute_time=0, "
        f"activation_size={made}, parameter_size={weights}"
        for i, (op, made, weights) in enumerate(sized)
    ]
    path.write_text("\n".join(layers + [f"\tnode{a} -- node{b}" for a, b in g.edges.T]))


def steps(kind, ops, folder):
    path = Path(folder, f"{ops}.txt")
    write_profile(pl.load_graph(f"family:{kind}/test/0/{ops}"), path)
    problem = pl.Problem(pl.load_graph(path), CLUSTER)
    # Cut at almost every op at both sizes: time follows the number of stages, which a placer's plans vary.
    plan = pl.plan_from(problem, np.random.default_rng(0).integers(len(CLUSTER), size=len(problem.graph)))
    return {
        "import": lambda: pl.load_graph(path).arrays,
        "features": lambda: structural_features(coarsen(problem.graph, "none")),
        "simulation": lambda: pl.simulate(problem, plan),
    }


def seconds_of(step):
    gc.collect()
    started = time.process_time()
    step()
    return time.process_time() - started


def bytes_of(step):
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(kind):
    with tempfile.TemporaryDirectory() as folder:
        small, large = steps(kind, SMALL, folder), steps(kind, LARGE, folder)
        for name in small:
            small[name]()
            times = np.array([(seconds_of(small[name]), seconds_of(large[name])) for _ in range(5)])
            ratio = statistics.median(times[:, 1] / times[:, 0])
            memory = bytes_of(large[name]) / bytes_of(small[name])
            yield kind, name, f"{np.median(times[:, 1]):.3f} s", f"{ratio:.1f}x", f"{memory:.1f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("place", "growth"))
    parser.add_argument("--kinds", nargs="+", default=["cells", "moe", "nmt"])
    parser.add_argument("--ops", nargs="+", type=int, default=[50_000, 500_000])
    args = parser.parse_args()
    if args.part == "growth":
        header = (
            "Graph",
            "Step",
            f"CPU time at {LARGE:,} ops",
            f"Time against {SMALL:,}",
            "Memory against it",
        )
        print_table(header, (row for kind in args.kinds for row in growth(kind)))
        return
    with Pool(1) as pool:
        rows = (pool.run(place, kind, ops, fresh=True).unwrap() for ops in args.ops for kind in args.kinds)
        print_table(("Graph", "Ops", "`auto` over HEFT, simulated", "Time", "Peak memory"), rows)


if __name__ == "__main__":
    main()
