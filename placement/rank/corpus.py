"""The graphs to train on, read from disk again when they do not all fit in memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from scipy.stats import combine_pvalues

from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import PathLike
from placement.rank.changes import changes_p_value
from placement.rank.configs import ConfigGraph
from placement.rank.dataset import find_files, load_configs
from placement.rank.inputs import ColumnStatistics
from placement.rank.segments import pruned
from placement.rank.settings import RankerSettings

Data = ConfigGraph | PathLike | Iterable[ConfigGraph | PathLike]

RISK = 0.05  # of believing that changes slow a graph when they do not
GRAPHS_AT_ONCE = 8  # at least; a graph whose configurations would take more than its share is sampled


def sources_of(data: Data, split: str | None) -> list[ConfigGraph | Path]:
    """Graphs as they are, and the files that the paths name."""
    items = list(data) if isinstance(data, Iterable) and not isinstance(data, str) else [data]
    if not items:
        raise InputError("no graphs were given")
    graphs: list[ConfigGraph | Path] = [item for item in items if isinstance(item, ConfigGraph)]
    return [*graphs, *find_files((item for item in items if not isinstance(item, ConfigGraph)), split)]


def read(source: ConfigGraph | Path, max_bytes: int) -> ConfigGraph:
    if isinstance(source, ConfigGraph):
        return source
    progress.report(f"reading {source}")
    return load_configs(source, max_bytes=max_bytes)


class Corpus:
    """Making one reads every graph once, so that a bad file stops the job before training starts."""

    def __init__(self, data: Data, settings: RankerSettings, max_bytes: int, memory_bytes: int) -> None:
        self._settings, self._max_bytes, self._memory_bytes = settings, max_bytes, memory_bytes
        sources = sources_of(data, "train")
        self._sample_bytes = memory_bytes // min(len(sources), GRAPHS_AT_ONCE)
        self._sources: list[ConfigGraph | Path] = []
        self._sizes: list[int] = []
        self.statistics = ColumnStatistics()
        self.fingerprints: list[str] = []
        self.skipped: list[str] = []  # graphs with nothing to order
        self.schema = ""
        held, p_values = 0, []
        for source in sources:
            graph = self._read(source, settings.seed)
            self.schema = self.schema or graph.schema
            if graph.schema != self.schema:
                raise InputError(
                    f"{graph.name}: it is {graph.schema}, and the graphs before it {self.schema}"
                )
            if np.ptp(graph.timed()) == 0:
                self.skipped.append(graph.name)
                continue
            self.statistics.add(pruned(graph) if settings.prunes else graph)
            p_values.append(changes_p_value(graph))
            self.fingerprints.append(graph.fingerprint)
            self._sizes.append(self._bytes_of(graph))
            held += self._sizes[-1]
            self._sources.append(graph if held <= memory_bytes else source)
        if not self._sources:
            raise InputError(f"{some(self.skipped)}: no two distinct configurations differ in runtime")
        # Counting changes always ranks the first configuration best, which is right only if that is a good
        # default. So the counts take part only if the runtimes rise with them.
        self.changes_matter = combine_pvalues(p_values).pvalue < RISK
        self.fits = held <= memory_bytes
        if not self.fits:
            self._sources = [source for source in sources if _name(source) not in self.skipped]

    def __len__(self) -> int:
        return len(self._sources)

    def graph(self, number: int) -> ConfigGraph:
        return self._read(self._sources[number], self._settings.seed)

    def windows(self, random: np.random.Generator, numbers: np.ndarray) -> Iterator[Iterator[ConfigGraph]]:
        """Those graphs once, in random groups that each fit in memory. A sampled one is sampled anew."""
        groups: list[list[int]] = [[]]
        held = 0
        for number in random.permutation(numbers):
            if groups[-1] and held + self._sizes[number] > self._memory_bytes:
                groups.append([])
                held = 0
            groups[-1].append(number)
            held += self._sizes[number]
        for group in groups:
            yield (self._read(self._sources[number], int(random.integers(2**32))) for number in group)

    def _read(self, source: ConfigGraph | Path, seed: int) -> ConfigGraph:
        if isinstance(source, Path):
            progress.report(f"reading {source}")
            source = load_configs(
                source, max_bytes=self._max_bytes, sample_bytes=self._sample_bytes, seed=seed
            )
        return source.distinct()

    def _bytes_of(self, graph: ConfigGraph) -> int:
        """At most: the arrays, their copies in segments, and the table of stale embeddings."""
        segments = -(-len(graph.opcodes) // (self._settings.segment_size or len(graph.opcodes)))
        stale = segments * len(graph) * 8 * self._settings.width if segments > 1 else 0
        return graph.configs.nbytes + 2 * (graph.node_features.nbytes + graph.edges.nbytes) + stale


def _name(source: ConfigGraph | Path) -> str:
    return source.name if isinstance(source, ConfigGraph) else str(source)
