"""Distributions of problems: generated graphs on random clusters, and folders of models."""

import hashlib
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from placement.envs.costs.costing import cost_problem
from placement.envs.gym.model_families import model_problem, models_of_split
from placement.envs.gym.random_clusters import MOST_DEVICES, log_uniform, random_cluster
from placement.envs.problem.cluster import Cluster, Device, Link
from placement.envs.problem.problem import Problem
from placement.envs.problem.recorded import own_cluster
from placement.envs.simulator.growing.state import OVERLAP, REGIMES, SEQUENTIAL, STAGED, THROUGHPUT
from placement.graphs.families import FAMILIES, MIN_OPS, SPLITS, VARIANTS, generate
from placement.graphs.graph import Graph
from placement.graphs.rewrites.training_step import training_step
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, unknown
from placement.graphs.support.files import PathLike

# Variants that are nearly chains teach little, and are drawn less often.
CHANCES = {"resnet": 1, "inception": 4, "cells": 5, "densenet": 0.3, "encoder": 1, "mlp": 1, "towers": 1.5}
USUAL_CHANCE = 1.5
TRAINING_STEP_CHANCE = 0.08
ENDLESS = 10**12
KINDS = {"all": VARIANTS, **FAMILIES, **{name: (name,) for name in VARIANTS}}


@dataclass(frozen=True, eq=False)
class Problems:
    """Call it with a NumPy generator to draw a problem. `problems[i]` is always the same one."""

    variants: tuple[str, ...]
    split: str
    ops: tuple[int, int]
    regimes: tuple[str, ...]
    cluster: Cluster | None
    devices: int | None
    count: int | None
    models: tuple[Graph, ...] = ()  # from folders

    @cached_property
    def name(self) -> str:
        cluster = self.devices or "random" if self.cluster is None else "+".join(self.cluster.names)
        held = repr([(graph.ops, graph.tensors) for graph in self.models]).encode()
        models = [f"{len(self.models)} models {hashlib.sha256(held).hexdigest()[:8]}"] * bool(self.models)
        words = (
            "+".join([*self.variants, *models]),
            self.split,
            "-".join(map(str, self.ops)),
            "+".join(dict.fromkeys(self.regimes)),
        )
        return f"problems({', '.join(words)}, devices={cluster}, count={self.count})"

    @property
    def max_devices(self) -> int:
        if self.cluster is not None:
            return len(self.cluster)
        own = [len(own_cluster(graph) or ()) for graph in self.models]
        drawn = MOST_DEVICES + 1 if self.variants or not all(own) else 0  # one with stage caps has a host too
        return self.devices or max([drawn, *own])

    def __call__(self, rng: np.random.Generator) -> Problem:
        return self[int(rng.integers(self.count or ENDLESS))]

    def __getitem__(self, index: int) -> Problem:
        if not 0 <= index < (self.count or ENDLESS):
            raise IndexError(index)
        return (_draw if self.count is None else _draw_once)(self, index)

    def __deepcopy__(self, memo: dict) -> "Problems":
        return self  # Gymnasium copies an environment's arguments


