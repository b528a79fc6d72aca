"""Train on each family of graphs and on all, test on each, and take the designs apart.

    python -m benchmarks.cross_family                # trains what is missing, then reports
    python -m benchmarks.cross_family --quick        # the same steps at a toy size
    python -m benchmarks.cross_family --equal-time   # adds the rows that need an idle machine

Training is budgeted in simulator evaluations, so it can share a machine. A second start resumes.
"""

import argparse
import json
import sys
import time
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import placement as pl
from benchmarks.common import RUNS, cluster_file
from placement.envs.workers import Pool

FAMILIES = ("cnn", "transformer", "recurrent", "recommender")
CLUSTERS = ("four-gpus", "mixed")
SIZES = (50, 65, 80, 95, 110)
TEST_SAMPLES = 64
REFERENCE_MOVES_PER_OP = 1000

# Each is trained on every family and on all.
DESIGNS: dict[str, dict[str, Any]] = {
    "hsdag": {"method": "hsdag"},
    "placeto": {"method": "placeto"},
    "placeto, message passing": {"method": "placeto", "encoder": "message"},
    "placeto, position-aware": {"method": "placeto", "encoder": "position"},
    "placeto, DAGNN": {"method": "placeto", "encoder": "dagnn"},
}
# Each is trained on all, and is hsdag unless it says otherwise.
ABLATIONS: dict[str, dict[str, Any]] = {
    "no fractal feature": {"features": ["degree", "type", "shape", "position"]},
    "no positional feature": {"features": ["degree", "type", "shape", "fractal"]},
    "no shape feature": {"features": ["degree", "type", "position", "fractal"]},
    "no grouper": {"grouper": "none"},
    "co-location groups": {"grouper": "none", "coarsening": "colocation"},
    "best-edge parsing": {"grouper": "best-edge"},
    "learned grouper": {"grouper": "learned"},
    "independent MLP head": {"head": "mlp"},
    "credit for the total only": {"credit": "final"},
    "mean baseline": {"baseline": "batch"},
    "no encoder": {"encoder": "none"},
    "pooled attributes": {"encoder": "pooled"},
    "three times the training": {"effort": 3},
    "hsdag-paper": {"method": "hsdag-paper"},
    "placeto-paper": {"method": "placeto-paper"},
}
# Placeto's claim: on one graph's training step, with the same groups, it needs fewer samples than the RNN.
RIVALS: dict[str, dict[str, Any]] = {
    "placeto-paper": {"method": "placeto-paper"},
    "rnn": {"method": "rnn", "grouper": "none", "coarsening": "colocation", "max_nodes": 48},
    "placeto": {"method": "placeto", "samples": 8},
}
RIVAL_SAMPLES = 8  # placements for each update, in all three
RIVAL_KINDS = ("inception", "nmt", "cells")


@dataclass(frozen=True)
class Scale:
    evaluations: int = 9_600
    seeds: int = 3
    train_graphs: int = 24
    test_graphs: int = 8
    rival_updates: int = 100


QUICK = Scale(evaluations=24, seeds=2, train_graphs=1, test_graphs=1, rival_updates=2)


@dataclass(frozen=True)
class Run:
    part: str  # "transfer", "rivals" or "classical"
    design: str
    trained_on: str
    seed: int

    def file(self, folder: Path, suffix: str = "json") -> Path:
        words = "-".join(map(str, asdict(self).values()))
        return folder / f"{words.replace(',', '').replace(' ', '-')}.{suffix}"


@cache
def problems_of(family: str, split: str, count: int) -> list[pl.Problem]:
    if family == "all":
        return [problem for name in FAMILIES for problem in problems_of(name, split, count)]
    clusters = [pl.load_cluster(cluster_file(name)) for name in CLUSTERS]
    graphs = [pl.load_graph(f"family:{family}/{split}/{i}/{SIZES[i % len(SIZES)]}") for i in range(count)]
    return [pl.Problem(graph, cluster) for graph in graphs for cluster in clusters]


def predicted(problem: pl.Problem, method: Any, seed: int, **limits: Any) -> float:
    return pl.place(problem, method, seed=seed, **limits).results["predicted_seconds"]


def assess(method: Any, seed: int, scale: Scale, moves_per_op: int = 0) -> dict[str, list[float]]:
    return {
        family: [
            predicted(problem, method, seed, budget=moves_per_op * len(problem.graph) or TEST_SAMPLES)
            for problem in problems_of(family, "test", scale.test_graphs)
        ]
        for family in FAMILIES
    }


