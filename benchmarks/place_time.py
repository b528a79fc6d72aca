"""How long a measured `placement place` takes, with an empty profile cache and then a second time."""

import argparse

from benchmarks.common import RUNS, print_table
from benchmarks.real_models import command, dim_flags, empty_profile_cache, locate

MODELS = ("minilm", "resnet50", "inception-v3")


def row(spec, runs=2):
    models, dims = locate(spec)
    empty_profile_cache()
    words = "place", *models, *dim_flags(dims), "-o", RUNS / "place_time.json"
    return spec, *(f"{command(*words):.1f}" for _ in range(runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    args = parser.parse_args()
    RUNS.mkdir(exist_ok=True)
    row("onnx/squeezenet", runs=1)  # compiles the loops
    print_table(("Model", "Empty cache, s", "Second run, s"), map(row, args.models))


if __name__ == "__main__":
    main()
