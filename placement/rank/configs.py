"""A graph with its candidate configurations and, where they were timed, their runtimes."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from placement.graphs.support.errors import InputError

MAX_OPCODE = 255
TPUGRAPHS_COLUMNS = "tpugraphs"


@dataclass(frozen=True, eq=False)
class ConfigGraph:
    """A layout graph configures some of its nodes, with small categories. A tile graph has no
    `config_nodes`: a configuration is one row of quantities for the whole graph.
    """

    name: str
    node_features: np.ndarray  # (nodes, columns)
    opcodes: np.ndarray  # (nodes,)
    edges: np.ndarray  # (edges, 2); [u, v] means that u reads v
    configs: np.ndarray  # layout: (configs, config nodes, columns) int8; tile: (configs, columns) float32
    config_nodes: np.ndarray | None = None
    runtimes: np.ndarray | None = None  # (configs,) float64 in any one unit; None if not timed
    columns: str = TPUGRAPHS_COLUMNS  # names the meaning of the opcodes and feature columns

    def __len__(self) -> int:
        return len(self.configs)

    def __repr__(self) -> str:
        return (
            f"<ConfigGraph {self.name!r}: {len(self.opcodes)} nodes, {len(self)} {self.kind} configurations>"
        )

    @property
    def kind(self) -> str:
        return "tile" if self.config_nodes is None else "layout"

    @property
    def schema(self) -> str:
        """What two graphs must share for one ranker to read both."""
        widths = f"{self.node_features.shape[1]} node and {self.configs.shape[-1]} configuration columns"
        return f"{self.kind} data with {widths} of {self.columns!r}"

    @cached_property
    def fingerprint(self) -> str:
        """Of the graph alone, whichever configurations come with it."""
        digest = hashlib.sha256()
        for part in (self.node_features, self.opcodes, self.edges, self.config_nodes):
            digest.update(np.ascontiguousarray([] if part is None else part, np.float64).tobytes())
        return digest.hexdigest()[:32]

    def timed(self) -> np.ndarray:
        """The runtimes, or a refusal."""
        if self.runtimes is None:
            raise InputError(
                f"{self.name}: it is unlabelled (no runtimes, or all zero as in the test split), so it can "
                "be neither trained on nor scored; `placement rank predict` ranks it"
            )
        return self.runtimes

    def take(self, rows: np.ndarray) -> "ConfigGraph":
        runtimes = None if self.runtimes is None else self.runtimes[rows]
        return replace(self, configs=self.configs[rows], runtimes=runtimes)

    def thinned(self, count: int) -> "ConfigGraph":
        """At most `count` evenly spaced configurations, from the first."""
        step = -(-len(self) // max(2, count))
        return self if step == 1 else self.take(np.arange(0, len(self), step))

    def distinct(self) -> "ConfigGraph":
        """Each configuration once, in order of first appearance, with the least of its runtimes."""
        runtimes = self.timed()
        first_row: dict[bytes, int] = {}
        twin = np.array(
            [
                first_row.setdefault(hashlib.blake2b(config.tobytes(), digest_size=16).digest(), row)
                for row, config in enumerate(self.configs)
            ]
        )
        least = runtimes.copy()
        np.minimum.at(least, twin, runtimes)
        return replace(self, runtimes=least).take(np.unique(twin))

    def split(self, holdout: float, seed: int = 0) -> tuple["ConfigGraph", "ConfigGraph"]:
        """The distinct configurations, as a part to train on and a random share `holdout` to score."""
        if not 0 < holdout < 1:
            raise InputError(f"the holdout is a share between 0 and 1, such as 0.3, not {holdout}")
        whole = self.distinct()
        held = round(holdout * len(whole))
        if min(held, len(whole) - held) < 2:
            raise InputError(
                f"{self.name}: it has {len(whole)} distinct configuration(s) in {len(self)} rows, too few to "
                f"hold out {holdout:g}: each side needs at least 2"
            )
        shuffled = np.random.default_rng(seed).permutation(len(whole))
        return whole.take(np.sort(shuffled[held:])), whole.take(np.sort(shuffled[:held]))
