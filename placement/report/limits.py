"""The hard limits that a plan breaks, and those that hold it back."""

from collections.abc import Iterator

import numpy as np

from placement.graphs.arrays import row_numbers
from placement.graphs.support.text import format_bytes
from placement.report.language import summarise_language
from placement.report.timeline import EventTimeline


def violations_of(timeline: EventTimeline) -> tuple[str, ...]:
    """A language model also has its runtime's limits."""
    language = summarise_language(timeline)
    return language.plan.violations if language else timeline.schedule.violations


def peaks_of(timeline: EventTimeline) -> list[int]:
    """Each device's predicted bytes, without its reserve."""
    if language := summarise_language(timeline):
        return [use.total for use in language.plan.memory.values()]
    return list(timeline.schedule.peak_memory.values())


def binding_limits(timeline: EventTimeline) -> list[str]:
    """Sentences on the limits that keep work off a device, or else on the one that is nearest."""
    if violations_of(timeline):
        return []
    names, capacity = timeline.problem.cluster.names, timeline.problem.tables.capacity
    left = capacity - peaks_of(timeline)
    limited = [device for device in np.unique(timeline.device_of) if np.isfinite(left[device])]
    limited.sort(key=lambda device: left[device] / max(capacity[device], 1))
    full = [f"{names[d]} ({format_bytes(left[d])} left)" for d in limited if _keeps_out(timeline, d, left[d])]
    said = [f"Memory binds on {', '.join(full)}: some ops on other devices would not fit there."] * bool(full)
    said += _full_of_stages(timeline)
    if said or not limited:
        return said
    return [
        f"The nearest limit is the memory of {names[limited[0]]}, with {format_bytes(left[limited[0]])} left."
    ]


def _keeps_out(timeline: EventTimeline, device: int, left: float) -> bool:
    """Whether some op may run on the device, but has more weights and state than it has room for."""
    g, is_here = timeline.problem.graph.arrays, timeline.device_of == device
    user = row_numbers(g.weight_ptr)
    missing = g.weight_bytes[g.weights] * ~np.isin(g.weights, g.weights[is_here[user]])
    needed = g.state_bytes + np.bincount(user, missing, len(is_here))
    return bool((~is_here & timeline.problem.allowed[:, device] & (needed > left)).any())


def _full_of_stages(timeline: EventTimeline) -> Iterator[str]:
    cluster = timeline.problem.cluster
    stages = np.bincount([stage.device or 0 for stage in timeline.stages], minlength=len(cluster))
    full = [d.name for d, count in zip(cluster.devices, stages, strict=True) if count == d.max_stages]
    if full and len(timeline.stages) > 1:
        yield f"No further stage is allowed on {', '.join(full)}."
