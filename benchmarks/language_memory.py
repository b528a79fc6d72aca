"""Planned memory against llama.cpp's own count, for random models, contexts and memory limits.

llama-fit-params rounds down to MiB. Its software Vulkan devices are made to report a real GPU's largest
tensor. A model that llama.cpp fails on wherever it is placed is counted apart.
"""

import argparse
import tempfile
from itertools import count
from pathlib import Path

import numpy as np

import placement as pl
from benchmarks.common import print_table
from benchmarks.language_models import command, like_real_gpus
from tests import llama_cpp
from tests.gguf_files import Sizes, write_gguf

ARCHITECTURES = (
    "llama",
    "llama",
    "qwen2",
    "qwen3",
    "qwen2moe",
    "qwen3moe",
    "gemma",
    "gemma2",
    "gemma3",
    "gpt2",
)
GPUS = ("RTX 3060", "RTX 3090", "RTX 4090", "T4", "P100")


def random_sizes(rng: np.random.Generator) -> Sizes:
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    architecture, width = pick(*ARCHITECTURES), pick(256, 512, 1024, 2048, 4096)
    is_free = architecture.startswith(("gemma", "qwen3"))  # in the width of its heads
    head_width = pick(64, 128, 256) if is_free else pick(64, 128)
    heads = max(1, width // head_width) * (pick(1, 2) if is_free else 1)
    has_experts = "moe" in architecture or (architecture == "llama" and pick(True, False))
    experts, active = pick((4, 1), (8, 2), (16, 4), (64, 8)) if has_experts else (0, 0)
    inner = max(1, int(width * (pick(0.375, 0.75) if experts > 16 else pick(1, 2.5, 3.5, 4))) // 256) * 256
    return Sizes(
        architecture,
        layers=pick(4, 7, 12, 20, 33),
        width=width,
        heads=heads,
        kv_heads=heads if architecture == "gpt2" else max(1, heads // pick(1, 2, 4, 8)),
        head_width=head_width,
        inner=inner,
        vocabulary=pick(1024, 32000, 128256),
        experts=experts,
        active=active,
        shared_inner=pick(1, 4) * inner if architecture == "qwen2moe" else 0,
        window=pick(512, 1024, 4096) if architecture in ("gemma2", "gemma3") else 0,
        tied=architecture.startswith("gemma") or (architecture != "qwen2moe" and pick(True, False)),
        context=32768,
        precision=pick("F16", "Q8_0", "Q4_0", "Q4_K_M"),
    )


def random_problem(rng: np.random.Generator, path: Path) -> pl.Problem:
    """The GPUs hold from a third of the model to more than all of it, so most plans fill one."""
    write_gguf(path, random_sizes(rng))
    dims = {"context": int(2 ** rng.uniform(7, 15)), "batch": int(rng.choice([1, 1, 1, 2, 3]))}
    graph = pl.load_graph(path, dims=dims, cache=rng.choice(["f16", "f16", "q8_0", "q4_0"]))
    needed = graph.weight_bytes + sum(op.state_bytes for op in graph.ops) + 2**28
    shares = rng.dirichlet([3] * rng.integers(1, 4)) * rng.uniform(0.33, 1.5)
    gpus = [
        pl.Device(f"Vulkan{i}", model=rng.choice(GPUS), memory=needed * x, reserve=0)
        for i, x in enumerate(shares)
    ]
    return pl.Problem(graph, pl.Cluster([*gpus, pl.Device("CPU", model="CPU")]))


def counted_by_llama_cpp(model: Path, arguments: list[str], env: dict) -> dict:
    """Empty if llama.cpp fails on this model and cache with no placement given, too."""
    try:
        return llama_cpp.count(model, arguments, env)
    except AssertionError:
        try:
            llama_cpp.count(model, arguments[: arguments.index("-dev")], env)
        except AssertionError:
            return {}
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rows = []  # for each device: the counted MiB of weights, cache and working memory; the planned; the limit
    unloadable = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env, model = like_real_gpus(folder), folder / "model.gguf"
        for number in count():
            if number - unloadable == args.models:
                break
            problem = random_problem(np.random.default_rng([args.seed, number]), model)
            plan = pl.place(problem)
            plan.save(folder / "plan.json")
            exported = command(
                "export", model, folder / "plan.json", "--to", "llama.cpp", "-o", folder / "out"
            )
            counts = counted_by_llama_cpp(model, exported["arguments"], env)
            unloadable += not counts
            for device, counted in counts.items():
                planned = [*plan.results["predicted_memory"][device].values()]
                limit = problem.cluster.device(device).memory or np.inf
                rows.append([*counted, *np.divide([*planned, limit], llama_cpp.MIB), number])

    table = np.array(rows)
    counted, planned, limit, numbers = table[:, :3], table[:, 3:6], table[:, 6], table[:, 7].astype(int)
    error, is_gpu = np.abs(planned - counted)[:, :2], np.isfinite(limit)
    wrong = (error > np.maximum(2, 0.01 * counted[:, :2])).any(axis=1)
    used, share = counted.sum(axis=1) / limit, counted[:, 2] / planned[:, 2]
    results = [
        ("Models, and devices in their plans", f"{args.models}, {len(rows)}"),
        ("Further models that llama.cpp fails on, wherever they are placed", unloadable),
        ("Largest error in weights, and in cache", "{:.2f} MiB, {:.2f} MiB".format(*error.max(axis=0))),
        ("Devices off by more than 2 MiB and 1%", wrong.sum()),
        ("GPUs over their limit", (used > 1).sum()),
        ("Share of a GPU's limit in use: median, most", f"{np.median(used[is_gpu]):.1%}, {used.max():.1%}"),
        ("A GPU's working memory over the planned: median, most",
         f"{np.median(share[is_gpu]):.2f}, {share[is_gpu].max():.2f}"),
        ("The host's working memory over the planned: most", f"{share[~is_gpu].max():.2f}"),
    ]  # fmt: skip
    print_table(("By llama.cpp's count", ""), results)
    if len(odd := np.unique(numbers[wrong | (share > 1)])):
        print(f"\nThe count exceeds the plan for the models {odd.tolist()}")


if __name__ == "__main__":
    main()
