"""Measured gains of `placement place` over the faster of plain OpenVINO and plain ONNX Runtime.

    python -m benchmarks.measured_gain                # the zoo, the onnx wheel's classic CNNs, and MiniLM
    python -m benchmarks.measured_gain minilm@batch_size=8,sequence_length=16 minilm+reranker

The command places each model with its defaults. The plan is then timed in turn with the original file on
each runtime's own API. For a pair of models, the rival runs one after the other, each on either runtime.
"""

import argparse
import itertools
import runpy
import tempfile
from pathlib import Path

import numpy as np

import placement as pl
from benchmarks.common import RUNS, print_table
from benchmarks.real_models import CLASSIC, ZOO, command, dim_flags, empty_profile_cache, locate
from benchmarks.rivals import gains, onnxruntime_call, openvino_call, time_in_turns

RUNTIMES = ("OpenVINO", "ONNX Runtime")


def example_inputs(graph):
    """Ones. A Piper voice also needs its text's length, and is kept from drawing noise."""
    inputs = {name: np.ones(graph.tensors[name].shape, graph.tensors[name].dtype) for name in graph.inputs}
    for name in inputs:
        if name.endswith("input_lengths"):
            inputs[name] *= inputs[name.removesuffix("_lengths")].shape[1]
        elif name.endswith("scales"):
            inputs[name] *= np.float32([0, 1, 0])
    return inputs


def as_file(model, graph, folder):
    """A zoo model has no file, so it is exported whole."""
    if not model.startswith("zoo:"):
        return model
    pl.Plan([pl.Stage("ort-cpu", tuple(graph.position))]).save(folder / "whole.json")
    command("export", model, folder / "whole.json", "--to", "onnx", "-o", folder / "whole")
    return str(next((folder / "whole").glob("*.onnx")))


def rival_calls(files, inputs):
    """By the file's position and the runtime. One that cannot run a model is left out."""
    calls = {}
    for number, file in enumerate(files):
        prefix = f"{Path(file).stem}/" if len(files) > 1 else ""
        own = {name.removeprefix(prefix): array for name, array in inputs.items() if name.startswith(prefix)}
        calls[f"{number} ONNX Runtime"] = lambda run=onnxruntime_call(file), own=own: run(own)  # noqa: B008
        try:
            run = openvino_call(file, {name: array.shape for name, array in own.items()})
            run(own)
        except RuntimeError:
            continue
        calls[f"{number} OpenVINO"] = lambda run=run, own=own: run(own)
    return calls


def study(spec, args, folder):
    models, dims = locate(spec)
    graph, path = pl.load_graph(models, dims=dims), RUNS / "gain" / f"{spec.replace('/', '-')}.json"
    inputs = example_inputs(graph)
    if not args.saved:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "inputs.npz", **inputs)
        given = ["--inputs", folder / "inputs.npz"] * ("piper" in spec)
        command("place", *models, "-o", path, *dim_flags(dims), *given)
    plan = pl.load_plan(path)
    rivals = rival_calls([as_file(model, graph, folder) for model in models], inputs)
    if args.export:
        command("export", *models, path, "--to", "onnx", "-o", folder / "export")
        placed = runpy.run_path(str(folder / "export" / "placed_model.py"))["PlacedModel"]()
    else:
        placed = pl.compile_plan(graph, plan)
    with placed:
        timed = time_in_turns({"plan": lambda: placed(inputs), **rivals}, args.seconds, args.rounds)

    totals = {"plan": timed["plan"]}
    for choice in itertools.product(RUNTIMES, repeat=len(models)):
        names = [f"{number} {runtime}" for number, runtime in enumerate(choice)]
        if timed.keys() >= set(names):
            totals[choice] = sum(timed[name] for name in names)
    shown = [totals.get(key) for key in ("plan", *((runtime,) * len(models) for runtime in RUNTIMES))]
    devices = ", ".join(sorted({stage.device for stage in plan.stages}))
    kind = "shards" if plan.rewrites else f"{len(plan.stages)} stages" if len(plan.stages) > 1 else "unsplit"
    if plan.results["baseline"] == " + ".join(stage.device for stage in plan.stages):
        kind = "unsplit"
    busy = plan.results["busy_baseline_measured_seconds"] / plan.results["busy_measured_seconds"]
    return [
        spec,
        f"{kind} on {devices}",
        *("fails" if times is None else f"{np.median(times) * 1e3:.1f}" for times in shown),
        f"{min(gains(totals).values()):.2f}x",
        f"{busy:.2f}x" if kind != "unsplit" else "",
    ]


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("models", nargs="*", default=[*ZOO, *CLASSIC, "minilm", "minilm-int8"])
    parser.add_argument("--seconds", type=float, default=4.0, help="time to measure each model")
    parser.add_argument("--rounds", type=int, default=15, help="the fewest interleaved rounds")
    parser.add_argument("--saved", action="store_true", help="only time the plans of an earlier run")
    parser.add_argument("--export", action="store_true", help="time the plan's export, and not compile_plan")
    args = parser.parse_args()
    empty_profile_cache()

    def rows():
        for spec in args.models:
            with tempfile.TemporaryDirectory() as folder:
                yield study(spec, args, Path(folder))

    times = ["Plan, ms", *(f"{runtime}, ms" for runtime in RUNTIMES)]
    print_table(["Model", "Plan", *times, "Gain", "Gain in `place`, one core busy"], rows())


if __name__ == "__main__":
    main()
