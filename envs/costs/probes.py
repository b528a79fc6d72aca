"""What a stage, a transfer and a cut cost in any model, from a chain of cheap ops cut in several ways."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from placement.envs.costs.cache import cached
from placement.envs.executors import find_backend
from placement.envs.executors.backends import kind_of
from placement.envs.executors.entries import lane_of
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.problem.cluster import ASSUMED_LINK, Cluster, Device
from placement.envs.problem.plan import Plan, Stage
from placement.graphs.graph import Graph
from placement.graphs.support import progress
from placement.graphs.support.errors import PlacementError

SMALL, LARGE = 16, 2**18  # float32 values
LARGE_BYTES = 4 * LARGE
SECONDS = 0.05
STAGES = 6
USUAL_STAGE = (50e-6, 1e-10)  # seconds a launch, and a byte
# Floors, for costs that are lost in the noise: memory that two devices share has no transfer to time.
LEAST_SECONDS = 1e-6
LEAST_SECONDS_PER_BYTE = 1e-12


@cache
def probe_graph(backend: str | None, elements: int) -> Graph:
    return find_backend(backend).probe_graph(elements)


def dealt(graph: Graph, devices: Sequence[Device], stages: int) -> Plan:
    """The ops in equal runs, dealt to the devices in turn."""
    ops = list(graph.position)
    ends = [len(ops) * number // stages for number in range(stages + 1)]
    return Plan(
        [Stage(devices[n % len(devices)].name, tuple(ops[ends[n] : ends[n + 1]])) for n in range(stages)]
    )


class ProbeError(PlacementError):
    """The small test model fails, which need not mean that the user's model does."""


def _time(
    devices: Sequence[Device], elements: int, ways: Sequence[tuple[Sequence[Device], int]]
) -> list[float]:
    graph = probe_graph(devices[0].backend, elements)
    with Stopwatch(graph, Cluster(devices)) as stopwatch:
        timed = stopwatch.measure([dealt(graph, *way) for way in ways], SECONDS)
    if failed := [measurement.error for measurement in timed if not measurement.ok]:
        raise ProbeError(f"a small test model fails on {' and '.join(d.name for d in devices)}: {failed[0]}")
    return [measurement.seconds for measurement in timed]


def probe_device(device: Device, refresh: bool = False) -> tuple[float, float]:
    """The launch cost of a stage, and the seconds a byte that cutting through fused ops adds."""

    def measure() -> dict[str, Any]:
        progress.report(f"measuring the cost of a stage on {device.name}, once for this machine")
        ways = [([device], 2), ([device], STAGES)]
        small, large = (np.diff(_time([device], size, ways))[0] / (STAGES - 2) for size in (SMALL, LARGE))
        launch = max(LEAST_SECONDS, small)
        return {"launch": launch, "cut": max(LEAST_SECONDS_PER_BYTE, (large - launch) / LARGE_BYTES)}

    found = cached("stage", [device], measure, refresh)
    return found["launch"], found["cut"]


def shares_thread(first: Device, second: Device) -> bool:
    return lane_of(first) == lane_of(second)


def probe_link(first: Device, second: Device, refresh: bool = False) -> tuple[float, float]:
    """Latency and bandwidth, as the mean of the two directions."""

    def hop(elements: int) -> float:
        alone = {kind_of(device): ([device], STAGES) for device in (first, second)}
        *each, both = _time([first, second], elements, [*alone.values(), ([first, second], STAGES)])
        return (both - sum(each) / len(each)) / (STAGES - 1)

    def measure() -> dict[str, Any]:
        progress.report(f"measuring the link between {first.name} and {second.name}, once for this machine")
        latency = max(LEAST_SECONDS, hop(SMALL))
        return {"latency": latency, "rate": max(LEAST_SECONDS_PER_BYTE, (hop(LARGE) - latency) / LARGE_BYTES)}

    found = cached(["link", shares_thread(first, second)], [first, second], measure, refresh)
    return found["latency"], 1 / found["rate"]


class Overheads:
    """Launch, cut and link costs for some devices, from as few probes as can tell them apart.

    All sets of cores share the host's memory, so a few of the narrowest stand for the rest.
    A probe that fails gives a usual figure and a note.
    """

    def __init__(self, devices: Sequence[Device], refresh: bool = False) -> None:
        self._devices, self._refresh = devices, refresh
        self._core_sets = sorted((d for d in devices if d.cores), key=lambda device: len(device.cores))
        self._found: dict[object, tuple[float, float]] = {}
        self.notes: list[str] = []
        self.launch, self.cut_rate = np.array([self._stage(device) for device in devices]).T
        self.latency = np.zeros((len(devices),) * 2)
        self.bandwidth = np.full((len(devices),) * 2, np.inf)
        for (i, a), (j, b) in combinations(enumerate(devices), 2):
            self.latency[[i, j], [j, i]], self.bandwidth[[i, j], [j, i]] = self._link(a, b)
        self._add_wake_ups()

    def _once(
        self, probe: Callable[..., tuple[float, float]], usual: tuple[float, float], *devices: Device
    ) -> tuple[float, float]:
        if (key := tuple(map(kind_of, devices))) not in self._found:
            try:
                self._found[key] = probe(*devices, self._refresh)
            except ProbeError as error:
                self._found[key] = usual
                self.notes.append(f"{error}; a usual cost is assumed")
        return self._found[key]

    def _stage(self, device: Device) -> tuple[float, float]:
        narrowest = next((part for part in self._core_sets if is_part_of(part, device)), device)
        return self._once(probe_device, USUAL_STAGE, narrowest)

    def _link(self, first: Device, second: Device) -> tuple[float, float]:
        if first.cores and second.cores:
            if shares_thread(first, second):
                return LEAST_SECONDS, 1 / LEAST_SECONDS_PER_BYTE
            first, second = next(
                pair for pair in combinations(self._core_sets, 2) if not shares_thread(*pair)
            )
        elif first.cores or second.cores:
            first, second = self._core_sets[0], second if first.cores else first
        return self._once(probe_link, (ASSUMED_LINK.latency, ASSUMED_LINK.bandwidth), first, second)

    def _add_wake_ups(self) -> None:
        """The probe is too small to wake a device's other threads, which a real stage does."""
        for i, wide in enumerate(self._devices):
            if parts := [j for j, part in enumerate(self._devices) if is_part_of(part, wide)]:
                self.launch[i] += self.latency[np.ix_([i, *parts], parts)].max()


def is_part_of(part: Device, whole: Device) -> bool:
    """Whether it has some of the other's cores, under the same runtime and settings."""
    alike = (part.backend, part.options, part.precision) == (whole.backend, whole.options, whole.precision)
    return alike and bool(part.cores) and set(part.cores) < set(whole.cores)
