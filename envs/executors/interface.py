"""What a back end provides, so that discovery, profiling, proof and `run` all work with it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Protocol, Self

import numpy as np

from placement.envs.executors.values import flatten
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.graphs.graph import Graph

# Arrays by the graph's tensor names: NumPy's, or the back end's own.
Values = Mapping[str, Any]


class Runnable(ABC):
    """A compiled plan."""

    # What each device computes in, such as "f32", "tf32", "f16" or "bf16". It sets the outputs' tolerance.
    precisions: Mapping[str, str] = MappingProxyType({})
    depth = 1  # how many requests `stream` keeps in flight

    @abstractmethod
    def __call__(self, inputs: Values, /) -> Values:
        """Run one request, and return the graph's outputs once they are finished."""

    def stream(self, requests: Iterable[Values]) -> Iterator[Values]:
        """Run many requests, several at a time where the back end can, and give their outputs in order."""
        return map(self, requests)

    def to_numpy(self, outputs: Values) -> dict[str, np.ndarray]:
        return flatten(outputs)

    def reset(self) -> None:  # noqa: B027 (most models have no state)
        """Put the model's state back to its start."""

    def close(self) -> None:  # noqa: B027
        """Free threads and memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Executor(Protocol):
    """Turns the plans of one graph on one cluster into callables."""

    def __call__(self, plan: Plan, /) -> Runnable:
        """Compile a checked plan. One of a single stage must run the original model, uncut, with the
        device's best settings for `plan.objective`: it is the baseline and the reference for outputs."""

    def example_inputs(self, seed: int = 0, sizes: Mapping[str, int] | None = None) -> Values:
        """`sizes` picks a point within the graph's ranges; by default they are at their top."""


class Backend(Protocol):
    """A module with these names, listed in backends.BACKENDS. Importing it must not import its library."""

    FORMATS: tuple[str, ...]  # the values of Source.format that it runs
    LIBRARY: str  # the module that it needs

    def find_devices(self) -> list[Device]:
        """This machine's devices, the default one first. Names are unique across back ends."""

    def describe(self, target: str) -> str | None:
        """An accelerator's model and driver; None if it is not here."""

    def make_executor(self, graph: Graph, cluster: Cluster) -> Executor: ...

    def time_ops(self, graph: Graph, device: Device) -> np.ndarray:
        """(ops,) measured seconds, with inf where the device cannot run an op.

        Only the proportions matter where the device can run the whole model: profiling scales the times to
        add up to its measured latency. An op that is free because it is fused into another has exactly 0.
        """

    def probe_graph(self, elements: int) -> Graph:
        """A chain of 8 cheap elementwise ops on that many float32 values, for calibration and checks."""
