"""The learned methods, each trained on one PipeDream graph with four-gpus.toml for a fixed time.

    python -m benchmarks.learned --seconds 20 --methods hsdag placeto anneal

Times are simulated. Run it on an idle machine; each worker needs a core.
"""

import argparse
from statistics import median

import placement as pl
from benchmarks.common import add_data_option, cluster_file, data_file, print_table
from placement.envs.workers import Pool

METHODS = ("single", "heft", "hsdag", "placeto", "hsdag-paper", "placeto-paper", "rnn", "anneal")


def search(path: str, method: str, seed: int, seconds: float, budget: int | None) -> dict:
    problem = pl.Problem(pl.load_graph(path), pl.load_cluster(cluster_file("four-gpus")))
    return dict(
        pl.place(problem, method, seconds=None if budget else seconds, budget=budget, seed=seed).results
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_data_option(parser)
    parser.add_argument("--graphs", nargs="+", default=["inception_v3", "nasnetamobile"])
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--seconds", type=float, default=20.0)
    parser.add_argument("--budget", type=int, help="evaluations, in place of the time")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, help="default: one for each core")
    args = parser.parse_args()
    paths = {graph: str(data_file(args.data, f"pipedream/{graph}.txt")) for graph in args.graphs}

    def row(graph: str, method: str, futures: list) -> list[str]:
        results = [future.result().unwrap() for future in futures]
        times = [result["predicted_seconds"] * 1e3 for result in results]
        evaluations = median(result["evaluations"] for result in results)
        return [
            graph,
            method,
            f"{median(times):.1f}",
            ", ".join(f"{t:.1f}" for t in times),
            f"{evaluations:,.0f}",
        ]

    with Pool(args.workers) as pool:
        jobs = {
            (graph, method): [
                pool.submit(search, path, method, seed, args.seconds, args.budget)
                for seed in range(args.seeds)
            ]
            for graph, path in paths.items()
            for method in args.methods
        }
        header = ("Graph", "Method", "Median, simulated ms", "By seed", "Evaluations")
        print_table(header, (row(*key, futures) for key, futures in jobs.items()))


if __name__ == "__main__":
    main()
