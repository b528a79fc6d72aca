"""What sets a pipeline's rate: the device, shared core or link with the most to do for each request."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from placement.report.timeline import EventTimeline


class Bottleneck(NamedTuple):
    name: str  # reads as the subject of a sentence
    seconds: float  # for each request


def find_bottleneck(timeline: EventTimeline) -> Bottleneck:
    problem, busy = timeline.problem, timeline.busy_seconds()
    if problem.tables.sequential:
        return Bottleneck("the whole plan, whose stages take turns", timeline.schedule.latency)
    loads = []
    for sharing in problem.tables.resources:
        names = [problem.cluster.names[device] for device in np.flatnonzero(sharing & (busy > 0))]
        name = names[0] if len(names) == 1 else f"the core that {' and '.join(names)} share"
        loads.append(Bottleneck(name if names else timeline.stages[0].track, float(busy[sharing].sum())))
    links: Counter[str] = Counter()
    for transfer in timeline.transfers if problem.tables.queues_links else ():
        links.update({transfer.track: transfer.end - transfer.start})
    loads += [Bottleneck(f"the link {track}", seconds) for track, seconds in links.items()]
    return max(loads, key=lambda load: load.seconds)
