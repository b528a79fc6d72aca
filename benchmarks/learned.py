"""The learned methods, each trained on one PipeDream graph with four-gpus.toml for a fixed time.

    python -m benchmarks.learned --seconds 10 --methods hsdag anneal

Latencies are simulated. Run it on an idle machine.
"""

import argparse
from statistics import median

import placement as pl
from benchmarks.common import add_data_option, print_table, public_problem

METHODS = (
    "single",
    "heft",
    "structure-aware",
    "hsdag",
    "placeto",
    "hsdag-paper",
    "placeto-paper",
    "rnn",
    "anneal",
)


def row(args, graph, method):
    problem = public_problem(args.data, graph, "four-gpus")
    limit = {"budget": args.budget} if args.budget else {"seconds": args.seconds}
    results = [pl.place(problem, method, seed=seed, **limit).results for seed in range(args.seeds)]
    times, evaluations = (
        [r["predicted_seconds"] * 1e3 for r in results],
        median(r["evaluations"] for r in results),
    )
    return (
        graph,
        method,
        f"{median(times):.1f}",
        ", ".join(f"{time:.1f}" for time in times),
        f"{evaluations:,.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_data_option(parser)
    parser.add_argument("--graphs", nargs="+", default=["inception_v3", "nasnetamobile"])
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--budget", type=int, help="evaluations, in place of the time")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    header = ("Graph", "Method", "Median, simulated ms", "By seed", "Evaluations")
    print_table(header, (row(args, graph, method) for graph in args.graphs for method in args.methods))


if __name__ == "__main__":
    main()
