"""Predicted decoding speed against the plans of llama-fit-params and of accelerate, and the time to plan.

Every plan is scored by `placement simulate`, so the gains are predicted and not measured.
"""

import argparse
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median

import placement as pl
from benchmarks.common import print_table
from benchmarks.language_models import command, like_real_gpus, write_config, write_model
from placement.language.arguments import setting_words, spelt_out, weight_devices
from tests import llama_cpp

MACHINES = [
    ("RTX 3060",),
    ("RTX 4090",),
    ("RTX 4090", "RTX 3060"),
    ("RTX 3060", "RTX 3090"),
    ("T4", "A100-40GB"),
    ("RTX 3090", "P100", "RTX 3060"),
]
IN_LLAMA_CPP = ("Llama-3.1-8B", "Gemma-3-27B", "Qwen3-32B", "Llama-3.3-70B", "Qwen3-30B-A3B", "Mixtral-8x7B")
IN_TRANSFORMERS = ("Llama-3.1-8B", "Gemma-3-27B", "Qwen3-32B")


def cluster_of(gpus: tuple[str, ...]) -> pl.Cluster:
    devices = [pl.Device(f"Vulkan{i}", model=model) for i, model in enumerate(gpus)]
    return pl.Cluster([*devices, pl.Device("CPU", model="CPU", memory=128e9)])


def limits_of(problem: pl.Problem) -> list[float]:
    return [device.memory - device.reserve for device in problem.cluster.devices]


def simulated(problem: pl.Problem, devices: dict[str, str], folder: Path) -> dict:
    stages = pl.plan_from(
        problem, [problem.cluster.index(devices[op.name]) for op in problem.graph.ops]
    ).stages
    pl.Plan(stages, cluster=problem.cluster).save(folder / "rival.json")
    return command("simulate", problem.graph.source.origin, folder / "rival.json")


def fit_params(problem: pl.Problem, folder: Path, env: dict) -> float:
    """Seconds a token. A block that it parts between two devices is timed as its bytes are shared."""
    room = zip(problem.cluster.names[:-1], limits_of(problem), strict=False)
    room = {name: int(limit / llama_cpp.MIB) for name, limit in room}
    free = {name: mib * llama_cpp.MIB for name, mib in room.items()}
    margins = ",".join(str(llama_cpp.free_mib() - mib) for mib in room.values())
    asked = ["-m", problem.graph.source.origin, *setting_words(problem.graph), "-dev", ",".join(room)]
    words = spelt_out(
        problem.graph, llama_cpp.run("llama-fit-params", *asked, "-fitt", margins, env=env), free
    )
    devices, parted = {}, []
    for name, shares in weight_devices(problem.graph, [*asked, *words]).items():
        (devices[name], _), *others = shares.most_common()
        parted += [(name, other, size / shares.total()) for other, size in others]

    def seconds(changes: dict[str, str]) -> float:
        return simulated(problem, devices | changes, folder)["predicted_token_seconds"]

    whole = seconds({})
    return whole + sum(share * (seconds({op: other}) - whole) for op, other, share in parted)


def accelerate(problem: pl.Problem, balanced: bool, folder: Path) -> float:
    """Seconds a token. accelerate counts no cache, so a GPU that overflows is given less until it fits."""
    import torch
    from accelerate.utils import get_balanced_memory, infer_auto_device_map
    from transformers import AutoConfig, AutoModelForCausalLM

    logging.getLogger("accelerate").setLevel(logging.ERROR)  # it warns that the GPUs are absent
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(problem.graph.source.origin))
    limits, names = limits_of(problem), problem.cluster.names
    memory = dict(zip([*range(len(names) - 1), "cpu"], map(int, limits), strict=True))
    options = {"no_split_module_classes": list(model._no_split_modules), "dtype": torch.bfloat16}
    while True:
        given = get_balanced_memory(model, dict(memory), **options) if balanced else dict(memory)
        device_map = infer_auto_device_map(model, given, clean_result=False, **options)
        devices = {}
        for op in problem.graph.ops:
            layer = f"model.layers.{op.name.split('.')[1]}" if "." in op.name else None
            path = layer or {"embedding": "model.embed_tokens", "head": "lm_head"}[op.name]
            to = next(to for key, to in device_map.items() if f"{path}.".startswith(f"{key}.") or not key)
            devices[op.name] = "CPU" if to == "cpu" else names[to]
        found = simulated(problem, devices, folder)
        if found["feasible"]:
            return found["predicted_token_seconds"]
        for gpu, name in enumerate(names[:-1]):
            memory[gpu] -= 2**28 * (found["devices"][name]["peak_bytes"] > limits[gpu])


def compare(models: dict[str, Path], rivals: dict, ratios: dict[str, list[float]]) -> Iterator[list]:
    for name, path in models.items():
        for gpus in MACHINES:
            problem = pl.Problem(pl.load_graph(path), cluster_of(gpus))
            ours = pl.place(problem).results["predicted_token_seconds"]
            for rival, seconds in rivals.items():
                ratios.setdefault(rival, []).append(seconds(problem) / ours)
            yield [name, " + ".join(gpus), f"{1 / ours:.1f}", *(f"{ratios[x][-1]:.3f}" for x in rivals)]


def time_command(folder: Path, repeats: int = 5) -> None:
    devices = ("RTX 3060", "RTX 4090", "A100-40GB")
    text = "".join(f'[[device]]\nname = "CUDA{i}"\nmodel = "{model}"\n' for i, model in enumerate(devices))
    (folder / "gpus.toml").write_text(text)
    words = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "placement",
        "place",
        write_config(folder, "Llama-3.3-70B"),
    ]
    words += ["--cluster", folder / "gpus.toml", "-o", folder / "plan.json", "--weights"]
    rows = []
    for weights in ("int4", "q4_k_m"):
        times = []
        for repeat in range(repeats):  # each with no compiled code in its cache
            env = os.environ | {"NUMBA_CACHE_DIR": str(folder / f"{weights}{repeat}")}
            started = time.perf_counter()
            done = subprocess.run([*words, weights], env=env, capture_output=True, text=True, check=True)
            times.append(time.perf_counter() - started)
        rows.append(
            (weights, f"{median(times):.2f}", f"{max(times):.2f}", bool(re.search(r"\btorch\b", done.stderr)))
        )
    print_table(("70B weights", "Median seconds", "Most", "Imports torch"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("llama.cpp", "accelerate", "time"))
    part, ratios = parser.parse_args().part, {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if part == "time":
            time_command(folder)
            return
        if part == "llama.cpp":
            env = like_real_gpus(folder)
            models = {model: write_model(folder, model) for model in IN_LLAMA_CPP}
            rivals = {"its own fit": lambda problem: fit_params(problem, folder, env)}
        else:
            models = {model: write_config(folder, model) for model in IN_TRANSFORMERS}
            rivals = {
                "auto": lambda problem: accelerate(problem, True, folder),
                "sequential": lambda problem: accelerate(problem, False, folder),
            }
        header = ("Model", "GPUs", "Tokens a second", *(f"Gain on {rival}" for rival in rivals))
        print_table(header, compare(models, rivals, ratios))
    print()
    rows = (
        (
            rival,
            len(x),
            f"{geometric_mean(x):.3f}",
            f"{min(x):.3f}",
            f"{max(x):.3f}",
            sum(y < 0.9999 for y in x),
        )
        for rival, x in ratios.items()
    )
    print_table(("Rival", "Cases", "Mean gain", "Least", "Most", "Cases lost"), rows)


if __name__ == "__main__":
    main()
