"""Methods by problems by seeds at equal budgets: in the simulator, and then perhaps on real devices."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any

from placement.api import place
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.graphs.support import progress
from placement.graphs.support.errors import PlacementError
from placement.placers.budget import Placer

ALONE = "{} alone"  # the row of one device


@dataclass(frozen=True)
class Run:
    model: str
    method: str
    seed: int | None  # None for a single device or HETERO, which search nothing
    predicted_seconds: float | None = None
    lower_bound_seconds: float | None = None
    evaluations: int | None = None
    search_seconds: float | None = None
    error: str | None = None  # why the method gave no plan
    stages: int | None = None
    measured_seconds: float | None = None  # the median
    p10_measured_seconds: float | None = None
    p90_measured_seconds: float | None = None
    measuring_error: str | None = None  # why its plan has no measured time
    plan: Plan | None = field(default=None, repr=False)

    @property
    def figures(self) -> dict[str, Any]:
        return {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.name != "plan"}


def _run(problem: Problem, method: str | Placer, run: Run, budget: int | None, seconds: float | None) -> Run:
    try:
        plan = place(problem, method, budget=budget, seconds=seconds, seed=run.seed or 0, measure=False)
    except PlacementError as error:
        return replace(run, error=str(error))
    if plan.results["interrupted"]:
        raise KeyboardInterrupt  # a search that was cut short had no equal budget
    keys = "predicted_seconds", "lower_bound_seconds", "evaluations", "search_seconds"
    figures = {key: plan.results[key] for key in keys}
    return replace(run, stages=len(plan.stages), plan=Plan(plan.stages), **figures)


def compare(
    problems: Mapping[str, Problem],
    methods: Mapping[str, str | Placer],
    seeds: Sequence[int],
    budget: int | None,
    seconds: float | None,
    workers: int | None = None,
    ray: str | None = None,
) -> Iterator[Run]:
    """One run after another in this process, or on a pool if `workers` or `ray` is given."""
    runs = [Run(*facts) for facts in product(problems, methods, seeds)]
    if workers is None and ray is None:
        for number, run in enumerate(runs, 1):
            progress.report(f"run {number} of {len(runs)}: {run.method} on {run.model}")
            yield _run(problems[run.model], methods[run.method], run, budget, seconds)
        return
    from placement.envs.measure.workers import Pool

    portable = {name: problem.without_model() for name, problem in problems.items()}
    with Pool(workers, ray=ray) as pool:
        # A search that is limited by the clock gets its machine to itself.
        hold = None if seconds is None else "cpu"
        futures = [
            pool.submit(_run, portable[run.model], methods[run.method], run, budget, seconds, hold=hold)
            for run in runs
        ]
        for number, (run, future) in enumerate(zip(runs, futures, strict=True), 1):
            progress.report(f"run {number} of {len(runs)}: {run.method} on {run.model}")
            outcome = future.result()
            yield outcome.value if outcome.ok else replace(run, error=outcome.error)


def with_measured_times(
    model: str, problem: Problem, runs: Sequence[Run], seconds: float, ray: str | None = None
) -> list[Run]:
    """Rows for each device alone and for OpenVINO's own placement, then the `runs`, all timed together."""
    from placement.envs.executors import unsplit_plan
    from placement.proof.rivals import hetero_devices, time_side_by_side

    graph, rivals = problem.graph, []
    # Pins limit what a method may return, and not what it is compared with.
    cluster = replace(problem.cluster, pins=())
    unpinned = Problem(graph, cluster, costs=problem.costs, objective=problem.objective)
    for name in cluster.names:
        schedule = simulate(unpinned, plan := unsplit_plan(graph, name))
        run = Run(model, ALONE.format(name), None, error="; ".join(schedule.violations) or None)
        rivals.append(
            run if run.error else replace(run, predicted_seconds=schedule.seconds, stages=1, plan=plan)
        )
    rivals += [Run(model, x.name, None, plan=unsplit_plan(graph, x.name)) for x in hetero_devices(problem)]
    rows = [*rivals, *runs]
    timings = iter(time_side_by_side(problem, [run.plan for run in rows if run.plan], seconds, ray))

    def timed(run: Run) -> Run:
        if not (found := next(timings)).ok:
            return replace(run, measuring_error=found.error)
        low, high = found.percentile(10), found.percentile(90)
        return replace(
            run, measured_seconds=found.seconds, p10_measured_seconds=low, p90_measured_seconds=high
        )

    return [timed(run) if run.plan else run for run in rows]


def summarise(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """A row for each model and method, with medians over the seeds that gave each figure."""
    groups: dict[tuple[str, str], list[Run]] = {}
    fastest_alone: dict[str, float] = {}
    for run in runs:
        groups.setdefault((run.model, run.method), []).append(run)
        if run.seed is None and run.stages == 1 and run.measured_seconds:
            fastest_alone[run.model] = min(fastest_alone.get(run.model, math.inf), run.measured_seconds)
    rows = [_row(mine) for mine in groups.values()]
    for row in rows:
        alone, own = fastest_alone.get(row["model"]), row["measured_seconds"]
        row["measured_speedup"] = alone and own and alone / own
    return rows


def _row(runs: Sequence[Run]) -> dict[str, Any]:
    def known(key: str) -> list[float]:
        return [getattr(run, key) for run in runs if getattr(run, key) is not None]

    failed = sum(bool(run.error or run.measuring_error) for run in runs)
    row: dict[str, Any] = {
        "model": runs[0].model,
        "method": runs[0].method,
        "runs": len(runs),
        "failed": failed,
    }
    for key in ("predicted_seconds", "evaluations", "search_seconds", "stages", "measured_seconds"):
        row[key] = statistics.median(known(key)) if known(key) else None
    for key in ("predicted_seconds", "measured_seconds"):
        row[f"best_{key}"], row[f"worst_{key}"] = (pick(known(key), default=None) for pick in (min, max))
    return row
