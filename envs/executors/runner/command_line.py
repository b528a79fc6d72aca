"""What `python placed_model.py` does: run the export once, and time it."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

from .errors import RunError
from .exported import ExportedModel
from .inputs import numpy_dtype


def main(load: Callable[[], ExportedModel]) -> None:
    parser = argparse.ArgumentParser(description="Run and time the placed model in this folder.")
    parser.add_argument("inputs", nargs="?", help="an .npz file with an array for each input (default: ones)")
    parser.add_argument("outputs", nargs="?", help="an .npz file to write the first run's outputs to")
    args = parser.parse_args()
    try:
        seconds = _run_and_time(load, args.inputs, args.outputs)
    except (ValueError, OSError, RunError) as error:
        parser.exit(1 if isinstance(error, RunError) else 2, f"error: {error}\n")
    print(f"measured latency: {statistics.median(seconds) * 1e3:.3f} ms (median of {len(seconds)} runs)")


def _run_and_time(
    load: Callable[[], ExportedModel], inputs_file: str | None, outputs_file: str | None
) -> list[float]:
    with load() as model:
        if inputs_file:
            inputs = dict(np.load(inputs_file))
        else:
            entries = model.manifest["inputs"].items()
            inputs = {name: np.ones(entry["shape"], numpy_dtype(entry["dtype"])) for name, entry in entries}
        outputs = model(inputs)
        if outputs_file:
            np.savez(outputs_file, **outputs)
        seconds: list[float] = []
        while len(seconds) < 5 or (len(seconds) < 200 and sum(seconds) < 1):
            start = time.perf_counter()
            model(inputs)
            seconds.append(time.perf_counter() - start)
    return seconds
