"""Training a ranker on timed configurations.

On the one graph that it was trained on, the default model is ridge regression, then with more timings kernel
ridge regression, and with still more a blend of both with the table and the network. On other graphs it
blends the network with plain and weighted counts of changed nodes, if runtimes rose with those in training.
"""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import numpy as np

from placement.envs.hardware.threads import one_thread
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, unknown
from placement.learn.divergence import DivergedError
from placement.rank.changes import WeightedChanges
from placement.rank.configs import ConfigGraph
from placement.rank.corpus import Corpus, Data
from placement.rank.optimiser import Optimiser, seeded
from placement.rank.ranker import Ranker
from placement.rank.ridge import fit_kernel_ridge, fit_ridge
from placement.rank.settings import MAX_BYTES, MEMORY_BYTES, RankerSettings
from placement.rank.stacking import choose_shares, to_weights
from placement.rank.table import fit_table, new_table

STEPS_PER_VISIT = 100  # for each graph that was read from disk, so that reading does not dominate
HELD_BACK = 5  # one graph or configuration in this many chooses the blend
MAX_HELD_GRAPHS = 32
MAX_HELD_CONFIGS = 2000  # over all graphs
STEPS_BEFORE_BLENDING = 0.7  # of the network's; in the rest it also learns from what was held back
FEW_CONFIGS = 200  # too few to choose a blend with, or to train the table
VERY_FEW_CONFIGS = 50  # too few for any model to beat ridge regression reliably
OWN_MODELS = ("ridge", "kernel", "table", "network")


def train_ranker(
    data: Data, *, max_bytes: int = MAX_BYTES, memory_bytes: int = MEMORY_BYTES, **settings: Any
) -> Ranker:
    """Train on graphs, files, or the train split of folders. The keywords are `RankerSettings`' fields.

    No file may inflate past `max_bytes`, and about `memory_bytes` of graphs are held at once. A run that
    diverges raises a PlacementError, whose `last_good` is a ranker.
    """
    known = [field.name for field in fields(RankerSettings)]
    if strays := [key for key in settings if key not in known]:
        raise InputError(unknown("setting", strays[0], known))
    chosen = RankerSettings(**settings)
    corpus = Corpus(data, chosen, max_bytes, memory_bytes)
    ranker = Ranker(chosen, corpus.schema, corpus.fingerprints, skipped=corpus.skipped)
    if chosen.model == "table" and len(corpus) > 1:
        raise InputError(f"the table model learns one graph, and {len(corpus)} were given")
    if len(corpus) == 1:
        ranker.reference = corpus.graph(0).configs[0]
    # These stand until a blend is chosen, so the ranker can score wherever training stops.
    if chosen.model == "table":
        ranker.own_weights = {"table": 1.0}
    else:
        ranker.weights = {"network": 1.0}
    try:
        with seeded(chosen.seed), one_thread():
            _fit(ranker, corpus)
    except DivergedError as error:
        error.last_good = ranker
        raise
    return ranker


def _fit(ranker: Ranker, corpus: Corpus) -> None:
    if ranker.settings.model == "table":
        _fit_table(ranker, corpus.graph(0))
    elif ranker.settings.model != "default":
        NetworkTrainer(ranker, corpus).finish()
    elif len(corpus) == 1:
        _blend_within_a_graph(ranker, corpus)
    else:
        _blend_across_graphs(ranker, corpus)


def _fit_table(ranker: Ranker, graph: ConfigGraph) -> None:
    ranker.table = new_table(graph, ranker.settings)
    fit_table(ranker.table, graph, ranker.settings)


