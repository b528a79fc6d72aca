"""The tables and figures of benchmarks.cross_family. Every time in them is simulated."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.common import print_table
from benchmarks.cross_family import (
    ABLATIONS,
    DESIGNS,
    FAMILIES,
    RIVAL_KINDS,
    RIVAL_SAMPLES,
    RIVALS,
    TEST_SAMPLES,
    Run,
    Scale,
)

SOURCES = (*FAMILIES, "all")


class Results:
    def __init__(self, scale: Scale, folder: Path) -> None:
        self.seeds, self.folder = range(scale.seeds), folder
        self.reference = json.loads(Run("classical", "reference", "", 0).file(folder).read_text())["seconds"]

    def finished(self, part: str, design: str, trained_on: str) -> list[Run]:
        runs = [Run(part, design, trained_on, seed) for seed in self.seeds]
        return runs if all(run.file(self.folder).exists() for run in runs) else []

    def logs(self, part: str, design: str, trained_on: str = "") -> np.ndarray:
        """(seeds, families): the mean log of latency over the reference's. NaN until every seed is done."""
        logs = np.full((len(self.seeds), len(FAMILIES)), np.nan)
        for run in self.finished(part, design, trained_on):
            seconds = json.loads(run.file(self.folder).read_text())["seconds"]
            logs[run.seed] = [np.log(np.divide(seconds[f], self.reference[f])).mean() for f in FAMILIES]
        return logs

    def matrix(self, design: str) -> np.ndarray:
        """(seeds, trained on, tested on)"""
        return np.stack([self.logs("transfer", design, source) for source in SOURCES], axis=1)

    def curves(self, part: str, design: str, trained_on: str, *keys: str) -> list[np.ndarray]:
        """For each seed, a row an update: the evaluations so far, then the keys' values."""
        files = [run.file(self.folder, "jsonl") for run in self.finished(part, design, trained_on)]
        rows = [map(json.loads, file.read_text().splitlines()) for file in files]
        return [np.array([[row[key] for key in ("evaluations", *keys)] for row in run]) for run in rows]


def margin(by_seed: np.ndarray) -> float:
    """Half of the 95% interval of the mean."""
    return stats.t.ppf(0.975, len(by_seed) - 1) * stats.sem(by_seed) if len(by_seed) > 1 else np.nan


def interval(logs: np.ndarray) -> str:
    mean = np.exp(logs.mean())
    return "not run" if np.isnan(mean) else f"{mean:.3f} ± {mean * margin(logs):.3f}"


def verdict(logs: np.ndarray, base: np.ndarray) -> str:
    if np.isnan(logs).any() or np.isnan(base).any():
        return ""
    if len(logs) < 2 or not stats.ttest_ind(logs, base, equal_var=False).pvalue < 0.05:
        return "within noise"
    return "better" if logs.mean() < base.mean() else "worse"


def by_family(name: str, logs: np.ndarray) -> list[str]:
    return [name, *(f"{value:.3f}" for value in np.exp(logs.mean(axis=0))), interval(logs.mean(axis=1))]


def method_rows(results: Results) -> Iterator[list[str]]:
    for name, label in (("single", "one device"), ("heft", "HEFT")):
        yield by_family(label, results.logs("classical", name))
    for name in ("random", "anneal"):
        yield by_family(f"{name}, {TEST_SAMPLES} evaluations", results.logs("classical", name))
        if runs := results.finished("equal-time", name, ""):
            seconds = json.loads(runs[0].file(results.folder).read_text())["policy_seconds"]
            yield by_family(
                f"{name}, hsdag's time ({seconds * 1e3:.0f} ms)", results.logs("equal-time", name)
            )
    for name in DESIGNS:
        yield by_family(name, results.logs("transfer", name, "all"))


def transfer_rows(results: Results) -> Iterator[list[str]]:
    own = np.eye(len(SOURCES), len(FAMILIES), dtype=np.bool_)
    other = ~own & (np.array(SOURCES) != "all")[:, None]
    base = results.matrix("placeto")[:, other].mean(axis=1)
    for name in DESIGNS:
        matrix = results.matrix(name)
        across = matrix[:, other].mean(axis=1)
        columns = matrix[:, own].mean(axis=1), across, matrix[:, -1].mean(axis=1)
        yield [name, *map(interval, columns), "" if name == "placeto" else verdict(across, base)]


def ablation_rows(results: Results) -> Iterator[list[str]]:
    base = results.logs("transfer", "hsdag", "all").mean(axis=1)
    yield ["hsdag", interval(base), ""]
    for name in ABLATIONS:
        logs = results.logs("transfer", name, "all").mean(axis=1)
        yield [name, interval(logs), verdict(logs, base)]


