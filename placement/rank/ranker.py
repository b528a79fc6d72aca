"""A trained ranker: a weighted sum of models' scores."""

import csv
import io
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from placement.envs.hardware.threads import one_thread
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, check_writable, write_atomically
from placement.graphs.support.tensor_file import TensorFormat
from placement.learn.divergence import check_storable
from placement.rank.changes import WeightedChanges, count_changes
from placement.rank.configs import ConfigGraph
from placement.rank.corpus import Data, read, sources_of
from placement.rank.dataset import kaggle_id
from placement.rank.ridge import KernelRidge, Ridge
from placement.rank.settings import MAX_BYTES, RankerSettings
from placement.rank.table import OptionTable

if TYPE_CHECKING:
    from placement.rank.network import RankingNetwork

FORMAT = TensorFormat("ranker", key="ranker", version=2, command="placement rank train")
TORCH_MODELS = ("network", "weighted_changes", "table")
ARRAY_MODELS = {"ridge": Ridge, "kernel": KernelRidge}
TILE_CHOICES = 5  # Kaggle's file lists this many configurations of a tile graph, and all of a layout graph


@dataclass(eq=False, repr=False)
class Ranker:
    settings: RankerSettings
    schema: str  # the kind and columns of the data that it was trained on
    fingerprints: list[str]  # of the graphs that it was trained on
    skipped: list[str] = field(default_factory=list)  # graphs that had nothing to teach
    weights: dict[str, float] = field(default_factory=dict)  # of the models in the score of any graph
    network: "RankingNetwork | None" = None
    weighted_changes: WeightedChanges | None = None
    # The rest exists after training on one graph, and serves that graph alone.
    own_weights: dict[str, float] = field(default_factory=dict)
    table: OptionTable | None = None
    ridge: Ridge | None = None
    kernel: KernelRidge | None = None  # stored files know it by this name
    reference: np.ndarray | None = None  # the configuration that the network compares the others with

    def __repr__(self) -> str:
        return (
            f"<Ranker: {self.settings.model}, trained on {len(self.fingerprints)} graph(s) of {self.schema}>"
        )

    def score(self, graph: ConfigGraph) -> np.ndarray:
        """A number for each configuration, lower for those predicted faster. It is a rank, not a time."""
        if graph.schema != self.schema:
            raise InputError(f"{graph.name}: it is {graph.schema}, and the ranker learned {self.schema}")
        weights = (self._is_own(graph) and self.own_weights) or self.weights
        if not weights:
            raise InputError(f"{graph.name}: the ranker is a table of another graph's options")
        with one_thread():
            scores = self.scores_by_model(graph, weights)
        return np.sum([weight * scores[name] for name, weight in weights.items()], axis=0)

    def scores_by_model(self, graph: ConfigGraph, names: Iterable[str]) -> dict[str, np.ndarray]:
        reference = self.reference if self._is_own(graph) and self.reference is not None else graph.configs[0]
        if reference.shape != graph.configs.shape[1:]:
            raise InputError(f"{graph.name}: the ranker's stored configuration does not fit this graph")

        def score(name: str) -> np.ndarray:
            if name == "changes":
                return count_changes(graph)
            model = getattr(self, name)
            return model.score(graph, reference) if name == "network" else model.score(graph)

        return {name: score(name) for name in names}

    def _is_own(self, graph: ConfigGraph) -> bool:
        return self.fingerprints == [graph.fingerprint]

    def write_csv(self, data: Data, path: PathLike, *, max_bytes: int = MAX_BYTES) -> int:
        """Rank graphs, files or the test split of folders, in the form of the Kaggle competition.

        Returns the number of graphs.
        """
        check_writable(path)
        rows: dict[str, str] = {}
        for source in sources_of(data, "test"):
            graph = read(source, max_bytes)
            if (name := kaggle_id(graph)) in rows:
                raise InputError(f"{graph.name}: an earlier file has the same ID, {name}")
            order = np.argsort(self.score(graph), kind="stable")
            rows[name] = ";".join(map(str, order[:TILE_CHOICES] if graph.kind == "tile" else order))
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([("ID", "TopConfigs"), *rows.items()])
        write_atomically(path, text.getvalue().encode(errors="backslashreplace"))
        return len(rows)

    def save(self, path: PathLike) -> None:
        arrays = {} if self.reference is None else {"reference": self.reference}
        for name in TORCH_MODELS:
            if (model := getattr(self, name)) is not None:
                arrays |= {key: value.numpy() for key, value in model.state_dict(prefix=f"{name}.").items()}
        for name in ARRAY_MODELS:
            if (model := getattr(self, name)) is not None:
                arrays |= {f"{name}.{key}": value for key, value in vars(model).items()}
        facts = {
            "settings": asdict(self.settings),
            "schema": self.schema,
            "fingerprints": self.fingerprints,
            "weights": self.weights,
            "own_weights": self.own_weights,
        }
        check_storable({**arrays, "blend": [*self.weights.values(), *self.own_weights.values()]})
        FORMAT.write(path, facts, arrays)
