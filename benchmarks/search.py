"""`auto` on the public graphs against the best figures known, in simulated ms, as the median of seeds."""

import argparse
import statistics

import placement as pl
from benchmarks.common import add_data_option, predicted, print_table, public_problem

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


def search(problem, seconds, seeds):
    """Each seed's ms and seconds of search."""
    runs = [pl.place(problem, seconds=seconds, seed=seed).results for seed in range(seeds)]
    return [(run["predicted_seconds"] * 1e3, run["search_seconds"]) for run in runs]


def row(args, name, setting):
    problem, known = public_problem(args.data, name, setting), BEST_KNOWN[name, setting]
    floors = [predicted(problem, method) * 1e3 for method in ("single", "heft")]
    found, seconds = zip(*search(problem, args.seconds, args.seeds), strict=True)
    median = statistics.median(found)
    return [
        f"{name}, {setting}",
        *(f"{ms:.1f}" for ms in floors),
        known,
        f"**{median:.2f}** ({min(found):.2f} to {max(found):.2f})",
        f"{statistics.median(seconds):.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="rows whose graph or setting is one of these"
    )
    args = parser.parse_args()
    chosen = [key for key in BEST_KNOWN if not args.only or set(key) & set(args.only)]
    header = ["Problem", "One device", "HEFT", "Best known", "`auto`", "Search, s"]
    print_table(header, (row(args, *key) for key in chosen))


if __name__ == "__main__":
    main()
