"""The plan beside the unsplit model, and one sentence on why it wins or why not to split."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from placement.envs.costs.estimate import estimate_range
from placement.envs.costs.sharded import original_of
from placement.envs.executors.backends import unsplit_plan
from placement.envs.problem.plan_results import edits_of
from placement.envs.simulator import simulate
from placement.graphs.support.text import format_seconds
from placement.placers.bounds import lower_bound
from placement.report.bottleneck import find_bottleneck
from placement.report.language import summarise_language
from placement.report.limits import violations_of
from placement.report.timeline import EventTimeline
from placement.report.timings import Timings

TIE = 0.02  # a smaller gain or loss is called none


@dataclass(frozen=True)
class Option:
    """The plan, or the whole model on one device."""

    device: str | None  # None for the plan
    predicted: float | None  # None if it breaks a limit
    measured: float | None
    likely: tuple[float, float] | None  # the range of error of an estimated prediction
    violations: tuple[str, ...]
    is_baseline: bool = False  # the best single device, which the headline and the chart both name
    earlier: float | None = None  # measured, but not in the same run as the plan

    @property
    def label(self) -> str:
        return "this plan" if self.device is None else f"all on {self.device}"


def compare(timeline: EventTimeline, timings: Timings) -> list[Option]:
    """The plan, then each device alone. The baseline is the fastest measured, or else predicted."""
    problem = original_of(timeline.problem)
    alone = {name: simulate(problem, unsplit_plan(problem.graph, name)) for name in problem.cluster.names}
    predicted = {name: schedule.seconds for name, schedule in alone.items() if schedule.feasible}
    times = timings.unsplit or predicted
    baseline = min(times, key=lambda name: (times[name], name != timeline.stages[0].track), default=None)
    seconds, broken = timeline.schedule.seconds, violations_of(timeline)
    options = [
        Option(None, None if broken else seconds, timings.plan, likely_range(timeline, seconds), broken)
    ]
    for device, (name, schedule) in enumerate(alone.items()):
        likely = estimate_range(problem.costs, [device], predicted[name]) if name in predicted else None
        figures = predicted.get(name), timings.unsplit.get(name), likely
        options.append(
            Option(name, *figures, schedule.violations, name == baseline, timings.earlier.get(name))
        )
    return options


def likely_range(timeline: EventTimeline, seconds: float) -> tuple[float, float] | None:
    """Of an estimate for the plan. A device with next to no work, such as a host's lookup, does not count."""
    busy = timeline.busy_seconds()
    return estimate_range(timeline.problem.costs, np.flatnonzero(busy > TIE * busy.sum()).tolist(), seconds)


def format_sizes(sizes: Mapping[str, Any]) -> str:
    shown = {name: f"{x[0]} to {x[1]}" if isinstance(x, tuple) else x for name, x in sizes.items()}
    return ", ".join(f"{name} = {size}" for name, size in shown.items())


def format_rate(period: float) -> str:
    """Requests a second."""
    if period == 0:
        return "unlimited"
    return f"{1 / period:,.0f}" if period <= 0.01 else f"{1 / period:.3g}"


def _amount(timeline: EventTimeline, seconds: float) -> str:
    if timeline.problem.objective == "throughput":
        return f"{format_rate(seconds)} requests a second"
    return format_seconds(seconds)


def verdict(timeline: EventTimeline, timings: Timings) -> str:
    if violations := violations_of(timeline):
        return f"This plan breaks a hard limit: {'; '.join(violations)}."
    if language := summarise_language(timeline):
        return language.verdict()
    return _over_the_range(timeline, timings) or _at_one_size(timeline, timings)


def _over_the_range(timeline: EventTimeline, timings: Timings) -> str | None:
    """A split may win at some sizes only, and run unsplit at the top."""
    gains = [(row.baseline / row.plan, format_sizes(row.sizes)) for row in timings.by_size if row.baseline]
    if len(timeline.stages) == 1 or not gains or max(gains)[0] <= 1 + TIE:
        return None
    (least, _), (most, where) = min(gains), max(gains)
    return (
        f"Over its range, this plan is {least:.2f}x to {most:.2f}x as fast as the best single device "
        f"(measured at {len(gains)} sizes), and gains most at {where}."
    )


