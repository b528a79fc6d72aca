"""What a reader should know before trusting a plan's figures, and what to do about it."""

from collections.abc import Iterator

from placement.envs.problem.plan_results import edits_of
from placement.graphs.support.text import format_seconds
from placement.report.timeline import EventTimeline
from placement.report.timings import Timings
from placement.report.verdict import compare

FAR_OFF = 1.5  # measured over predicted time, or its inverse


def remarks(timeline: EventTimeline, timings: Timings) -> list[str]:
    return [*_on_stored_results(timeline, timings), *_on_the_prediction(timeline, timings)]


def _on_stored_results(timeline: EventTimeline, timings: Timings) -> Iterator[str]:
    results, problem = timeline.schedule.plan.results, timeline.problem
    can_run = problem.cluster.is_real and problem.graph.source.model is not None
    advice = " Give `--measure` to time it." if can_run and not timings.is_fresh else ""
    shows_stored = "policy" in results or (timings.plan is not None and not timings.is_fresh)
    if edits := edits_of(results):
        yield (
            f"This plan differs in its {' and '.join(edits)} from the one that `place` made, so that one's "
            f"results are left out.{advice}"
        )
    elif shows_stored and not getattr(results, "is_certain", True):
        yield (
            "The file does not record which plan its stored results were taken on. They hold only if it "
            f"has not been edited, which cannot be told from it.{advice}"
        )
    if can_run and results.get("outputs_match") is not True:
        yield "This plan records no check of its outputs against the model's. `placement run` makes one."


def _on_the_prediction(timeline: EventTimeline, timings: Timings) -> list[str]:
    if (
        timings.by_size
        and timeline.schedule.plan.fallbacks
        and timings.by_size[-1].plan == timings.by_size[-1].baseline
    ):
        return []  # what was measured is the unsplit fallback, and what is predicted is the split
    if timings.bench:
        return []  # it times a short context, and the prediction is for the full one
    plan, *unsplit = compare(timeline, timings)
    if not (plan.measured and plan.predicted) or not _far(ratio := plan.measured / plan.predicted):
        return []
    what = f"{ratio:.1f} times its prediction" if ratio > 1 else f"only {ratio:.0%} of its prediction"
    said = (
        f"This plan measured {what} ({format_seconds(plan.measured)} against "
        f"{format_seconds(plan.predicted)}), so the predicted figures are a poor guide."
    )
    unsplit_held = any(
        option.is_baseline
        and option.measured
        and option.predicted
        and not _far(option.measured / option.predicted)
        for option in unsplit
    )
    if ratio > 1 and unsplit_held and len(timeline.stages) > 1:
        advice = (
            "The unsplit model ran as predicted, so the split itself costs more than was profiled, as when "
            "other programs hold a core. Stop them and run `placement report --measure`. If the gap stays, "
            "run `placement profile`, then `placement place` again."
        )
    else:
        advice = (
            "The op times may date from when the machine was more or less busy. While it is idle, run "
            "`placement profile` to time them afresh, then `placement place` again."
        )
    return [f"{said} {advice}"]


def _far(ratio: float) -> bool:
    return not 1 / FAR_OFF <= ratio <= FAR_OFF
