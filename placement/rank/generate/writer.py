"""Drawing configurations for each program, and writing their timings as a layout and a tile collection."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from placement.envs.measure.workers import Pool
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, PlacementError, unknown
from placement.graphs.support.files import PathLike, check_writable, naming
from placement.rank.configs import ConfigGraph
from placement.rank.dataset import save_configs
from placement.rank.generate.hlo import COLUMNS, MAX_RANK
from placement.rank.generate.programs import NAMES
from placement.rank.generate.trials import CompileConfig, ProgramOutline, describe, time_trial
from placement.tune.jobs.space import flags_for

FOLDERS = {"layout": "layout/cpu/random", "tile": "tile/cpu"}
VALID_EVERY = 4  # one program in this many goes to the valid split, and the others to train
FLAGS_CHANGED = 2  # in a tile configuration, on average
TRIAL_SECONDS = 120

# CPU time on one thread hardly depends on what else the machine is doing.
_ONE_THREAD = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0"}

Drawn = tuple[CompileConfig, np.ndarray]  # a configuration, and its row in the file


@dataclass(frozen=True)
class Written:
    path: Path
    nodes: int
    configs: int
    failures: list[str]  # of the trials that were left out
    spread: float  # the slowest measured time over the fastest


def _configurable(program: ProgramOutline) -> dict[int, int]:
    """Node -> its place among the arguments and results."""
    nodes = [*program.graph.parameters, *program.graph.results]
    return {node: place for place, node in enumerate(nodes) if 1 < program.ranks[place] <= MAX_RANK}


def _draw_layout(program: ProgramOutline, random: np.random.Generator | None) -> Drawn:
    layouts = [tuple(reversed(range(rank))) for rank in program.ranks]
    places = _configurable(program).values()
    row = np.full((len(places), MAX_RANK), -1, np.int8)
    for slot, place in enumerate(places):
        if random is not None and random.random() < 2 / 3:
            layouts[place] = tuple(random.permutation(program.ranks[place]).tolist())
        row[slot, : program.ranks[place]] = layouts[place]
    return CompileConfig(layouts=layouts), row


def _draw_tile(
    program: ProgramOutline, space: dict[str, list[Any]], random: np.random.Generator | None
) -> Drawn:
    chunk, flags = program.batch, {}
    if random is not None:
        chunk = 2 ** int(random.integers(program.batch.bit_length()))
        changed = [flag for flag in space if random.random() < FLAGS_CHANGED / len(space)]
        flags = {flag: space[flag][random.integers(len(space[flag]))] for flag in changed}
    taken = [flags.get(flag) == value for flag, values in space.items() for value in values]
    row = np.array([chunk, program.batch // chunk, chunk == program.batch, *taken], np.float32)
    return CompileConfig(chunk=None if chunk == program.batch else chunk, flags=flags), row


def _distinct(
    draw: Callable[[np.random.Generator | None], Drawn], count: int, seed: list[int]
) -> list[Drawn]:
    """The default first. A small space gives fewer than `count`."""
    random = np.random.default_rng(seed)
    found: dict[bytes, Drawn] = {}
    for attempt in range(50 * count):
        trial, row = draw(random if attempt else None)
        found.setdefault(row.tobytes(), (trial, row))
        if len(found) == count:
            break
    return list(found.values())


def generate(folder: PathLike, names: Sequence[str] | None, count: int, seed: int) -> Iterator[Written]:
    """Time `count` configurations of each kind for each program, and yield each file once it is written."""
    if strays := [name for name in names or () if name not in NAMES]:
        raise InputError(unknown("program", strays[0], NAMES))
    if count < 2:
        raise InputError(f"ranking needs 2 configurations or more, not {count}")
    space = {flag: list(values) for flag, values in flags_for("cpu").items()}
    columns = {
        "layout": COLUMNS,
        "tile": f"{COLUMNS}+flags-{hashlib.sha256(repr(space).encode()).hexdigest()[:8]}",
    }
    with Pool(1, env=_ONE_THREAD) as pool:
        for name in dict.fromkeys(names or NAMES):
            number = NAMES.index(name)
            split = "valid" if number % VALID_EVERY == VALID_EVERY - 1 else "train"
            paths = {kind: Path(folder, place, split, f"{name}.npz") for kind, place in FOLDERS.items()}
            for path in paths.values():
                with naming(path.parent):
                    path.parent.mkdir(parents=True, exist_ok=True)
                check_writable(path)
            program = pool.run(describe, name, timeout=TRIAL_SECONDS).unwrap()
            draws = {"layout": partial(_draw_layout, program), "tile": partial(_draw_tile, program, space)}
            for kind, path in paths.items():
                rows, seconds, failures = _time_all(pool, name, _distinct(draws[kind], count, [seed, number]))
                ratios = seconds[:, 0] / seconds[:, 1]
                # A layout file has no normalisers, so the default's drift is taken out of its runtimes.
                runtimes = seconds[:, 0] if kind == "tile" else ratios * np.median(seconds[:, 1])
                nodes = None if kind == "tile" else np.array(list(_configurable(program)))
                features, opcodes, edges, _, _ = program.graph
                graph = ConfigGraph(
                    name, features, opcodes, edges, rows, nodes, runtimes * 1e9, columns[kind]
                )
                save_configs(graph, path, normalisers=seconds[:, 1] * 1e9)
                yield Written(path, len(graph.opcodes), len(graph), failures, ratios.max() / ratios.min())


def _time_all(pool: Pool, name: str, drawn: list[Drawn]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    rows, seconds, failures = [], [], []
    for number, (trial, row) in enumerate(drawn, 1):
        progress.report(f"timing {name}: configuration {number} of {len(drawn)}")
        outcome = pool.run(time_trial, name, trial, timeout=TRIAL_SECONDS)
        if outcome.ok:
            rows.append(row)
            seconds.append(outcome.value)
        else:
            failures.append(f"{trial}: {outcome.error}")
    if not rows:
        raise PlacementError(f"every configuration of {name} failed; the first was {failures[0]}")
    return np.array(rows), np.array(seconds), failures
