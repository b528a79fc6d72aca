"""What the train_FAMILY scripts share: train on the training split, then compare on the test split."""

import argparse
import sys
from pathlib import Path
from statistics import geometric_mean

import placement as pl
from benchmarks.common import RUNS, add_set_option, predicted, print_table

TEST_GRAPHS = 6
TEST_EVALUATIONS = 64
INTERRUPTED = 130


def problems(args, families, split, count):
    cluster = pl.load_cluster(args.cluster) if args.cluster else None
    drawn = list(pl.problems(families, split, ops=args.ops, cluster=cluster, count=count))
    if args.step:
        graphs = [pl.load_graph("step:" + problem.graph.name.removeprefix("step:")) for problem in drawn]
        drawn = [pl.Problem(graph, problem.cluster) for graph, problem in zip(graphs, drawn, strict=True)]
    return drawn


def compare_on_tests(args, family, policy):
    tests = problems(args, family, "test", TEST_GRAPHS)
    ratios = (
        geometric_mean(predicted(p, method, budget=TEST_EVALUATIONS) / predicted(p, "heft") for p in tests)
        for method in ("single", policy, "sweep", "anneal")
    )
    return family, *(f"{ratio:.3f}" for ratio in ratios)


def train_and_compare(args, families):
    if args.checkpoint.exists():
        print(f"Resuming from {args.checkpoint}", file=sys.stderr)
    options = {
        key: getattr(args, key) for key in ("seed", "budget", "checkpoint", "curves", "plot", "tensorboard")
    }
    training, validation = (
        problems(args, families, "train", args.graphs * len(families)),
        problems(args, families, "valid", 8),
    )
    policy = pl.train(training, args.method, validation=validation, **options, **dict(args.set))
    policy.save(args.output)
    print(f"Wrote {args.output}. Predicted time over HEFT's on the test split, as a geometric mean:\n")
    header = ("Family", "One device", args.method, "sweep", "Annealing")
    print_table(header, (compare_on_tests(args, family, policy) for family in families))


def main(name, families, description):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=RUNS / f"{name}.safetensors")
    add("--method", default="structure-aware", help="a method that `placement train` knows")
    add_set_option(parser)
    add("--graphs", type=int, default=24, help="training graphs for each family")
    add("--ops", type=int, default=60, help="the size of each graph")
    add("--step", action="store_true", help="place a training step, as Placeto's authors did")
    add("--cluster", help="a cluster file; by default each graph gets a random cluster")
    add("--budget", type=int, help="simulator evaluations for training, in place of the method's updates")
    add("--seed", type=int, default=0)
    add("--checkpoint", type=Path, help="where the run is kept until it ends (default: beside the output)")
    add("--curves", help="a file for the learning curves, as JSON Lines")
    add("--plot", help="a picture of them")
    add("--tensorboard", metavar="DIR", help="write them for TensorBoard")
    args = parser.parse_args()
    keeps, args.checkpoint = args.checkpoint, args.checkpoint or Path(f"{args.output}.checkpoint")
    args.output.parent.mkdir(exist_ok=True)
    try:
        train_and_compare(args, families)
    except KeyboardInterrupt:
        kept = f" The same command resumes from {args.checkpoint}." if args.checkpoint.exists() else ""
        parser.exit(INTERRUPTED, f"Stopped.{kept}\n")
    except pl.InputError as error:
        parser.exit(2, f"{error}\n")
    if not keeps:
        args.checkpoint.unlink()
