"""Running a given plan: as a callable, under the timer, or checked against the unsplit model."""

from collections.abc import Sequence
from dataclasses import dataclass

from placement.envs.costs.costing import default_cluster
from placement.envs.costs.sharded import original_of
from placement.envs.executors import Runnable, make_executor
from placement.envs.measure.bench import Outputs
from placement.envs.measure.comparison import Comparison
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.measure.timer import Measurement
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.graphs.graph import Graph
from placement.graphs.support import progress
from placement.graphs.support.errors import PlacementError
from placement.proof.baselines import likely_baselines
from placement.proof.race import Race
from placement.proof.reference import Reference

ROUNDS = 15


def compile_plan(graph: Graph, plan: Plan, cluster: Cluster | None = None) -> Runnable:
    """The plan as a callable in this process, from a dict of input arrays to one of outputs.

    It also has `stream(requests)`, `reset()` and `close()`, and works as a context manager.
    """
    cluster = cluster or plan.cluster or default_cluster(graph)
    return make_executor(graph, cluster)(plan.checked(graph, cluster))


def measure(problem: Problem, plans: Sequence[Plan], seconds: float = 1.0) -> list[Measurement]:
    """Time plans against each other, interleaved and in a worker. One that fails has an `error`."""
    with Stopwatch(problem.graph, problem.cluster, problem.objective) as stopwatch:
        return stopwatch.measure(plans, seconds)


@dataclass(frozen=True)
class Replay:
    outputs: Outputs
    comparison: Comparison | None  # None if nothing can run the model whole, or all its outputs are random
    reference: str | None  # the runtime that gave the expected outputs
    measurement: Measurement
    baseline: Plan | None  # on the fastest device that can hold the whole model
    baseline_measurement: Measurement | None


def replay(problem: Problem, plan: Plan, seconds: float = 2.0, ray: str | None = None) -> Replay:
    """Check a plan's outputs, and time it against the best unsplit option that gives the right ones."""
    problem = original_of(problem)
    plan = plan.checked(problem.graph, problem.cluster)
    options = list(likely_baselines(problem, preferred=plan.stages[0].device))
    with Reference(problem, ray) as reference:
        progress.report("run 1 of 3: compiling the plan and checking its outputs")
        reference.stopwatch.compile([plan, *options])
        outputs = reference.run(plan).unwrap()
        comparison = reference.compare(plan, outputs, beside=[plan])
        # The baseline is chosen on timings of its own, since the least of several noisy figures is too low.
        race = Race(problem, reference, step="run 2 of 3, the unsplit model")
        race.run(options)
        baseline = race.best(options)
        progress.report("run 3 of 3: timing the plan beside the unsplit model")
        timed, *rivals = reference.stopwatch.measure([plan, *filter(None, [baseline])], seconds, ROUNDS)
    if timed.error is not None:
        raise PlacementError(timed.error)
    rival = next((measurement for measurement in rivals if measurement.ok), None)
    return Replay(outputs, comparison, reference.runtime, timed, baseline if rival else None, rival)
