"""Training a ranker on timed configurations."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from placement.envs.threads import one_thread
from placement.graphs import progress
from placement.graphs.errors import InputError, unknown
from placement.rank.corpus import Corpus, Data
from placement.rank.descent import Descent, seeded
from placement.rank.ranker import Ranker
from placement.rank.settings import MAX_BYTES, MEMORY_BYTES, Settings
from placement.rank.table import fit_table

if TYPE_CHECKING:
    from placement.rank.network import Network

STEPS_PER_VISIT = 100  # for each graph that was read from disk, so that reading does not dominate
TABLE_SHARE = 0.75  # of a blended score


def train_ranker(
    data: Data, *, max_bytes: int = MAX_BYTES, memory_bytes: int = MEMORY_BYTES, **settings: Any
) -> Ranker:
    """Train on graphs, files, or the train split of folders. The keywords are the fields of `Settings`.

    No file may inflate past `max_bytes`, and about `memory_bytes` of graphs are held at once.
    """
    known = [field.name for field in fields(Settings)]
    if strays := [key for key in settings if key not in known]:
        raise InputError(unknown("setting", strays[0], known))
    chosen = Settings(**settings)
    corpus = Corpus(data, chosen, max_bytes, memory_bytes)
    ranker = Ranker(chosen, corpus.schema, corpus.fingerprints, skipped=corpus.skipped)
    if chosen.model == "table" and len(corpus) > 1:
        raise InputError(f"the table model learns one graph, and {len(corpus)} were given")
    with seeded(chosen.seed), one_thread():
        if chosen.model != "table":
            ranker.network = _fit_network(corpus, chosen)
        if len(corpus) == 1:
            graph = corpus.first()
            ranker.reference = graph.configs[0]
            if chosen.model in ("default", "table"):
                ranker.table = fit_table(graph, chosen)
            if ranker.table is not None and ranker.network is not None:
                sample = graph.take(np.arange(0, len(graph), -(-len(graph) // 1000)))
                spreads = (
                    ranker.table.score(sample).std(),
                    ranker.network.score(sample, ranker.reference).std(),
                )
                ranker.network_weight = float((1 / TABLE_SHARE - 1) * spreads[0] / (spreads[1] or 1.0))
    return ranker


def _fit_network(corpus: Corpus, settings: Settings) -> "Network":
    from placement.rank.network import Network  # PyG takes seconds to import, and the table does without
    from placement.rank.segment_training import Lesson

    network = Network(settings, *corpus.survey.layers(settings.width))
    steps = settings.steps or 1500 + 50 * len(corpus)
    descent = Descent(network, steps, settings.learning_rate)
    random = np.random.default_rng(settings.seed)
    steps_per_graph = steps if corpus.fits else min(STEPS_PER_VISIT, -(-steps // len(corpus)))
    while True:
        for window in corpus.windows(random):
            lessons = [Lesson(graph, network, random) for graph in window]
            for _ in range(steps_per_graph):
                for number in random.permutation(len(lessons)):
                    descent.step(lessons[number].loss())
                    progress.report(f"training the graph network: step {descent.done:,} of {steps:,}")
                    if descent.done == steps:
                        return network
            lessons.clear()  # before the next window is read