def perform(run: Run, scale: Scale, folder: Path) -> None:
    started = time.process_time()
    files = {"checkpoint": run.file(folder, "safetensors"), "curves": run.file(folder, "jsonl")}
    result: dict[str, Any] = {}
    if run.part == "classical" and run.design == "reference":
        result["seconds"] = assess("anneal", run.seed, scale, REFERENCE_MOVES_PER_OP)
    elif run.part == "classical":
        result["seconds"] = assess(run.design, run.seed, scale)
    elif run.part == "rivals":
        graph = pl.load_graph(f"step:family:{run.trained_on}/test/0/80")
        problem = pl.Problem(graph, pl.load_cluster(cluster_file("four-gpus")))
        pl.train([problem], seed=run.seed, updates=scale.rival_updates, **files, **RIVALS[run.design])
    else:
        settings = dict((DESIGNS | ABLATIONS)[run.design])
        budget = scale.evaluations * settings.pop("effort", 1)
        problems = problems_of(run.trained_on, "train", scale.train_graphs)
        policy = pl.train(problems, seed=run.seed, budget=budget, **files, **settings)
        result["seconds"] = assess(policy, run.seed, scale)
    write_result(run.file(folder), result | {"cpu_seconds": time.process_time() - started})


def write_result(path: Path, result: dict[str, Any]) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(result))
    draft.replace(path)


def all_runs(scale: Scale) -> list[Run]:
    """The slow designs come last."""
    jobs = [("classical", name, "") for name in ("single", "heft", "random", "anneal")]
    jobs += [("transfer", name, family) for name in DESIGNS for family in ("all", *FAMILIES)]
    jobs += [("transfer", name, "all") for name in ABLATIONS]
    jobs += [("rivals", name, kind) for kind in RIVAL_KINDS for name in RIVALS]
    jobs.sort(key=lambda job: (job[0] == "rivals", "DAGNN" in job[1]))
    runs = [Run(*job, seed) for job in jobs for seed in range(scale.seeds)]
    return [Run("classical", "reference", "", 0), *runs]


def equal_time(scale: Scale, folder: Path) -> None:
    """Give annealing and random search the time that hsdag's policy takes on each problem."""
    for seed in range(scale.seeds):
        policy = pl.load_policy(Run("transfer", "hsdag", "all", seed).file(folder, "safetensors"))
        results: dict[str, Any] = {name: {family: [] for family in FAMILIES} for name in ("anneal", "random")}
        taken = []
        for method in (policy, *results):  # loads and compiles
            predicted(problems_of("all", "test", scale.test_graphs)[0], method, seed, budget=TEST_SAMPLES)
        for family in FAMILIES:
            for problem in problems_of(family, "test", scale.test_graphs):
                taken.append(pl.place(problem, policy, budget=TEST_SAMPLES).results["search_seconds"])
                for name, seconds in results.items():
                    seconds[family].append(predicted(problem, name, seed, seconds=taken[-1]))
        for name, seconds in results.items():
            result = {"seconds": seconds, "policy_seconds": sum(taken) / len(taken)}
            write_result(Run("equal-time", name, "", seed).file(folder), result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="check that every step runs")
    parser.add_argument("--evaluations", type=int, default=Scale.evaluations, help="for each training run")
    parser.add_argument("--seeds", type=int, default=Scale.seeds)
    parser.add_argument("--workers", type=int, help="default: one for each core")
    parser.add_argument("--equal-time", action="store_true", help="run this on an idle machine")
    parser.add_argument("--report", action="store_true", help="train nothing, and report what is finished")
    parser.add_argument("--out", type=Path, help="default: a folder under runs/")
    args = parser.parse_args()
    scale = QUICK if args.quick else Scale(args.evaluations, args.seeds)
    folder = args.out or RUNS / "cross-family"
    folder /= "quick" if args.quick else str(scale.evaluations)
    folder.mkdir(parents=True, exist_ok=True)

    missing = [] if args.report else [run for run in all_runs(scale) if not run.file(folder).exists()]
    failures = 0
    with Pool(args.workers) as pool:
        outcomes = pool.map(lambda run: perform(run, scale, folder), missing)
        for number, (run, outcome) in enumerate(zip(missing, outcomes, strict=True), 1):
            failures += not outcome.ok
            print(f"{number}/{len(missing)} {run.file(folder).stem} {outcome.error}", file=sys.stderr)
    if args.equal_time:
        equal_time(scale, folder)

    from benchmarks.cross_family_report import report

    report(scale, folder)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    from benchmarks.cross_family import main as by_name  # so that each worker imports it and keeps its caches

    by_name()
