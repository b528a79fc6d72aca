"""`auto` on the public graphs against the best figures known, in simulated ms, as the median of seeds."""

import argparse
import statistics

import placement as pl
from benchmarks.common import add_data_option, cluster_file, data_file, print_table

# (graph, cluster or objective): ms. Latencies are from a one-thread annealer; periods are the optimum of
# the dynamic program of Tarnawski et al.
BEST_KNOWN = {
    ("inception_v3", "four-gpus"): 222.8,
    ("inception_v3", "mixed"): 229.0,
    ("nasnetamobile", "four-gpus"): 129.3,
    ("nasnetamobile", "mixed"): 171.6,
    ("bert_l-3", "latency"): 408.48,
    ("bert_l-12", "latency"): 729.57,
    ("bert24", "latency"): 100.22,
    ("gnmt", "latency"): 225.65,
    ("inceptionv3", "latency"): 1210.53,
    ("bert_l-3", "throughput"): 27.92,
    ("bert24", "throughput"): 17.79,
    ("resnet50", "throughput"): 33.78,
}


def load(data, name, setting):
    if setting in ("latency", "throughput"):
        path = data_file(data, f"dnn-partitioning/{setting}/{name}_inference.json")
        return pl.Problem(pl.load_graph(path), objective=setting)
    graph = pl.load_graph(data_file(data, f"pipedream/{name}.txt"))
    return pl.Problem(graph, pl.load_cluster(cluster_file(setting)))


def row(args, name, setting):
    problem, known = load(args.data, name, setting), BEST_KNOWN[name, setting]
    runs = [pl.place(problem, seconds=args.seconds, seed=seed).results for seed in range(args.seeds)]
    found = sorted(run["predicted_seconds"] * 1e3 for run in runs)
    others = [pl.place(problem, method).results["predicted_seconds"] for method in ("single", "heft")]
    return (
        f"{name}, {setting}",
        *(f"{seconds * 1e3:.1f}" for seconds in (*others, runs[0]["lower_bound_seconds"])),
        known,
        f"**{statistics.median(found):.2f}** ({found[0]:.2f} to {found[-1]:.2f})",
        f"{statistics.median(found) / known - 1:+.1%}",
        f"{statistics.median(run['search_seconds'] for run in runs):.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="rows whose graph or setting is one of these"
    )
    args = parser.parse_args()
    chosen = [key for key in BEST_KNOWN if not args.only or set(key) & set(args.only)]
    header = (
        "Problem",
        "One device",
        "HEFT",
        "Lower bound",
        "Best known",
        "`auto`",
        "Against best known",
        "Search, s",
    )
    print_table(header, (row(args, *key) for key in chosen))


if __name__ == "__main__":
    main()
