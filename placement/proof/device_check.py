"""A small model split over each pair of real devices: do its outputs match, and does the prediction hold?"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from placement.envs.costs.costing import cost_problem
from placement.envs.executors import find_backend, unsplit_plan
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan, Stage
from placement.envs.simulator import simulate
from placement.graphs.formats.traced.sources import trace
from placement.graphs.graph import Graph
from placement.graphs.load import load_graph
from placement.graphs.support import progress
from placement.graphs.support.errors import PlacementError

ROWS, WIDTH = 64, 256
SECONDS_A_PAIR = 0.05
ONNX_TEXT = f"""<ir_version: 8, opset_import: ["": 17]>
check (float[{ROWS}, {WIDTH}] x) => (float[{ROWS}, {WIDTH}] y) {{
    a0 = MatMul(x, w0)  a1 = Tanh(a0)  a2 = MatMul(a1, w1)  a3 = Tanh(a2)
    b0 = MatMul(x, w2)  b1 = Tanh(b0)  b2 = MatMul(b1, w3)  b3 = Tanh(b2)
    y = Add(a3, b3)
}}"""


@dataclass(frozen=True)
class PairCheck:
    devices: list[str]
    outputs_match: bool = False
    measured_seconds: float | None = None
    predicted_seconds: float | None = None
    prediction_error: float | None = None  # (predicted - measured) / measured
    precisions: dict[str, str] = field(default_factory=dict)
    noisy: bool = False
    error: str | None = None


def run_same_models(first: Device, second: Device) -> bool:
    return not set(find_backend(first.backend).FORMATS).isdisjoint(find_backend(second.backend).FORMATS)


def check_pairs(devices: Sequence[Device]) -> Iterator[PairCheck]:
    """Each pair that can share a model; a device with no partner is split with itself."""
    # The check is of the device, so one that computes only in f16 may.
    devices = [
        replace(d, precision="f16") if (d.target or "").upper().startswith("NPU") else d for d in devices
    ]
    for model_format in dict.fromkeys(map(_format_of, devices)):
        graph = two_towers(model_format)
        group = [device for device in devices if _format_of(device) == model_format]
        pairs: list[Sequence[Device]] = list(combinations(group, 2))
        checks = [_run(graph, pair) for pair in pairs or [group]]
        yield from _with_predictions(graph, group, checks)


def _format_of(device: Device) -> str:
    return find_backend(device.backend).FORMATS[0]


def _tower_each(graph: Graph, names: Sequence[str]) -> Plan:
    ops, half = tuple(graph.position), len(graph) // 2
    first, second = names[0], names[-1]
    return Plan([Stage(second, ops[:half]), Stage(first, ops[half:-1]), Stage(first, ops[-1:])])


def _run(graph: Graph, pair: Sequence[Device]) -> PairCheck:
    names = [device.name for device in pair]
    progress.report(f"checking {' and '.join(names)}")
    host, plan = Device("host", backend=pair[0].backend, target="cpu"), _tower_each(graph, names)
    with Stopwatch(graph, Cluster([*pair, host])) as stopwatch:
        expected, found = stopwatch.outputs(unsplit_plan(graph, host.name)), stopwatch.outputs(plan)
        if not (expected.ok and found.ok):
            return PairCheck(names, error=expected.error or found.error)
        (timed,) = stopwatch.measure([plan], seconds=SECONDS_A_PAIR)
    if not timed.ok:
        return PairCheck(names, error=timed.error)
    matches = found.value.compare(expected.value).matches
    return PairCheck(names, matches, timed.seconds, precisions=found.value.precisions, noisy=timed.is_noisy)


def _with_predictions(
    graph: Graph, devices: Sequence[Device], checks: list[PairCheck]
) -> Iterator[PairCheck]:
    """From one profile of the devices that ran, taken as `place` takes it."""
    ran = {name for check in checks if check.measured_seconds for name in check.devices}
    problem = cache(
        lambda: cost_problem(graph, Cluster([device for device in devices if device.name in ran]))
    )
    for check in checks:
        if measured := check.measured_seconds:
            try:
                predicted = simulate(problem(), _tower_each(graph, check.devices)).latency
                check = replace(check, predicted_seconds=predicted, prediction_error=predicted / measured - 1)
            except PlacementError as error:
                check = replace(check, error=f"no prediction: {error}")
        yield check


def two_towers(model_format: str) -> Graph:
    """Products of matrices, so it is not the elementwise chain that launches and links are fitted to."""
    rng = np.random.default_rng(0)
    weights = list(rng.standard_normal((4, WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5))
    x = rng.standard_normal((ROWS, WIDTH), np.float32)
    if model_format == "onnx":
        return _load_onnx(weights)
    if model_format == "jax":
        from jax.numpy import asarray, tanh
    else:
        from torch import as_tensor as asarray  # type: ignore[assignment]
        from torch import tanh  # type: ignore[assignment]
    w0, w1, w2, w3 = map(asarray, weights)

    def check(x: Any) -> Any:
        return tanh(tanh(x @ w0) @ w1) + tanh(tanh(x @ w2) @ w3)

    return trace(check, (asarray(x),), {})


def _load_onnx(weights: Sequence[np.ndarray]) -> Graph:
    import onnx.parser

    model = onnx.parser.parse_model(ONNX_TEXT)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights))
    with tempfile.TemporaryDirectory(prefix="placement-") as folder:
        onnx.save(model, Path(folder, "check.onnx"))
        return load_graph(Path(folder, "check.onnx"))
