"""Estimates for named GPUs against published timings, and the time that estimating takes.

No whole model is ever fitted on. --refit learns the coefficients again and stores them, with the range of
errors seen when each GPU is left out of the fit.

NeuSight timed eager PyTorch; its models are traced from transformers. Helix timed a layer of LLaMA-2-70B in
vLLM, at a context that it did not publish.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import placement as pl
from benchmarks import estimates_fit, estimates_timings
from benchmarks.common import add_data_option, data_file, print_table
from benchmarks.estimates_fit import chip_of
from benchmarks.estimates_timings import PublishedTimes
from placement.envs.costs.estimate import error_class, estimate_costs
from placement.envs.costs.kernel_times import FITTED, Coefficients, load_fitted

EIGHT_DEVICES = ("A100-40GB", "H100-SXM", "V100", "T4", "L4", "RTX 3060", "RTX 4090", "CPU")
SCENARIOS = ("All GPUs in the fit", "Its GPU left out", "Left out, and only its rates given")


def time_estimating(ops: int = 10_000) -> None:
    kinds = [("MatMul", ["w"]), ("Add", ["b"]), ("Relu", []), ("Softmax", [])]
    nodes = [
        helper.make_node(kind, [f"x{i}", *weights], [f"x{i + 1}"])
        for i, (kind, weights) in enumerate(kinds * (ops // len(kinds)))
    ]
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [64, 256])] for i in (0, ops)]
    stored = [numpy_helper.from_array(np.ones((n, 256), np.float32), w) for w, n in (("w", 256), ("b", 1))]
    graph = pl.trace(helper.make_model(helper.make_graph(nodes, "chain", *ends, stored)))
    cluster, problem = pl.Cluster([pl.Device(name, model=name) for name in EIGHT_DEVICES]), pl.Problem
    start = time.perf_counter()
    problem(graph, cluster)
    seconds, imported = time.perf_counter() - start, "torch" in sys.modules
    print(f"{len(graph):,} ops on {len(cluster)} devices: {seconds:.2f} s; torch imported: {imported}\n")


def fit_all(
    single_ops: Sequence[PublishedTimes], layers: Sequence[PublishedTimes]
) -> dict[str | None, Coefficients]:
    """By the chip that is left out; None leaves out none."""
    complete, fits = estimates_fit.fit_single_ops(single_ops), {}
    for chip in (None, *dict.fromkeys(chip_of(each.device) for each in (*single_ops, *layers))):
        kept = [each for each in single_ops if chip_of(each.device) != chip]
        first = complete if len(kept) == len(single_ops) else estimates_fit.fit_single_ops(kept)
        fits[chip] = estimates_fit.fit_layers(
            [each for each in layers if chip_of(each.device) != chip], first
        )
    return fits


def scenarios(
    device: pl.Device, fits: dict[str | None, Coefficients]
) -> Iterator[tuple[pl.Device, Coefficients]]:
    """In the order of SCENARIOS."""
    yield device, fits[None]
    yield device, fits[chip_of(device)]
    yield replace(device, model=None, power=None), fits[chip_of(device)]


def whole_models(
    path: Path, fits: dict[str | None, Coefficients], whole: bool
) -> list[tuple[pl.Device, np.ndarray]]:
    """For each row, the estimated time over the measured one in each scenario."""
    from benchmarks.estimates_models import trace

    graphs, found = {}, []
    for row in estimates_timings.read_rows(path):
        if (key := (row["model"], int(row["tokens"]), int(row["batch"]))) not in graphs:
            graphs[key] = trace(*key, whole)
        (graph, repeats), device = graphs[key], pl.Device("gpu", model=row["device"])
        seconds = []
        for described, coefficients in scenarios(device, fits):
            fitted = {"coefficients": coefficients, "error": defaultdict(lambda: (1, 1))}
            seconds.append(repeats @ estimate_costs(graph, pl.Cluster([described]), fitted).seconds[:, 0])
        found.append((device, np.array(seconds)[:, None] / (float(row["ms"]) / 1e3)))
    return found


def calls(
    timings: Sequence[PublishedTimes], fits: dict[str | None, Coefficients]
) -> list[tuple[pl.Device, np.ndarray]]:
    def ratios(each: PublishedTimes) -> np.ndarray:
        estimates = [replace(each, device=d).estimate(c) for d, c in scenarios(each.device, fits)]
        return np.array(estimates) / each.seconds

    return [(each.device, ratios(each)) for each in timings]


def error_rows(title: str, found: Sequence[tuple[pl.Device, np.ndarray]]) -> Iterator[list[object]]:
    for chip in (None, *dict.fromkeys(chip_of(device) for device, _ in found)):
        ratios = np.hstack([ratios for device, ratios in found if chip in (None, chip_of(device))])
        errors = [f"{error:.1%}" for error in np.abs(ratios - 1).mean(axis=1)]
        yield [title, chip or "all", ratios.shape[1], *errors]


def error_ranges(
    models: Sequence[tuple[pl.Device, np.ndarray]], layers: Sequence[tuple[pl.Device, np.ndarray]]
) -> dict[str, list[float]]:
    """Measured over estimated time: of every model, and of nine in ten layers, whose times are rounded."""
    seen = defaultdict(list)
    for found, ends in ((models, [0, 1]), (layers, [0.05, 0.95])):
        pooled = defaultdict(list)
        for device, (_, named, unnamed) in found:
            pooled[error_class(device)] += list(1 / named)
            pooled["unknown power"] += list(1 / unnamed)
        for name, ratios in pooled.items():
            seen[name] += np.quantile(ratios, ends).tolist()
    return {name: [round(min(ratios), 2), round(max(ratios), 2)] for name, ratios in sorted(seen.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--refit", action="store_true", help="replace the shipped coefficients")
    parser.add_argument("--whole", action="store_true", help="trace every layer, not two; takes minutes")
    parser.add_argument("--speed", action="store_true", help="only time estimating")
    parser.add_argument(
        "--context", type=int, default=estimates_timings.HELIX_CONTEXT, help="of Helix's requests"
    )
    options = parser.parse_args()
    if options.speed:
        return time_estimating()

    single_ops = estimates_timings.read_single_ops(data_file(options.data, "neusight"))
    layers = estimates_timings.read_layers(
        data_file(options.data, "helix/llama2-70b-layer.csv"), options.context
    )
    fits = fit_all(single_ops, layers)
    if not options.refit:
        fits[None] = load_fitted()["coefficients"]
    models = whole_models(data_file(options.data, "neusight/models.csv"), fits, options.whole)
    found = {
        "Whole models": models,
        "Layer, decoding": calls([each for each in layers if each.kind == "decode"], fits),
        "Layer, prompts": calls([each for each in layers if each.kind == "prompt"], fits),
        "Single ops": calls(single_ops, fits),
    }
    rows = (row for title, ratios in found.items() for row in error_rows(title, ratios))
    print_table(["Timings", "GPU", "Rows", *SCENARIOS], rows)
    ranges = error_ranges(models, calls(layers, fits))
    print(f"\nMeasured over estimated time: {ranges}")
    if options.refit:
        FITTED.write_text(json.dumps({"coefficients": fits[None], "error": ranges}, indent=1) + "\n")


if __name__ == "__main__":
    main()
