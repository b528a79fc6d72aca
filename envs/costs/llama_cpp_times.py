"""How long llama.cpp's kernels take on a GPU: a sum of terms from its data sheet, with learned weights.

benchmarks/llama_cpp_speeds.py learns llama_cpp_times.json from published runs of llama-bench.
"""

import json
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from placement.envs.costs.kernel_times import KernelTable, peak_rate
from placement.envs.hardware.catalogue import find_model
from placement.envs.problem.cluster import Device
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.model import EXPERTS

FITTED = Path(__file__).with_suffix(".json")
TERMS = ("launch_us", "weight_traffic", "other_traffic", "unpacking", "matrix_work", "scalar_work")
PRECISIONS = {"Q4_0": (4.0, 5.3), "Q8_0": (8.0, 9.0), "F16": (16.0, 17.0)}  # by the bits of a weight


@cache
def load_speeds() -> dict[str, Any]:
    return dict(json.loads(FITTED.read_text(encoding="utf-8")))


def terms(table: KernelTable, device: Device) -> np.ndarray:
    """(TERMS, kernels) seconds. Products of quantised weights use the integer matrix units, and scale each
    block's sum on the ordinary ones, which is why cards with few of those fall far short of their peak."""
    assert device.memory_bandwidth and device.flop_rate
    traffic, products = table.nbytes / device.memory_bandwidth, table.flops * table.is_product
    weights = table.batch * table.inner * table.columns * table.is_kind["matmul"]
    return np.array(
        [
            np.full(len(traffic), 1e-6),
            traffic * table.is_product,
            traffic * ~table.is_product,
            weights / device.flop_rate,
            products / peak_rate(device, "int8"),
            products / device.flop_rate,
        ]
    )


def groups_of(device: Device) -> tuple[str, ...]:
    """Each has a factor on every term. A group that was never timed leaves the terms as they are."""
    model = find_model(device.model) if device.model else None
    return ("all", model.maker, model.generation) if model and model.maker else ("all",)


def llama_cpp_seconds(table: KernelTable, device: Device) -> np.ndarray:
    factors = load_speeds()["factors"]
    weights = np.prod([factors[group] for group in groups_of(device) if group in factors], axis=0)
    return np.asarray(weights @ terms(table, device))


def timed_precision(graph: LanguageGraph) -> str | None:
    """The one in which models like this were timed. None was a mixture of experts, or had a batch."""
    if graph.serving.batch > 1 or any(op.type == EXPERTS for op in graph.ops):
        return None
    matrices = [
        name for name, shape in graph.model.shapes.items() if name.startswith("blk.") and len(shape) > 1
    ]
    values = sum(math.prod(graph.model.shapes[name]) for name in matrices)
    bits = 8 * sum(graph.weights[name] for name in matrices) / max(values, 1)
    return next((name for name, (low, high) in PRECISIONS.items() if low <= bits <= high), None)


def llama_cpp_error(graph: LanguageGraph, device: Device) -> tuple[float, float] | None:
    """The least and most that a measured time was of the estimate, on this maker's GPUs when left out."""
    maker = find_model(device.model).maker if device.model else None
    errors: Mapping[str, list[float]] = load_speeds()["error"]
    found = errors.get(f"{maker} {timed_precision(graph)} {graph.serving.phase}")
    return (found[0], found[1]) if found else None