def _blend_across_graphs(ranker: Ranker, corpus: Corpus) -> None:
    trainer = NetworkTrainer(ranker, corpus)
    order = trainer.random.permutation(len(corpus))
    held_back, rest = np.split(order, [np.clip(len(corpus) // HELD_BACK, 1, MAX_HELD_GRAPHS)])
    trainer.run(lambda: corpus.windows(trainer.random, rest), STEPS_BEFORE_BLENDING)
    held = [corpus.graph(number).thinned(MAX_HELD_CONFIGS // len(held_back)) for number in held_back]

    def scores() -> list[dict[str, np.ndarray]]:
        return [ranker.scores_by_model(graph, trainer.models) for graph in held]

    shares = choose_shares(scores(), [graph.timed() for graph in held], trainer.random)
    trainer.finish()
    ranker.weights = to_weights(shares, scores())


def _blend_within_a_graph(ranker: Ranker, corpus: Corpus) -> None:
    trainer, graph = NetworkTrainer(ranker, corpus), corpus.graph(0)
    if len(graph) < VERY_FEW_CONFIGS:
        trainer.finish()
        ranker.ridge, ranker.own_weights = fit_ridge(graph), {"ridge": 1.0}
    elif len(graph) < FEW_CONFIGS:
        trainer.finish()
        ranker.kernel, ranker.own_weights = fit_kernel_ridge(graph), {"kernel": 1.0}
    else:
        order = 1 + trainer.random.permutation(len(graph) - 1)  # the first stays, as the network's reference
        held_back, rest = np.split(order, [min(len(graph) // HELD_BACK, MAX_HELD_CONFIGS)])
        held, part = graph.take(held_back), graph.take(np.sort(np.append(rest, 0)))
        trainer.run(lambda: [[part]], STEPS_BEFORE_BLENDING)
        _fit_own_models(ranker, part)
        shares = choose_shares([ranker.scores_by_model(held, OWN_MODELS)], [held.timed()], trainer.random)
        trainer.finish()
        _fit_own_models(ranker, graph)
        ranker.own_weights = to_weights(shares, [ranker.scores_by_model(held, OWN_MODELS)])
    # No other graph shows which model carries over, so all count alike.
    sample = ranker.scores_by_model(graph.thinned(FEW_CONFIGS), trainer.models)
    ranker.weights = to_weights(dict.fromkeys(trainer.models, 1.0), [sample])


def _fit_own_models(ranker: Ranker, graph: ConfigGraph) -> None:
    progress.report("fitting ridge regression")
    ranker.ridge, ranker.kernel = fit_ridge(graph), fit_kernel_ridge(graph)
    _fit_table(ranker, graph)


class NetworkTrainer:
    """Gives a ranker the models that serve any graph, and trains them on the same batches."""

    def __init__(self, ranker: Ranker, corpus: Corpus) -> None:
        # PyG takes seconds to import, and the table model does without it.
        from placement.rank.network import RankingNetwork

        settings, statistics = ranker.settings, corpus.statistics
        self._ranker, self._corpus = ranker, corpus
        self._network = ranker.network = RankingNetwork(settings, *statistics.layers(settings.width))
        self.models = ["network", "changes"] if corpus.changes_matter else ["network"]
        parameters = list(self._network.parameters())
        if settings.model == "default" and corpus.changes_matter and statistics.layout_columns:
            ranker.weighted_changes = WeightedChanges(statistics.layers(1)[0], statistics.layout_columns)
            self.models.append("weighted_changes")
            parameters += ranker.weighted_changes.parameters()
        steps = settings.steps or 1500 + 50 * len(corpus)
        self._optimiser = Optimiser(parameters, steps, settings.learning_rate)
        self._steps_per_graph = steps if corpus.fits else min(STEPS_PER_VISIT, -(-steps // len(corpus)))
        self.random = np.random.default_rng(settings.seed)

    def finish(self) -> None:
        """Take the remaining steps, on all of the data."""
        self.run(lambda: self._corpus.windows(self.random, np.arange(len(self._corpus))), 1.0)

    def run(self, windows: Callable[[], Iterable[Iterable[ConfigGraph]]], until: float) -> None:
        """Train until that share of the steps is done. A window is the graphs that are held at once."""
        last = round(until * self._optimiser.steps)
        while self._optimiser.done < last:
            for window in windows():
                if self._optimiser.done < last:
                    self._visit(window, last)

    def _visit(self, window: Iterable[ConfigGraph], last: int) -> None:
        from placement.rank.segment_training import SegmentLoss

        optimiser, changes = self._optimiser, self._ranker.weighted_changes
        losses = [SegmentLoss(graph, self._network, self.random, changes) for graph in window]
        for _ in range(self._steps_per_graph):
            for number in self.random.permutation(len(losses)):
                optimiser.step(losses[number].of_a_batch())
                progress.report(f"training the graph network: step {optimiser.done:,} of {optimiser.steps:,}")
                if optimiser.done == last:
                    return
