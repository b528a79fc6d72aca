"""The figures that the page's scripts draw, as JSON values."""

from collections import Counter
from typing import Any

import numpy as np

from placement.graphs.graph import Graph, Tensor
from placement.graphs.ops import BOUND, RUN
from placement.graphs.support.text import format_bytes, printable
from placement.report.language import summarise_language
from placement.report.layout import lay_out
from placement.report.limits import peaks_of
from placement.report.timeline import Event, EventTimeline

# Okabe and Ito's palette, distinct to colour-blind readers, and a purple. Grey is kept for a mix.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a800", "#6a3d9a")


def describe_devices(timeline: EventTimeline) -> list[dict[str, Any]]:
    """Colours go to the devices in use first."""
    problem, busy = timeline.problem, timeline.busy_seconds()
    ops, stages = Counter(timeline.device_of.tolist()), Counter(stage.device for stage in timeline.stages)
    peaks = peaks_of(timeline)
    turn = sorted(range(len(problem.cluster)), key=lambda device: device not in ops)
    return [
        {
            "name": printable(device.name),
            "colour": COLOURS[turn.index(index) % len(COLOURS)],
            "ops": ops[index],
            "stages": stages[index],
            "busy": float(busy[index]),
            "peak": peaks[index],
            "limit": None if device.memory is None else device.memory - device.reserve,
            "reserve": device.reserve,
            "costs": problem.costs.sources[index],
            "error": problem.costs.error[index] if problem.costs.error else None,
        }
        for index, device in enumerate(problem.cluster.devices)
    ]


def is_sized(tensor: Tensor) -> bool:
    """An empty tensor has a shape. One with neither bytes nor a shape is from a file that gives no size."""
    return tensor.nbytes > 0 or tensor.shape is not None


def size_text(tensor: Tensor) -> str:
    if not is_sized(tensor):
        return "unknown"
    if tensor.sized_by in (BOUND, RUN):
        size = format_bytes(tensor.nbytes)
        return f"at most {size}" if tensor.sized_by == BOUND else f"{size} with the example inputs"
    guessed = tensor.shape is None and tensor.dtype
    return f"unknown, taken as {format_bytes(tensor.nbytes)}" if guessed else format_bytes(tensor.nbytes)


def chart_data(timeline: EventTimeline, devices: list[dict[str, Any]]) -> dict[str, Any]:
    graph, plan = timeline.problem.graph, timeline.schedule.plan
    number = {name: index for index, name in enumerate(graph.tensors)}
    column = {name: index for index, name in enumerate(timeline.problem.cluster.names)}
    return {
        "devices": devices,
        "palette": COLOURS,
        "latency": timeline.schedule.latency,
        "ops": _ops(timeline, number),
        "policy": _policy(graph, plan.results.get("policy")),
        "shards": _shards(graph) if plan.rewrites else None,
        "tensors": {
            "name": [printable(name) for name in graph.tensors],
            "size": [size_text(tensor) for tensor in graph.tensors.values()],
            "bytes": [tensor.nbytes if is_sized(tensor) else None for tensor in graph.tensors.values()],
            "maker": graph.arrays.producer.tolist(),
        },
        "results": [number[name] for name in graph.outputs],
        "edges": graph.arrays.edges.T.tolist(),
        "stages": [
            _event(event) | {"ops": [graph.position[op] for op in stage.ops]}
            for event, stage in zip(timeline.stages, plan.stages, strict=True)
        ],
        "path": [_event(step) for step in timeline.critical_path],
        "transfers": [
            _event(event) | {"tensor": number[sent.tensor], "target": column[sent.target]}
            for event, sent in zip(timeline.transfers, timeline.schedule.transfers, strict=True)
        ],
        "crossings": [
            {
                "tensor": number[crossing.tensor],
                "source": printable(crossing.source),
                "target": printable(crossing.target),
                "seconds": crossing.seconds,
                "cut": crossing.cut_seconds,
                "critical": bool(crossing.critical),
            }
            for crossing in timeline.crossings
        ],
        "memory": [timeline.memory(index) if device["ops"] else None for index, device in enumerate(devices)],
    }


def _event(event: Event) -> dict[str, Any]:
    names = {"name": printable(event.name), "track": printable(event.track)}
    return names | {
        "device": event.device,
        "start": event.start,
        "end": event.end,
        "critical": event.critical,
    }


def _ops(timeline: EventTimeline, tensor_number: dict[str, int]) -> dict[str, Any]:
    graph = timeline.problem.graph
    # A language model's block has a second output that only stands for its working memory, so it is left out.
    outputs = slice(1 if summarise_language(timeline) else None)
    columns, rows = lay_out(graph, timeline.device_of)
    return {
        "name": [printable(op.name) for op in graph.ops],
        "type": [printable(op.type) for op in graph.ops],
        "device": timeline.device_of.tolist(),
        "stage": timeline.stage_of.tolist(),
        "seconds": timeline.op_seconds.tolist(),
        "weights": graph.arrays.op_weight_bytes.tolist(),
        "state": graph.arrays.state_bytes.tolist(),
        "inputs": [[tensor_number[name] for name in dict.fromkeys(op.inputs)] for op in graph.ops],
        "outputs": [[tensor_number[name] for name in op.outputs[outputs]] for op in graph.ops],
        "column": columns,
        "row": rows,
    }


def _shards(graph: Graph) -> list[int]:
    """Each op's shard, or -1 for those that the shards have in common."""
    from placement.graphs.rewrites.shards import shard_of  # it imports onnx

    return [(shard_of(op.name) or (-1, ""))[0] for op in graph.ops]


def _policy(graph: Graph, stored: Any) -> dict[str, list[float]] | None:
    """A learned policy's group and confidence for each op. Plans can be edited, so both are checked."""
    try:
        table = np.array([stored["groups"], stored["confidence"]], np.float64)
    except (TypeError, LookupError, ValueError):
        return None
    if table.shape != (2, len(graph)) or not np.isfinite(table).all():
        return None
    return {"groups": table[0].astype(int).tolist(), "confidence": table[1].clip(0, 1).tolist()}
