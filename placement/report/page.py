"""The HTML page. Text and tables are written here, and the scripts draw the charts with Plotly."""

from collections import Counter
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from placement import __version__
from placement.graphs.text import format_bytes, format_seconds, printable
from placement.report.layout import lay_out
from placement.report.timeline import Event, Timeline
from placement.report.timings import Timings
from placement.report.verdict import Option, compare, verdict

# Okabe and Ito's palette, whose colours stay distinct to colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a800", "#7f7f7f")
MAX_CROSSINGS = 5000  # rows; a browser slows down with many more
SCRIPTS = ("common.js", "charts.js", "graph.js")


def render(timeline: Timeline, timings: Timings) -> str:
    problem, files = timeline.problem, resources.files(__package__)
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"seconds": format_seconds, "bytes": format_bytes}
    devices = _devices(timeline)
    return environment.from_string(files.joinpath("page.html").read_text("utf-8")).render(
        problem=problem,
        plan=timeline.schedule.plan,
        quantity="period" if problem.objective == "throughput" else "latency",
        verdict=verdict(timeline, timings),
        measured_when=timings.when,
        devices=devices,
        crossings=timeline.crossings,
        max_crossings=MAX_CROSSINGS,
        data=_chart_data(timeline, compare(timeline, timings), devices),
        version=__version__,
        style=Markup(files.joinpath("page.css").read_text("utf-8")),
        scripts=[
            Markup(get_plotlyjs()),
            *(Markup(files.joinpath(name).read_text("utf-8")) for name in SCRIPTS),
        ],
    )


def _devices(timeline: Timeline) -> list[dict[str, Any]]:
    """Colours go to the devices in use first."""
    problem, ops = timeline.problem, Counter(timeline.device_of.tolist())
    turn = sorted(range(len(problem.cluster)), key=lambda device: device not in ops)
    described = []
    for index, device in enumerate(problem.cluster.devices):
        stages = [stage for stage in timeline.stages if stage.device == index]
        described.append(
            {
                "name": printable(device.name),
                "colour": COLOURS[turn.index(index) % len(COLOURS)],
                "ops": ops[index],
                "stages": len(stages),
                "busy": sum(stage.end - stage.start for stage in stages),
                "peak": timeline.schedule.peak_memory[device.name],
                "limit": None if device.memory is None else device.memory - device.reserve,
                "costs": problem.costs.sources[index],
            }
        )
    return described


def _chart_data(timeline: Timeline, options: list[Option], devices: list[dict[str, Any]]) -> dict[str, Any]:
    graph = timeline.problem.graph
    columns, rows = lay_out(graph, timeline.device_of)
    stage_ops = np.cumsum([0, *(len(stage.ops) for stage in timeline.schedule.plan.stages)])

    def event(e: Event) -> dict[str, Any]:
        names = {"name": printable(e.name), "track": printable(e.track)}
        return names | {"device": e.device, "start": e.start, "end": e.end, "critical": e.critical}

    return {
        "devices": devices,
        "latency": timeline.schedule.latency,
        "options": [
            {"label": printable(o.label), "predicted": o.predicted, "measured": o.measured} for o in options
        ],
        "ops": {
            "name": [printable(op.name) for op in graph.ops],
            "type": [printable(op.type) for op in graph.ops],
            "device": timeline.device_of.tolist(),
            "stage": timeline.stage_of.tolist(),
            "seconds": timeline.op_seconds.tolist(),
            "weights": graph.arrays.op_weight_bytes.tolist(),
            "output": graph.arrays.op_output_bytes.tolist(),
            "column": columns,
            "row": rows,
        },
        "edges": graph.arrays.edges.T.tolist(),
        "stages": [
            event(stage)
            | {"first": timeline.order[first], "last": timeline.order[end - 1], "ops": int(end - first)}
            for stage, first, end in zip(timeline.stages, stage_ops, stage_ops[1:], strict=False)
        ],
        "path": [event(step) for step in timeline.critical_path],
        "transfers": [event(transfer) for transfer in timeline.transfers],
        "memory": [timeline.memory(index) if device["ops"] else None for index, device in enumerate(devices)],
    }
