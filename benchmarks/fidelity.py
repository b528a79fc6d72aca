"""Predicted against measured latency, on varied plans that calibration did not see.

    python -m benchmarks.fidelity [MODEL ...]

"Profile" predicts from `placement profile` alone. "Corrected" first fits the costs to a few other measured
plans, as `place` does. "Repeat" is the agreement of the odd rounds' timings with the even ones', which
shows how much of the order is noise. Plans that do not fit in memory together are timed in heats, which
compare through the unsplit model.
"""

import argparse
from dataclasses import replace

import numpy as np
from scipy.stats import gmean, kendalltau

import placement as pl
from benchmarks.common import RUNS, print_table
from benchmarks.real_models import file_name, locate
from placement.envs.discovery import find_cluster
from placement.envs.executors import Stopwatch, unsplit_plan
from placement.envs.profiling import profile_costs, save_profile
from placement.envs.profiling.fitting import correct_costs

MODELS = ("two-tower-lstm", "two-tower-bert", "inception-v3", "resnet50", "minilm")
CORRECTING_PLANS = 5
ROUNDS = 10
RESIDENT_BYTES = 1.7e9  # of weights, in the plans of one heat


def random_runs(problem, rng):
    """From 2 to 24 runs of ops, each on a device drawn with this plan's own odds."""
    count = len(problem.graph)
    cuts = rng.choice(np.arange(1, count), min(count - 1, int(rng.integers(1, 24))), replace=False)
    odds = rng.dirichlet(np.ones(len(problem.cluster)))
    devices = rng.choice(len(problem.cluster), len(cuts) + 1, p=odds)
    return pl.plan_from(problem, devices[np.searchsorted(np.sort(cuts), np.arange(count), "right")])


def searched(problem, rng):
    """What a search finds when it is told wrong costs: plans that overlap, as real candidates do."""
    skew = rng.lognormal(0, 0.25, len(problem.cluster)) * rng.lognormal(0, 0.3, problem.seconds.shape)
    costs = replace(
        problem.costs, seconds=problem.seconds * skew, launch=problem.costs.launch * rng.uniform(1, 10)
    )
    skewed = pl.Problem(problem.graph, problem.cluster, costs=costs)
    return pl.place(skewed, "anneal", budget=20_000, seed=int(rng.integers(2**31)), measure=False)


def varied_plans(problem, count):
    rng, plans = np.random.default_rng(0), {}
    for attempt in range(100 * count):
        plan = (searched if attempt % 3 == 0 else random_runs)(problem, rng)
        if len(plan.stages) > 1:
            plans[pl.Plan(plan.stages)] = None
        if len(plans) == count:
            break
    return list(plans)


def measure_all(problem, anchor, plans):
    """Each plan's seconds in each round, with the changes in the whole machine's speed divided out."""
    rounds, anchor_samples = {}, []
    with Stopwatch(problem.graph, problem.cluster) as stopwatch:
        stopwatch.room = max(2, int(RESIDENT_BYTES / problem.graph.weight_bytes))
        for heat in stopwatch.heats(anchor, plans):
            samples = np.array([m.samples for m in stopwatch.measure(heat, 0.25 * len(heat), ROUNDS)])
            anchor_samples += list(samples[0])
            samples /= gmean(samples / np.median(samples, axis=1, keepdims=True))
            rounds |= dict(zip(heat, samples / np.median(samples[0]), strict=True))
    return {plan: ratios * np.median(anchor_samples) for plan, ratios in rounds.items()}


def agreement(problem, plans, measured):
    predicted = np.array([pl.simulate(problem, plan).latency for plan in plans])
    actual = np.array([measured[plan] for plan in plans])
    return (
        f"{np.median(np.abs(predicted / actual - 1)):.1%}",
        f"{kendalltau(predicted, actual).statistic:.2f}",
    )


def study(name, count):
    model, dims = locate(name)
    graph = pl.load_graph(model, dims=dims)
    cluster = find_cluster(graph)
    problem = pl.Problem(graph, cluster, costs=profile_costs(graph, cluster, refresh=True))
    plans, anchor = varied_plans(problem, CORRECTING_PLANS + count), unsplit_plan(graph, cluster.names[0])
    rounds = measure_all(problem, anchor, plans)
    measured = {plan: np.median(seconds) for plan, seconds in rounds.items()}

    folder = RUNS / "fidelity" / file_name(name)
    folder.mkdir(parents=True, exist_ok=True)
    save_profile(folder / "profile.json", problem)
    for number, (plan, seconds) in enumerate(measured.items()):
        results = {
            "model": model,
            "measured_seconds": seconds,
            "predicted_seconds": pl.simulate(problem, plan).latency,
        }
        replace(plan, cluster=cluster, shapes=dims, results=results).save(folder / f"plan-{number:03}.json")

    seen, unseen = [anchor, *plans[:CORRECTING_PLANS]], plans[CORRECTING_PLANS:]
    corrected = pl.Problem(
        graph, cluster, costs=correct_costs(problem, seen, [measured[plan] for plan in seen])
    )
    times = [measured[plan] * 1e3 for plan in unseen]
    halves = ([np.median(rounds[plan][first::2]) for plan in unseen] for first in (0, 1))
    row = [name, len(unseen), f"{min(times):.1f} to {max(times):.1f}"]
    row += [*agreement(problem, unseen, measured), *agreement(corrected, unseen, measured)]
    return [*row, f"{kendalltau(*halves).statistic:.2f}"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--plans", type=int, default=30, help="unseen plans for each model")
    args = parser.parse_args()
    header = (
        "Model",
        "Plans",
        "Measured, ms",
        "Profile: median error",
        "tau",
        "Corrected: median error",
        "tau",
        "Repeat: tau",
    )
    print_table(header, (study(name, args.plans) for name in args.models))


if __name__ == "__main__":
    main()
