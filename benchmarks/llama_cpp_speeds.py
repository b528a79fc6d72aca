"""Estimates for llama.cpp against published speeds, with each GPU left out of the fit in turn.

The runs are of llama-bench: CUDA and ROCm with flash attention, Metal, and Vulkan for Intel. All are in Q4_0,
and Apple's also in Q8_0 and F16; most of those are from a build of 2023. A GPU that is left out still has
others of its generation in the fit.
"""

import argparse
import csv
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import placement as pl
from benchmarks.common import print_table
from placement.envs.costs.kernel_times import KernelTable
from placement.envs.costs.llama_cpp_times import FITTED, TERMS, groups_of, terms
from placement.graphs.formats.language.config import read_config
from placement.graphs.formats.language.model import LLAMA_CPP, PHASES
from placement.graphs.formats.language.settings import LanguageOptions, language_graph

LLAMA_2_7B = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
LLAMA_2_7B |= {"intermediate_size": 11008, "vocab_size": 32000, "max_position_embeddings": 4096}
PROMPT, MEAN_DEPTH = 512, 64  # decoding 128 tokens starts from an empty cache
FOUR = ("RTX 5090", "H100-SXM", "A100-80GB", "RTX 4090")
GUESS = np.array([2.0, 1.1, 1.5, 1.0, 1.5, 0.2])
# How hard the factors of all GPUs, a maker and a generation are held to the guess, or to 1.
HOLD = np.array([0.03, 0.1, 0.15])
OUTLIER = 0.1  # a larger error counts less than its square: the runs are of many builds and machines


@dataclass(frozen=True)
class Run:
    device: str
    groups: tuple[str, ...]
    weights: str
    phase: str
    terms: np.ndarray
    seconds: float

    def estimate(self, factors: dict[str, list[float]]) -> float:
        return float(np.prod([factors[x] for x in self.groups if x in factors], axis=0) @ self.terms)


@cache
def kernels_of(weights: str, phase: str) -> KernelTable:
    tokens, options = (
        PROMPT if phase == "prompt" else MEAN_DEPTH,
        LanguageOptions(weights, None, LLAMA_CPP, phase),
    )
    graph = language_graph(read_config("llama.json", LLAMA_2_7B), {"context": tokens}, {}, options)
    return KernelTable([kernel for op in graph.ops[1:] for kernel in op.kernels])


def read_runs() -> list[Run]:
    lines, runs = Path(__file__).with_suffix(".csv").read_text().splitlines(), []
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        device = pl.Device("gpu", model=row["device"])
        for phase in PHASES:
            summed = terms(kernels_of(row["weights"], phase), device).sum(axis=1)
            seconds = (PROMPT if phase == "prompt" else 1) / float(row[phase])
            runs.append(Run(row["device"], groups_of(device), row["weights"], phase, summed, seconds))
    return runs


def fit(runs: list[Run]) -> dict[str, list[float]]:
    levels = {group: level for run in runs for level, group in enumerate(run.groups)}
    member = np.array([[group in run.groups for group in levels] for run in runs], float)
    shares = np.array([GUESS * run.terms / run.seconds for run in runs])
    hold = np.repeat(HOLD[[*levels.values()]], len(TERMS))

    def parts(logs: np.ndarray) -> np.ndarray:
        return shares * np.exp(member @ logs.reshape(-1, len(TERMS)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.append(np.log(parts(logs).sum(axis=1)), hold * logs)

    def slopes(logs: np.ndarray) -> np.ndarray:
        each = parts(logs) / parts(logs).sum(axis=1, keepdims=True)
        return np.vstack([(member[:, :, None] * each[:, None]).reshape(len(runs), -1), np.diag(hold)])

    found = least_squares(residuals, np.zeros(len(hold)), slopes, loss="soft_l1", f_scale=OUTLIER, ftol=1e-5)
    factors = np.exp(found.x.reshape(-1, len(TERMS)))
    factors[0] *= GUESS
    return dict(zip(levels, factors.round(4).tolist(), strict=True))


def left_out(runs: list[Run]) -> np.ndarray:
    """Each run's estimated seconds over its measured ones, from a fit with no run of its device."""
    fits = {name: fit([run for run in runs if run.device != name]) for name in {run.device for run in runs}}
    return np.array([run.estimate(fits[run.device]) / run.seconds for run in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--refit", action="store_true", help=f"write {FITTED.name}")
    args, runs = parser.parse_args(), read_runs()
    ratios, ranges = left_out(runs), {}
    for run, ratio in zip(runs, ratios, strict=True):
        ranges.setdefault(f"{run.groups[1]} {run.weights} {run.phase}", []).append(round(1 / ratio, 2))

    def row(label: str, picked: list[bool]) -> list:
        """Of the speed, with each device counted once."""
        errors = {phase: {} for phase in PHASES}
        for run, ratio, is_picked in zip(runs, ratios, picked, strict=True):
            if is_picked:
                errors[run.phase].setdefault(run.device, []).append(abs(1 / ratio - 1))
        means = [[np.mean(each) for each in errors[phase].values()] for phase in PHASES]
        return [label, len(means[0]), *(f"{np.mean(x):.1%} ({max(x):.0%})" for x in means)]

    rows = [row("All", [True] * len(runs))]
    rows += [
        row(maker, [x.groups[1] == maker for x in runs]) for maker in dict.fromkeys(x.groups[1] for x in runs)
    ]
    rows.append(row(", ".join(FOUR), [run.device in FOUR for run in runs]))
    print_table(("GPUs, each left out", "Devices", "Decoding: mean (most)", "Prompt: mean (most)"), rows)
    if args.refit:
        parts = {"factors": fit(runs), "error": {key: [min(x), max(x)] for key, x in ranges.items()}}
        tables = (
            f' "{name}": {{\n'
            + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in part.items())
            + "\n }"
            for name, part in parts.items()
        )
        FITTED.write_text(f'{{\n "terms": {json.dumps(TERMS)},\n' + ",\n".join(tables) + "\n}\n")


if __name__ == "__main__":
    main()
