"""A user's folder of models as a family: its splits, and its problems."""

import hashlib
import os
from dataclasses import replace

from placement.envs.costs.costing import cost_problem
from placement.envs.gym.random_clusters import random_cluster
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.problem import Problem
from placement.graphs.families import SPLITS
from placement.graphs.formats.recognition import models_in
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, naming

HELD_OUT = {"test": 4, "valid": 8}  # one model in so many


def has_splits(folder: PathLike) -> bool:
    return any(os.path.isdir(os.path.join(folder, name)) for name in SPLITS)


def models_of_split(folder: PathLike, split: str | None) -> list[str]:
    """The subfolder of that name, if it has such; otherwise a fixed share of its models. It may be empty.

    With no `split`, it is all the models that the folder does not set aside.
    """
    if has_splits(folder):
        part = os.path.join(folder, split or "train")
        return models_in(part) if os.path.isdir(part) else []
    models = models_in(folder)
    if split is None:
        return models

    def lot(model: str) -> bytes:
        """Names often run from small to large, so each split takes from all over the list."""
        return hashlib.sha256(os.fsencode(os.path.relpath(model, folder).replace(os.sep, "/"))).digest()

    drawn, count = sorted(models, key=lot), len(models)
    tested = max(count > 1, count // HELD_OUT["test"])
    held_out = tested + count // HELD_OUT["valid"]
    return sorted({"test": drawn[:tested], "valid": drawn[tested:held_out], "train": drawn[held_out:]}[split])


def model_problem(
    graph: Graph, cluster: Cluster | None, devices: int | None, regime: str, seed: str
) -> Problem:
    """On the `cluster`, or else on the file's own devices, or else on a random cluster."""
    with naming(graph.source.origin or graph.name):
        if cluster is None and (graph.source.cluster is None or devices is not None):
            cluster = replace(
                random_cluster(seed, devices),
                transfers="host" if regime == "staged" else "links",
                execution="sequential" if regime == "sequential" else "concurrent",
            )
        elif regime not in ("overlap", "throughput"):
            raise InputError(f"its own devices fix the regime, which cannot be {regime}")
        return cost_problem(graph, cluster, objective="throughput" if regime == "throughput" else None)
