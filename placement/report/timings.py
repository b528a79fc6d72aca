"""The measured figures of a report: those stored in the plan, or new ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

from placement.envs.costs.data_sizes import recorded, sized_by
from placement.envs.costs.sharded import original_of
from placement.envs.executors import unsplit_plan
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.problem.cluster_file import cluster_to_tables
from placement.envs.problem.plan import Plan
from placement.envs.problem.plan_results import after_edit
from placement.envs.problem.problem import Problem
from placement.graphs.ops import RUN
from placement.graphs.support import progress
from placement.graphs.support.errors import PlacementError
from placement.proof.baselines import unsplit_options
from placement.proof.race import describe

MEASURING_SECONDS = 2.0


@dataclass(frozen=True)
class TimedPair:
    """The plan against the best single device, in a run of its own."""

    plan: float
    baseline: float | None
    sizes: Mapping[str, Any]
    runs_as: str = ""


@dataclass(frozen=True)
class BenchRuns:
    """A language model's placements, as llama-bench timed them."""

    seconds: Mapping[str, float]  # by the placement's name
    kept: str
    depth: int | None  # the tokens before a timed step of decoding; None if the prompt was timed


@dataclass(frozen=True)
class Timings:
    """Times from one interleaved run. Those of different runs do not compare."""

    plan: float | None = None
    unsplit: Mapping[str, float] = field(default_factory=dict)  # by device
    split_speedups: tuple[float, ...] = ()  # of the split plans that were tried, over the best unsplit one
    when: str = "Nothing was measured."
    is_fresh: bool = False  # taken for this report
    notes: tuple[str, ...] = ()
    by_size: tuple[TimedPair, ...] = ()  # across a range; `plan` is the last of them
    busy: TimedPair | None = None  # while another program used a core
    earlier: Mapping[str, float] = field(default_factory=dict)  # other devices alone, from runs of their own
    bench: BenchRuns | None = None


def _is_time(value: Any) -> TypeGuard[float]:
    """Plan files can be edited by hand."""
    return isinstance(value, float) and 0 < value < math.inf


def on_problem(problem: Problem, plan: Plan) -> Plan:
    """The plan with the problem's cluster, sizes and objective. If one of them is new, it has no results."""
    # As tables, since a cluster from a plan file may differ in form from the same one read from TOML.
    is_same = plan.cluster and cluster_to_tables(plan.cluster) == cluster_to_tables(problem.cluster)
    cluster = plan.cluster if is_same else problem.cluster
    if recorded(plan, "bytes") not in (None, sized_by(original_of(problem).graph, RUN)):
        plan = replace(plan, results=after_edit(plan.results, ["inputs"]))
    return replace(plan, cluster=cluster, shapes=problem.graph.source.dims, objective=problem.objective)


def stored(problem: Problem, plan: Plan) -> Timings:
    """Those in the results of a plan from `on_problem`."""
    results, cluster = plan.results, problem.cluster
    if not _is_time(results.get("measured_seconds")):
        return Timings()
    baseline, seconds = results.get("baseline"), results.get("baseline_measured_seconds")
    unsplit = {baseline: seconds} if baseline in cluster.names and _is_time(seconds) else {}
    notes: list = results["notes"] if isinstance(results.get("notes"), list) else []
    sizes: list = results["sizes"] if isinstance(results.get("sizes"), list) else []
    alone, splits = _trials(problem, results.get("trials"))
    return Timings(
        results["measured_seconds"],
        unsplit,
        tuple(min(alone.values()) / seconds for seconds in splits) if alone else (),
        "Measured in one run, when the plan was made.",
        notes=tuple(map(str, notes)),
        by_size=tuple(filter(None, map(_timed_pair, sizes))),
        busy=_timed_pair(results, "busy_"),
        earlier={name: seconds for name, seconds in alone.items() if name not in unsplit},
        bench=_bench_runs(results),
    )


def _timed_pair(row: Any, prefix: str = "") -> TimedPair | None:
    if not isinstance(row, dict) or not _is_time(seconds := row.get(f"{prefix}measured_seconds")):
        return None
    baseline, sizes = row.get(f"{prefix}baseline_measured_seconds"), row.get(f"{prefix}sizes")
    return TimedPair(
        seconds,
        baseline if _is_time(baseline) else None,
        sizes if isinstance(sizes, dict) else {},
        str(row.get("plan", "")),
    )


def _timed_trials(trials: Any) -> list[tuple[str, float]]:
    listed = [trial for trial in trials if isinstance(trial, dict)] if isinstance(trials, list) else []
    return [
        (str(t.get("plan")), t["measured_seconds"]) for t in listed if _is_time(t.get("measured_seconds"))
    ]


def _bench_runs(results: Mapping[str, Any]) -> BenchRuns | None:
    bench = results.get("llama_bench")
    if not isinstance(bench, dict) or not (seconds := dict(_timed_trials(bench.get("trials")))):
        return None
    depth = bench.get("depth", 0) if "measured_token_seconds" in results else None
    return BenchRuns(seconds, str(bench.get("kept")), depth)


def _trials(problem: Problem, trials: Any) -> tuple[dict[str, float], list[float]]:
    """The times of each device alone, and of the splits. They come from earlier runs than the plan's own."""
    timed = _timed_trials(trials)
    device = {describe(unsplit_plan(problem.graph, name)): name for name in problem.cluster.names}
    alone = {device[label]: seconds for label, seconds in timed if label in device}
    return alone, [seconds for label, seconds in timed if label not in device]


def measure(problem: Problem, plan: Plan) -> Timings:
    """The plan and each kind of device alone, in one interleaved run."""
    progress.report("measuring the plan and the unsplit model")
    with Stopwatch(problem.graph, problem.cluster, problem.objective) as stopwatch:
        options = unsplit_options(problem)
        own, *others = stopwatch.measure([plan, *options], MEASURING_SECONDS)
    if not own.ok:
        raise PlacementError(f"the plan failed to run: {own.error}")
    unsplit = {o.stages[0].device: t.seconds for o, t in zip(options, others, strict=True) if t.ok}
    return Timings(own.seconds, unsplit, when="Measured for this report, in one run.", is_fresh=True)