def rival_rows(results: Results) -> Iterator[list[str]]:
    """The goal of a seed is the worse of the two published designs' best plans, so both reach it."""
    for kind in RIVAL_KINDS:
        curves = {name: results.curves("rivals", name, kind, "best_predicted_seconds") for name in RIVALS}
        if not all(curves.values()):
            continue
        best = {name: np.array([run[:, 1].min() for run in runs]) for name, runs in curves.items()}
        goals = np.maximum(best["placeto-paper"], best["rnn"])
        samples, evaluations = {}, {}
        for name in ("placeto-paper", "rnn"):
            updates = [np.argmax(run[:, 1] <= goal) for run, goal in zip(curves[name], goals, strict=True)]
            samples[name] = (np.array(updates) + 1) * RIVAL_SAMPLES
            evaluations[name] = np.array([run[at, 0] for run, at in zip(curves[name], updates, strict=True)])
        ratios = [np.sort(spent["rnn"] / spent["placeto-paper"]) for spent in (samples, evaluations)]
        yield [
            kind,
            *(f"{np.median(seconds) * 1e3:.2f}" for seconds in best.values()),
            *(", ".join(f"{ratio:.2g}" for ratio in by_seed) for by_seed in ratios),
        ]


def draw_heat_map(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((3 * len(DESIGNS), 3.8), layout="constrained")
    matrices = np.exp([results.matrix(name).mean(axis=0) for name in DESIGNS])
    for axes, name, matrix in zip(
        figure.subplots(1, len(DESIGNS), sharey=True), DESIGNS, matrices, strict=True
    ):
        axes.imshow(matrix, cmap="Oranges", vmin=1, vmax=1 + 1.5 * (np.nanmax(matrices, initial=1.01) - 1))
        for (row, column), value in np.ndenumerate(matrix):
            axes.text(column, row, f"{value:.2f}", ha="center", va="center")
        axes.set_xticks(range(len(FAMILIES)), FAMILIES, rotation=30, ha="right")
        axes.set_yticks(range(len(SOURCES)), SOURCES)
        axes.set_title(name)
    figure.supylabel("trained on")
    figure.supxlabel("tested on (simulated latency over that of long annealing; lower is better)")
    figure.savefig(path, dpi=80)


def draw_curves(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    kinds = [kind for kind in RIVAL_KINDS if all(results.finished("rivals", name, kind) for name in RIVALS)]
    figure = Figure((5 + 4 * len(kinds), 3.8), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(kinds), squeeze=False)[0]

    def plot(axes, name: str, x: np.ndarray, by_seed: list[np.ndarray]) -> None:
        (line,) = axes.plot(x, np.mean(by_seed, axis=0), label=name)
        axes.fill_between(
            x, np.min(by_seed, axis=0), np.max(by_seed, axis=0), color=line.get_color(), alpha=0.15
        )

    keys = "mean_predicted_seconds", "best_predicted_seconds", "problem"
    curves = {name: runs for name in DESIGNS if (runs := results.curves("transfer", name, "all", *keys))}
    best_seen: dict[float, float] = {}  # each update is on another problem, so each needs its own yardstick
    for _, _, seconds, problem in (row for runs in curves.values() for run in runs for row in run):
        best_seen[problem] = min(seconds, best_seen.get(problem, np.inf))
    for name, runs in curves.items():
        window = np.ones(max(1, len(runs[0]) // 10))
        logs = [np.log(run[:, 1] / [best_seen[problem] for problem in run[:, 3]]) for run in runs]
        smooth = [np.exp(np.convolve(run, window / len(window), "valid")) for run in logs]
        plot(first, name, runs[0][len(window) - 1 :, 0], smooth)
    first.set(title="all families", xlabel="evaluations", ylabel="mean sample over the best seen, simulated")
    for axes, kind in zip(others, kinds, strict=True):
        for name in RIVALS:
            if runs := results.curves("rivals", name, kind, "best_predicted_seconds"):
                best = [np.minimum.accumulate(run[:, 1]) * 1e3 for run in runs]
                plot(axes, name, RIVAL_SAMPLES * np.arange(1, len(runs[0]) + 1), best)
        axes.set(title=f"one {kind} graph", xlabel="sampled placements", ylabel="best so far, simulated ms")
    for axes in (first, *others[:1]):
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=80)


def report(scale: Scale, folder: Path) -> None:
    if not Run("classical", "reference", "", 0).file(folder).exists():
        print(f"nothing is finished in {folder}")
        return
    results = Results(scale, folder)
    print(
        "Simulated latency over that of long annealing: geometric means, with 95% intervals over "
        f"{scale.seeds} seeds.\nEach policy trained for {scale.evaluations:,} evaluations, "
        f"and places with {TEST_SAMPLES}.\n"
    )
    print_table(("Method", *FAMILIES, "All four"), method_rows(results))
    print()
    sources = ("Same family", "Another family", "All families", "Another family, beside placeto")
    print_table(("Trained on:", *sources), transfer_rows(results))
    print()
    print_table(("Change", "All four", "Beside hsdag"), ablation_rows(results))
    print()
    ratios = (f"rnn's {unit} over placeto-paper's, by seed" for unit in ("samples", "evaluations"))
    print_table(("Graph", *(f"{name}, ms" for name in RIVALS), *ratios), rival_rows(results))
    draw_heat_map(results, folder / "cross-family.png")
    draw_curves(results, folder / "learning-curves.png")
    print(f"\nThe heat map and the learning curves are in {folder}")
