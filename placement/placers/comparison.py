"""Methods by problems by seeds, in the simulator, at equal budgets."""

import csv
import io
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from typing import Any

from placement.api import place
from placement.envs.problem.problem import Problem
from placement.graphs.support import progress
from placement.graphs.support.errors import PlacementError
from placement.graphs.support.text import csv_cell


@dataclass(frozen=True)
class Run:
    model: str
    method: str
    seed: int
    predicted_seconds: float | None = None
    lower_bound_seconds: float | None = None
    evaluations: int | None = None
    search_seconds: float | None = None
    error: str | None = None  # why the method gave no plan


def _run(problem: Problem, run: Run, budget: int | None, seconds: float | None) -> Run:
    try:
        results = place(
            problem, run.method, budget=budget, seconds=seconds, seed=run.seed, measure=False
        ).results
    except PlacementError as error:
        return replace(run, error=str(error))
    if results["interrupted"]:
        raise KeyboardInterrupt  # a search that was cut short had no equal budget
    return replace(run, **{spec.name: results[spec.name] for spec in fields(run) if spec.name in results})


def compare(
    problems: dict[str, Problem],
    methods: Sequence[str],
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
            yield _run(problems[run.model], run, budget, seconds)
        return
    from placement.envs.measure.workers import Pool

    portable = {name: problem.without_model() for name, problem in problems.items()}
    with Pool(workers, ray=ray) as pool:
        # A search that is limited by the clock gets its machine to itself.
        hold = None if seconds is None else "cpu"
        futures = [pool.submit(_run, portable[run.model], run, budget, seconds, hold=hold) for run in runs]
        for number, (run, future) in enumerate(zip(runs, futures, strict=True), 1):
            progress.report(f"run {number} of {len(runs)}: {run.method} on {run.model}")
            outcome = future.result()
            yield outcome.value if outcome.ok else replace(run, error=outcome.error)


def summarise(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """A row for each model and method, over the seeds that gave a plan."""
    rows = []
    for model, method in dict.fromkeys((run.model, run.method) for run in runs):
        mine = [run for run in runs if (run.model, run.method) == (model, method)]
        done = [asdict(run) for run in mine if run.error is None]
        row: dict[str, Any] = {
            "model": model,
            "method": method,
            "runs": len(mine),
            "failed": len(mine) - len(done),
        }
        for key in ("predicted_seconds", "evaluations", "search_seconds"):
            row[key] = statistics.median(run[key] for run in done) if done else None
        for key, pick in (("best_predicted_seconds", min), ("worst_predicted_seconds", max)):
            row[key] = pick((run["predicted_seconds"] for run in done), default=None)
        rows.append(row)
    return rows


def to_csv(runs: Sequence[Run]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(spec.name for spec in fields(Run))
    writer.writerows(map(csv_cell, asdict(run).values()) for run in runs)
    return text.getvalue()
