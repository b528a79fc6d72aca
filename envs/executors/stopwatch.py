"""Measuring the plans of one graph."""

from collections.abc import Sequence
from functools import partial
from typing import Self

from placement.envs.cluster import Cluster
from placement.envs.executors.backends import make_executor
from placement.envs.executors.timer import Measurement, time_interleaved
from placement.envs.plan import Plan
from placement.graphs.graph import Graph


class Stopwatch:
    def __init__(self, graph: Graph, cluster: Cluster, objective: str = "latency") -> None:
        self._graph, self._cluster = graph, cluster
        self._executor = make_executor(graph, cluster)

    def measure(self, plans: Sequence[Plan], seconds: float = 1.0) -> list[Measurement]:
        """Time the plans against each other, for about `seconds` in all once they are compiled."""
        inputs = self._executor.example_inputs()
        runnables = [self._executor(plan.checked(self._graph, self._cluster)) for plan in plans]
        return time_interleaved([partial(runnable, inputs) for runnable in runnables], seconds)

    def close(self) -> None:
        del self._executor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
