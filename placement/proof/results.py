"""The figures that a proof leaves in a plan's `results`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from placement.envs.executors.backends import unsplit_device
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.proof.final import Busy, Final
from placement.proof.race import Race, describe


def with_results(race: Race, winner: Plan, notes: Sequence[str], figures: dict[str, Any]) -> Plan:
    problem, reference = race.problem, race.reference

    def trial(plan: Plan) -> dict[str, Any]:
        return {
            "plan": describe(plan),
            "predicted_seconds": simulate(problem, plan).seconds,
            "measured_seconds": race.seconds.get(plan),
            "error": race.failures.get(plan),
        }

    results = {
        "predicted_seconds": simulate(problem, winner).seconds,
        "corrected_predicted_seconds": None,
        "outputs_match": True if reference.has_compared else None,
        "reference": reference.runtime,
        **figures,
        "trials": [trial(plan) for plan in (*race.seconds, *race.failures)],
        "notes": [*(f"{describe(plan)} failed: {why}" for plan, why in race.failures.items()), *notes],
    }
    return replace(winner, objective=problem.objective, results=results)


def times(seconds: float, baseline: Plan | None, baseline_seconds: float | None) -> dict[str, Any]:
    return {
        "measured_seconds": seconds,
        "baseline": baseline and unsplit_device(baseline),
        "baseline_measured_seconds": baseline_seconds,
    }


def final_figures(finals: Sequence[Final], busy: Busy | None, busy_at: Final) -> dict[str, Any]:
    """Those of the last final, which over a range is at its top, and of each size."""

    def times_in(final: Final) -> dict[str, Any]:
        rival = None if final.baseline is None else final.timed[final.baseline].seconds
        return times(final.timed[final.winner].seconds, final.baseline, rival)

    last = finals[-1]
    measurement = last.timed[last.winner]
    figures = times_in(last) | {
        "spread_seconds": measurement.spread,
        "precisions": dict(measurement.precisions),
        "machine": dict(measurement.machine),
        "busy_measured_seconds": busy and busy.seconds,
        "busy_baseline_measured_seconds": busy and busy.unsplit_seconds,
    }
    if last.workload.sizes:
        figures["busy_sizes"] = dict(busy_at.workload.sizes)
        figures["sizes"] = [
            {"sizes": dict(final.workload.sizes), "plan": describe(final.winner), **times_in(final)}
            for final in finals
        ]
    return figures


def corrected_seconds(problem: Problem, winner: Plan, final: Final) -> float:
    """The prediction, scaled by its mean error on the finalists."""
    predicted = sum(simulate(problem, plan).seconds for plan in final.timed)
    measured = sum(measurement.seconds for measurement in final.timed.values())
    return simulate(problem, winner).seconds * measured / (predicted or 1.0)