def _at_one_size(timeline: EventTimeline, timings: Timings) -> str:
    plan, *unsplit = compare(timeline, timings)
    best = next((option for option in unsplit if option.is_baseline), None)
    how = "measured" if plan.measured is not None and (best is None or best.measured) else "predicted"
    seconds = getattr(plan, how)
    verb = "serves" if timeline.problem.objective == "throughput" else "takes"
    outcome = f"{verb} {_amount(timeline, seconds)} ({how})"
    if best is None:
        return (
            "The model must be split, because memory, op support or pins keep it off every single device; "
            f"this plan {outcome}."
        )
    baseline = getattr(best, how)
    figures = f"{how} {_amount(timeline, seconds)} against {_amount(timeline, baseline)} {best.label}"
    if len(timeline.stages) == 1 and seconds <= baseline * (1 + TIE):
        device = timeline.stages[0].track
        why = _why_whole(timeline, timings)
        return f"Do not split: all on {device} {outcome}, and {why}."
    if len(timeline.stages) == 1:
        return f"This plan does not split the model, and another device is faster: {figures}."
    if seconds * (1 + TIE) < baseline:
        gain = f"{baseline / seconds:.2f}x as fast as" if seconds else "faster than"
        return (
            f"This plan is {gain} the best single device ({figures}), because {_why_faster(timeline, best)}."
        )
    result = "is slower than" if seconds > baseline * (1 + TIE) else "gains little or nothing over"
    why = _why_not(timeline, best)
    return f"Do not split this way: it {result} the best single device ({figures}), because {why}."


def _why_whole(timeline: EventTimeline, timings: Timings) -> str:
    problem, schedule = timeline.problem, timeline.schedule
    if len(problem.cluster) == 1:
        return "there is no other device"
    if speedups := timings.split_speedups:
        best = f"the best of {len(speedups)} ran {max(speedups):.2f}x as fast"
        return f"no split measured reliably faster ({best})"
    room = schedule.seconds / max(lower_bound(problem), 1e-300)
    if room <= 1 + 2 * TIE:
        cause = "devices take turns" if problem.tables.sequential else "its ops mostly wait for one another"
        gain = f"at most {room - 1:.0%}" if room > 1.005 else "nothing"
        return f"{cause}, so a split is predicted to gain {gain}"
    if schedule.plan.method in (None, "single") or edits_of(schedule.plan.results):
        return f"no split was searched for, though the predicted bound leaves room for up to {room:.2f}x"
    return (
        "no split that was tried overlapped enough work to pay for its launches, transfers and slower devices"
    )


def _extra_work(timeline: EventTimeline, best: Option) -> float:
    """How much longer the ops themselves take where the plan puts them."""
    column = timeline.problem.seconds[:, timeline.problem.cluster.index(best.device or "")]
    return float(np.sum(timeline.op_seconds - np.where(np.isfinite(column), column, timeline.op_seconds)))


def _overhead(timeline: EventTimeline) -> str:
    critical = np.array([stage.critical for stage in timeline.stages])[timeline.stage_of]
    seconds = max(0.0, timeline.schedule.latency - timeline.op_seconds[critical].sum())
    return f"launches and transfers add {format_seconds(seconds)} to its critical path"


def _why_faster(timeline: EventTimeline, best: Option) -> str:
    if timeline.problem.objective == "throughput":
        return f"{len(set(timeline.device_of))} devices work as a pipeline, on different requests at once"
    overlap, saved = timeline.overlap(), -_extra_work(timeline, best)
    if overlap >= saved:
        workers = "shards of the batch run" if timeline.schedule.plan.rewrites else "devices work"
        cause = f"{workers} at the same time for {overlap / timeline.schedule.latency:.0%} of the run"
    else:
        cause = f"ops run on the devices that suit them, which saves {format_seconds(saved)}"
    return f"{cause}, while {_overhead(timeline)} (predicted)"


def _why_not(timeline: EventTimeline, best: Option) -> str:
    schedule = timeline.schedule
    if best.predicted is not None and schedule.seconds * (1 + TIE) < best.predicted:
        return "the gain that the simulator predicts did not appear on the real devices"
    if timeline.problem.objective == "throughput":
        return f"its bottleneck, {find_bottleneck(timeline).name}, has as much to do as one device alone"
    share, extra = timeline.overlap() / (schedule.latency or 1), _extra_work(timeline, best)
    slower = f", its ops take {format_seconds(extra)} longer on their devices" if extra > 0 else ""
    return f"devices overlap for {share:.0%} of the run{slower}, and {_overhead(timeline)} (predicted)"
