"""The predicted timeline in the Trace Event format, which ui.perfetto.dev and Chrome open."""

import json
from collections import defaultdict
from itertools import pairwise
from typing import Any

from placement.report.timeline import Event, EventTimeline


def perfetto_trace(timeline: EventTimeline) -> str:
    """A thread for each device and link, with ops inside their stages, and counters of memory."""
    graph, cluster = timeline.problem.graph, timeline.problem.cluster
    events: list[dict[str, Any]] = []

    def add(phase: str, name: str, **fields: Any) -> None:
        events.append({"ph": phase, "name": name, "pid": 1, **fields})

    def span(name: str, kind: str, thread: int, start: float, end: float, **facts: Any) -> None:
        # In whole nanoseconds, or rounding could push an op past the end of its stage.
        first, last = round(start * 1e9), round(end * 1e9)
        add("X", name, cat=kind, tid=thread, ts=first / 1e3, dur=(last - first) / 1e3, args=facts)

    add("M", "process_name", args={"name": f"{graph.name} (predicted)"})
    threads = _threads([*timeline.stages, *timeline.transfers])
    for number, track in {number: event.track for event, number in threads.items()}.items():
        add("M", "thread_name", tid=number, args={"name": track})
    for event, number in threads.items():
        kind = "transfer" if event.device is None else "stage"
        span(event.name, kind, number, event.start, event.end, critical=event.critical)
    for op, following in pairwise([*timeline.order, -1]):
        stage = timeline.stages[timeline.stage_of[op]]
        last = following < 0 or timeline.stage_of[following] != timeline.stage_of[op]
        end = stage.end if last else float(timeline.op_starts[following])
        span(graph.ops[op].name, "op", threads[stage], timeline.op_starts[op], end, type=graph.ops[op].type)
    for device in sorted(set(timeline.device_of.tolist())):
        for time, held in zip(*timeline.memory(device), strict=True):
            add("C", f"memory of {cluster.names[device]}", ts=time * 1e6, args={"bytes": held})
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}, allow_nan=False)


def _threads(events: list[Event]) -> dict[Event, int]:
    """Spans of one thread may not overlap, so a device that runs many stages at once gets several."""
    ends: dict[str, dict[int, float]] = defaultdict(dict)
    threads, count = {}, 0
    for event in sorted(events, key=lambda event: (event.device is None, event.start, event.end)):
        free = (number for number, end in ends[event.track].items() if end <= event.start + 1e-12)
        threads[event] = number = next(free, count + 1)
        ends[event.track][number], count = event.end, max(count, number)
    return threads