def problems(
    family: PathLike | Sequence[PathLike] = "all",
    split: str | None = None,
    *,
    ops: int | tuple[int, int] = (50, 200),
    regime: str | Sequence[str] = "overlap",
    cluster: Cluster | None = None,
    devices: int | None = None,
    count: int | None = None,
) -> Problems:
    """A distribution over generated graphs of about `ops` ops, each on a random cluster.

    Some clusters have launch costs, shared cores, tight memory, or speeds that differ by op type.
    `family` and `regime` are a name, several, or "all". Fix the `cluster`, or only the number of `devices`.
    With `count` there are that many problems, which are kept once drawn. The `split` is by default "train".
    A folder of models is a family too, with a problem for each model, on its own devices if it has any.
    """
    names = [family] if isinstance(family, str | os.PathLike) else list(family)
    folders = list(filter(is_folder, names))
    generated = [os.fspath(name) for name in names if name not in folders]
    variants = _expand("graph family or folder", generated, KINDS) if generated or not folders else ()
    regimes = _expand("regime", regime, {"all": REGIMES, **{name: (name,) for name in REGIMES}})
    if split not in (None, *SPLITS):
        raise InputError(unknown("split", split, SPLITS))
    low, high = ops if isinstance(ops, tuple | list) else (ops, ops)
    if not MIN_OPS <= low <= high:
        raise InputError(f"ops must be a size or a range of sizes from {MIN_OPS} up, not {ops!r}")
    if (devices is not None and devices < 2) or (count is not None and count < 1):
        raise InputError("devices must be 2 or more, and count 1 or more")
    if cluster is not None and (devices is not None or not set(regimes) <= {"overlap", "throughput"}):
        raise InputError("a cluster fixes its own devices and regime; only the regime throughput adds to it")
    models = tuple(graph for folder in folders for graph in _load_folder(folder, split))
    count = count or (None if variants else len(models))
    return Problems(variants, split or "train", (low, high), regimes, cluster, devices, count, models)


def is_folder(family: PathLike) -> bool:
    """A generated family's name wins over a folder's; `./cnn` names the folder."""
    return family not in KINDS and os.path.isdir(family)


def _load_folder(folder: PathLike, split: str | None) -> Iterator[Graph]:
    from placement.graphs.load import load_graph

    if not (paths := models_of_split(folder, split)):
        raise InputError(f"{folder}: has no model for the split {split or 'train'!r}")
    for path in paths:
        progress.report(f"loading {path}")
        yield load_graph(path)


