"""The main job on real input: place with only --dim, export, and serve padded sentences.

    python -m benchmarks.real_requests

Outputs are held against each original file on ONNX Runtime. MiniLM then runs whole on OpenVINO, with and
without the checks of each call.
"""

import runpy
import tempfile
from pathlib import Path

import numpy as np

import placement as pl
from benchmarks.common import print_table
from benchmarks.real_models import command, dim_flags, empty_profile_cache, locate
from benchmarks.rivals import onnxruntime_call
from placement.envs.executors.runner.limits import first_outside
from placement.envs.measure.comparison import compare_outputs
from placement.envs.measure.timer import time_interleaved

RANGES = {"batch_size": (1, 4), "sequence_length": (4, 32)}
SENTENCES = [
    "Where does each op run?",
    "A plan is kept only if it measures faster, and gives the same values as the original model.",
    "Yes.",
    "Two towers share no weights, so each can have a core of its own.",
]


def requests():
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for count in range(1, len(SENTENCES) + 1):
        yield dict(
            tokenize(SENTENCES[-count:], padding=True, return_tensors="np", return_token_type_ids=True)
        )


def largest_error(serve, files):
    prefixes = [f"{Path(file).stem}/" * (len(files) > 1) for file in files]
    originals, errors = list(map(onnxruntime_call, files)), []
    for tokens in requests():
        found = serve({prefix + name: x for prefix in prefixes for name, x in tokens.items()})
        expected = dict(zip(found, (x for run in originals for x in run(tokens)), strict=True))
        errors.append(compare_outputs(found, expected).largest_error)
    return f"{max(errors):.1e}"


def exported(spec, folder):
    files, _ = locate(spec)
    command("place", *files, *dim_flags(RANGES), "-o", folder / "plan.json")
    command("export", *files, folder / "plan.json", "--to", "onnx", "-o", folder / "out")
    devices = ", ".join(stage.device for stage in pl.load_plan(folder / "plan.json").stages)
    with runpy.run_path(str(folder / "out" / "placed_model.py"))["PlacedModel"]() as model:
        return [spec, devices, largest_error(model, files)]


def on_openvino():
    (file,), _ = locate("minilm")
    graph, tokens = pl.load_graph(file, dims=RANGES), next(requests())
    with pl.compile_plan(graph, pl.Plan([pl.Stage("cpu", tuple(graph.position))])) as model:
        error = largest_error(model, [file])
        (stage,) = model.runner.stages
        checked, bare = stage.new_call(), stage.new_call()
        checked(dict(tokens))

        def checks():
            first_outside(checked._before, tokens)
            first_outside(checked._after, {name: checked._value(name) for name in checked._after})

        timed = time_interleaved(
            [lambda: checked(dict(tokens)), lambda: bare._infer(dict(tokens)), checks], 4.0
        )
    with_checks, without, alone = timed
    print(f"\nMiniLM whole on OpenVINO: largest error {error}.")
    print(f"{np.size(tokens['input_ids'])} tokens take {without.seconds * 1e3:.1f} ms unchecked,", end=" ")
    print(f"and {without.speedup_over(with_checks):.3f} times that with the checks.")
    print(f"With warm caches, the checks alone take {alone.seconds * 1e6:.0f} us.")


def main():
    empty_profile_cache()
    with tempfile.TemporaryDirectory() as folder:
        rows = (exported(spec, Path(folder)) for spec in ("minilm", "minilm+reranker"))
        print_table(["Models", "Stages on", "Largest error"], rows)
    on_openvino()


if __name__ == "__main__":
    main()
