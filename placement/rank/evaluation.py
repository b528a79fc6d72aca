"""Scoring a ranker on configurations or graphs that it has not seen."""

import math
from typing import Any

import numpy as np

from placement.graphs.support.errors import InputError, some
from placement.rank.changes import count_changes
from placement.rank.configs import ConfigGraph
from placement.rank.corpus import Data, read, sources_of
from placement.rank.metrics import all_metrics, kendall_tau
from placement.rank.ranker import Ranker
from placement.rank.ridge import fit_ridge
from placement.rank.settings import MAX_BYTES
from placement.rank.training import train_ranker

Row = dict[str, Any]


def evaluate_ranker(
    data: Data,
    ranker: Ranker | None = None,
    *,
    holdout: float | None = None,
    max_bytes: int = MAX_BYTES,
    **settings: Any,
) -> dict[str, Any]:
    """Metrics for each graph and their means, with the kind of `split` that they come from.

    With a `ranker`, it is scored on the graphs, files, or valid split of folders. With `holdout`, one is
    trained for each graph, with the `settings` of `train_ranker`, on all but that share of its distinct
    configurations, and scored on that share.
    """
    if (ranker is None) == (holdout is None):
        raise InputError(
            "give one of the two: a trained ranker (--ranker), or a share of each graph's configurations "
            "to hold out from training (--holdout 0.3)"
        )
    if ranker is not None:
        if settings:
            raise InputError(f"the ranker is trained already, so {some(settings)} would have no effect")
        return summary([_scored(ranker, read(source, max_bytes)) for source in sources_of(data, "valid")])
    assert holdout is not None
    sources = sources_of(data, None)
    for source in sources[1:]:  # a bad file should not wait behind minutes of training
        read(source, max_bytes).split(holdout)
    return summary([train_with_holdout(read(s, max_bytes), holdout, **settings)[1] for s in sources])


def train_with_holdout(graph: ConfigGraph, holdout: float, **settings: Any) -> tuple[Ranker, Row]:
    train, test = graph.split(holdout, settings.get("seed", 0))
    ranker = train_ranker(train, **settings)
    return ranker, {
        "name": graph.name,
        "split": "configuration",
        "train_configurations": len(train),
        "configurations": len(test),
        **all_metrics(ranker.score(test), test.timed(), graph.kind),
        "ridge_kendall_tau": kendall_tau(fit_ridge(train).score(test), test.timed()),
    }


def _scored(ranker: Ranker, graph: ConfigGraph) -> Row:
    graph = graph.distinct()
    metrics = all_metrics(ranker.score(graph), graph.timed(), graph.kind)
    metrics["fewest_changes_kendall_tau"] = kendall_tau(count_changes(graph), graph.timed())
    if math.isnan(metrics["kendall_tau"]):  # nothing to order, so a top-K error of 0 would flatter
        metrics = dict.fromkeys(metrics, math.nan)
    split = "none" if graph.fingerprint in ranker.fingerprints else "graph"
    return {"name": graph.name, "split": split, "configurations": len(graph), **metrics}


def summary(rows: list[Row]) -> dict[str, Any]:
    """The split is "none" if the ranker was trained on any of the graphs."""
    means = {}
    for key in dict.fromkeys(key for row in rows for key in row if isinstance(row[key], float)):
        known = [row[key] for row in rows if not math.isnan(row.get(key, math.nan))]
        means[key] = float(np.mean(known)) if known else math.nan
    splits = {row["split"] for row in rows}
    return {"split": "none" if "none" in splits else splits.pop(), **means, "graphs": rows}