def _expand(kind: str, names: str | Sequence[str], known: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names or [""]:
        if name not in known:
            raise InputError(unknown(kind, name, known))
    return tuple(member for name in names for member in known[name])


def _draw(problems: Problems, index: int) -> Problem:
    rng = random.Random(f"problem/{problems.split}/{index}")
    regime = REGIMES.index(rng.choice(problems.regimes))
    turn, is_generated = divmod(index, 2) if problems.variants else (index, 0)
    if problems.models and not is_generated:
        model, seed = problems.models[turn % len(problems.models)], f"{problems.split}/{index}"
        return model_problem(model, problems.cluster, problems.devices, REGIMES[regime], seed)
    objective = "throughput" if regime == THROUGHPUT else "latency"
    (variant,) = rng.choices(
        problems.variants, [CHANCES.get(name, USUAL_CHANCE) for name in problems.variants]
    )
    ops = round(log_uniform(rng, *problems.ops))
    if rng.random() < TRAINING_STEP_CHANCE and ops >= 2 * MIN_OPS:
        graph = training_step(generate(variant, problems.split, index, ops // 2))
    else:
        graph = generate(variant, problems.split, index, ops)
    if problems.cluster is not None:
        return cost_problem(graph, problems.cluster, objective=objective)

    # Recorded profiles are noisy.
    noise = np.random.default_rng(rng.getrandbits(64))
    seconds = np.array([op.seconds for op in graph.ops]) * noise.lognormal(0, 0.6 * rng.random(), len(graph))
    count = problems.devices or (2 if regime == SEQUENTIAL and rng.random() < 0.7 else None)
    cluster = random_cluster(f"{problems.split}/{index}", count, 0.6 if regime == SEQUENTIAL else None)
    cluster = _scale_links(
        cluster, graph, seconds.sum(), (0.1, 2) if regime == SEQUENTIAL else (0.1, 12), rng
    )
    if problems.devices is None and regime != SEQUENTIAL and rng.random() < 0.1:
        cluster = _share_cores(cluster, rng)
    cluster = _add_limits(cluster, graph, regime, float(seconds.mean()), problems.devices is None, rng)
    costs = seconds[:, None] / [device.speed for device in cluster.devices]
    if regime == SEQUENTIAL or rng.random() < 0.2:
        costs = costs * _speeds_by_type(graph, len(cluster), rng, noise)
    return cost_problem(graph, cluster, costs=costs, objective=objective)


_draw_once = lru_cache(maxsize=4096)(_draw)


def _speeds_by_type(graph: Graph, devices: int, rng: random.Random, noise: np.random.Generator) -> np.ndarray:
    """(ops, devices) factors. No device is slower by one factor for all ops, and some lack a type of op."""
    types, type_of = np.unique([op.type for op in graph.ops], return_inverse=True)
    by_type = noise.lognormal(0, rng.uniform(0.2, 0.9), (len(types), devices))
    if rng.random() < 0.25:
        by_type[rng.randrange(len(types)), :-1] = np.inf
    return by_type[type_of] * noise.lognormal(0, rng.uniform(0, 0.5), (len(graph), devices))


def _scale_links(
    cluster: Cluster, graph: Graph, work: float, shares: tuple[float, float], rng: random.Random
) -> Cluster:
    """Moving every tensor once takes a share of the graph's work from this range."""
    default = cluster.link or Link()
    factor = graph.arrays.op_output_bytes.sum() / (work * log_uniform(rng, *shares) * default.bandwidth)
    pairs = {pair: replace(link, bandwidth=link.bandwidth * factor) for pair, link in cluster.pairs.items()}
    return replace(cluster, link=replace(default, bandwidth=default.bandwidth * factor), pairs=pairs)


def _share_cores(cluster: Cluster, rng: random.Random) -> Cluster:
    """A processor used whole, or a core at a time."""
    cores = tuple(range(rng.choice([2, 2, 4])))
    speed = len(cores) ** -rng.uniform(0.3, 1)
    parts = [Device(f"core{core}", speed=speed, cores=(core,)) for core in cores]
    link = cluster.link or Link()
    return Cluster([Device("cpu", cores=cores), *parts], replace(link, bandwidth=link.bandwidth * 8))


def _add_limits(
    cluster: Cluster, graph: Graph, regime: int, mean_seconds: float, may_add_host: bool, rng: random.Random
) -> Cluster:
    devices = list(cluster.devices)
    shares_cores = bool(devices[0].cores)
    if shares_cores or rng.random() < 0.2:
        launch = mean_seconds * log_uniform(rng, 0.05, 4)
        devices = [replace(device, launch=launch * rng.uniform(0.7, 1.4)) for device in devices]
    capped = not shares_cores and regime in (STAGED, THROUGHPUT) and rng.random() < 0.55
    if not shares_cores and rng.random() < (
        0.8 if capped else 0.1 if regime in (OVERLAP, SEQUENTIAL) else 0.3
    ):
        arrays = graph.arrays
        largest = float((arrays.op_weight_bytes + arrays.op_input_bytes + arrays.op_output_bytes).max())
        if regime == THROUGHPUT and not arrays.state_bytes.any():
            largest *= 2 * len(devices)  # room for the requests in flight
        memory = 1.5 * largest + graph.weight_bytes * log_uniform(rng, 1.05, 3) / len(devices)
        devices = [replace(device, memory=memory) for device in devices]
    if capped:
        devices = [replace(device, max_stages=rng.choice([1, 1, 1, 2])) for device in devices]
        devices = devices if may_add_host else devices[:-1]
        devices.append(Device("cpu", speed=log_uniform(rng, 0.03, 0.2), parallel=rng.random() < 0.5))
    via_host = rng.random() < {STAGED: 0.8 if capped else 1, OVERLAP: 0}.get(regime, 0.4)
    names = {device.name for device in devices}
    return replace(
        cluster,
        devices=devices,
        pairs={pair: link for pair, link in cluster.pairs.items() if names.issuperset(pair)},
        transfers="host" if via_host else "links",
        execution="sequential" if regime == SEQUENTIAL else "concurrent",
    )
