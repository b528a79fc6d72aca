"""A placer for a chain of layers: a run for each device, with feed-forward blocks moved where allowed.

It packs the devices in several orders, and then shifts layers between runs while that helps. The simulator
chooses among the best few. It is plain NumPy, since Numba would take longer to compile than this to search.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np

from placement.envs.costs import serving
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator.cost_model import claim_resident_bytes, transfer_seconds
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.model import ATTENTION, EXPERTS
from placement.placers.budget import Budget

FINALISTS = 4
MOST_ORDERS = 24
MOST_TRIALS = 3000
SHIFTS = (32, 8, 3, 2, 1)


class Split(NamedTuple):
    """The slots of one of the `sequences`, shared out in runs."""

    sequence: int
    order: tuple[int, ...]  # of devices; the host is first
    counts: tuple[int, ...]


class Score(NamedTuple):
    refused: int  # ops on a device that may not run them
    excess_bytes: float
    leaves_attention: bool  # on the host, in a mixture of experts
    seconds: float
    spread: float  # breaks ties for throughput, where only the busiest device counts

    @property
    def fits(self) -> bool:
        return not (self.refused or self.excess_bytes)


class LayerSearch:
    """A slot is a group of ops that stay together. A movable op follows its layer, if there is room."""

    def __init__(self, problem: Problem) -> None:
        graph, g, t = problem.graph, problem.graph.arrays, problem.tables
        self._problem, self._tables, self._count = problem, t, len(problem.cluster)
        self._language = graph if isinstance(graph, LanguageGraph) else None
        # Only a language model's runtime treats the host apart from the other devices.
        self._host = problem.cluster.host_index if self._language else -1
        self._ops = np.arange(len(graph))
        self._movable = serving.movable_ops(graph) & (np.bincount(problem.groups)[problem.groups] == 1)
        self._follows = ~serving.movable_ops(graph)
        leaders = np.unique(problem.groups, return_index=True)[1][problem.groups] - self._movable
        self._slot = np.unique(leaders[leaders], return_inverse=True)[1]
        self._resident = _resident_bytes(problem, self._slot)
        self._working = g.op_working_bytes
        self._movable_working = float(self._working[self._movable].max(initial=0))
        self._crossing = g.inputs[g.input_ptr[1:-1]]  # the tensor from each op to the next
        self._working_factor = np.where(
            np.arange(self._count) == self._host, serving.host_working_factor(graph), 1
        )
        self._seconds: dict[int, np.ndarray] = {}
        self._trials: dict[Split, tuple[Score, np.ndarray]] = {}

        self._kept_on_gpus = self._attention_of_experts()

        slots = np.arange(self._slot.max() + 1)
        self._first = int(graph.ops[0].host_only and self._host >= 0)  # slots that the host must take
        # An embedding costs almost no time, and a tied one goes with the head, so it is also tried last.
        late = self._slot[-1] if self._slot[-1] != slots[-1] else 0
        self.sequences = [slots]
        if not self._first:
            self.sequences.append(np.append(np.delete(slots, late), late))
        if not self._first and self._host >= 0:  # the host takes the last layers
            self.sequences.append(slots[::-1])
        speeds = np.where(np.isfinite(problem.seconds), problem.seconds, 0).sum(axis=0)
        self._by_speed = [int(device) for device in np.argsort(speeds, kind="stable") if device != self._host]

    def _attention_of_experts(self) -> np.ndarray:
        """It gets the GPUs' room before any expert does: every token uses all of it, and few of them."""
        problem, types = self._problem, np.array([op.type for op in self._problem.graph.ops])
        ops = np.flatnonzero(types == ATTENTION)
        applies = self._host >= 0 and (types[self._movable] == EXPERTS).any()
        return ops if applies and problem.seconds[ops].sum(axis=0).argmin() != self._host else ops[:0]

    def best(self, stop: Callable[[], bool], trials: int = MOST_TRIALS) -> list[tuple[Score, np.ndarray]]:
        """Scores and devices, the best first."""
        starts = {
            self.packed(order, sequence, whole)
            for order in self._orders()
            for sequence in range(len(self.sequences))
            for whole in {True, not self._movable.any()}
        }
        for start in sorted(starts, key=lambda split: (self.score(split), split)):
            self.descend(start, lambda _: stop() or len(self._trials) >= trials)
        return sorted(self._trials.values(), key=lambda trial: trial[0])

    def descend(self, split: Split, stop: Callable[[Score], bool]) -> Split:
        while not stop(self.score(split)):
            better = min(self._neighbours(split), key=self.score, default=split)
            if self.score(better) >= self.score(split):
                break
            split = better
        return split

    def packed(self, order: tuple[int, ...], sequence: int = 0, whole: bool = True) -> Split:
        """Fill the devices in `order` with whole layers, or only what cannot move; the host has the rest."""
        turn = np.argsort(self.sequences[sequence])[self._slot]
        slots = int(turn.max()) + 1
        held = np.concatenate([[0], np.bincount(turn, self._resident * (whole | ~self._movable)).cumsum()])
        working = np.zeros(slots)
        np.maximum.at(working, turn, self._working)

        def runs(start: int) -> list[int]:
            on_host = (turn < start) | (self._movable & (not whole))
            counts: list[int] = []
            for device in order:
                needed = np.maximum.accumulate(working[start:])
                if self._language and not any(counts):
                    cache, borrowed = serving.added_bytes(self._language, on_host & (self._host >= 0), 0.0)
                    needed = np.maximum(needed, borrowed) + cache
                needed += held[start + 1 :] - held[start]
                counts.append(int(np.searchsorted(needed, self._tables.capacity[device], side="right")))
                start += counts[-1]
            return counts

        start = self._first
        if (
            self._host >= 0
            and self._problem.allowed[1:-1, self._host].any()
            and start + sum(runs(start)) < slots
        ):
            start = bisect_left(range(slots), True, start + 1, key=lambda at: at + sum(runs(at)) == slots)
        counts = [start] * (self._host >= 0) + runs(start)
        counts[-1] += slots - sum(counts)
        return Split(sequence, (self._host,) * (self._host >= 0) + order, tuple(counts))

    def nearest(self, devices: np.ndarray) -> Split:
        """Runs that give each device as many slots as `devices` does."""
        homes = devices[np.unique(self._slot, return_index=True)[1]]
        counts = np.bincount(homes, minlength=self._count)
        middle = np.bincount(homes, np.arange(len(homes)), self._count) / np.maximum(counts, 1)
        order = sorted(range(self._count), key=lambda device: (device != self._host, middle[device]))
        return Split(0, tuple(order), tuple(counts[order].tolist()))

    def score(self, split: Split) -> Score:
        return self._trial(split)[0]

    def devices(self, split: Split) -> np.ndarray:
        return self._trial(split)[1]

    def main_gpu(self, devices: np.ndarray) -> int:
        return serving.main_gpu(devices[self._follows], self._host)

    def homes(self, split: Split) -> np.ndarray:
        """(ops,) with every movable op beside its layer."""
        by_slot = np.empty(len(self.sequences[0]), np.int64)
        by_slot[self.sequences[split.sequence]] = np.repeat(split.order, split.counts)
        return by_slot[self._slot]

    def _orders(self) -> list[tuple[int, ...]]:
        """Devices that are alike are not permuted."""
        fastest, t = tuple(self._by_speed), self._tables
        listed = tuple(sorted(fastest))
        if len(fastest) > 4:
            turns = [(*fastest[:i], *fastest[i + 1 :], fastest[i]) for i in range(len(fastest))]
            return [listed, fastest[::-1], *turns][:MOST_ORDERS]
        kinds = [
            (
                t.seconds[:, d].tobytes(),
                t.allowed[:, d].tobytes(),
                t.capacity[d],
                *sorted(t.seconds_per_byte[d]),
            )
            for d in range(self._count)
        ]
        alike = len(set(t.seconds_per_byte[np.ix_(listed, listed)][~np.eye(len(listed), dtype=bool)])) <= 1
        orders = {
            tuple(kinds[d] if alike else d for d in order): order for order in permutations(listed[::-1])
        }
        return list(orders.values())

    def _neighbours(self, split: Split) -> Iterator[Split]:
        for giver, taker in permutations(range(len(split.order)), 2):
            spare = split.counts[giver] - (self._first if giver == 0 else 0)
            for shift in {min(shift, spare) for shift in (spare, *SHIFTS) if spare > 0}:
                counts = list(split.counts)
                counts[giver], counts[taker] = counts[giver] - shift, counts[taker] + shift
                yield split._replace(counts=tuple(counts))

    def _trial(self, split: Split) -> tuple[Score, np.ndarray]:
        if split not in self._trials:
            devices = self.homes(split)
            main = self.main_gpu(devices)
            if self._movable.any() and main != serving.NO_GPU:
                devices = self._share_out(devices, main)
            self._trials[split] = self._score(devices, main), devices
        return self._trials[split]

    def _seconds_with(self, main: int) -> np.ndarray:
        if main not in self._seconds:
            seconds, problem = self._problem.seconds.copy(), self._problem
            if self._language and self._host >= 0 and problem.costs.sources[self._host] == "estimated":
                seconds[:, self._host] = serving.host_seconds(self._language, problem.cluster, main)
            self._seconds[main] = np.where(problem.allowed, seconds, 0.0)
        return self._seconds[main]

    def _room(self, devices: np.ndarray, counted: np.ndarray, main: int, least: float = 0.0) -> np.ndarray:
        """(devices,) the bytes left beside the `counted` ops, with at least `least` of working memory."""
        working = np.full(self._count, least)
        np.maximum.at(working, devices[counted], self._working[counted])
        used = np.bincount(devices, self._resident * counted, self._count) + working * self._working_factor
        if self._language and main != serving.NO_GPU:
            used[main] += sum(serving.added_bytes(self._language, devices == self._host, working[main]))
        return self._tables.capacity - used

    def _share_out(self, homes: np.ndarray, main: int) -> np.ndarray:
        """Each GPU keeps the movable ops that it has room for, then takes others' that it speeds up."""
        devices = homes
        for _ in range(3):  # the main GPU's room depends on which ops the host is left with
            room = self._room(devices, ~self._movable, main, self._movable_working)
            devices = self._fill(homes, room, self._seconds_with(main))
            if self._room(devices, self._ops >= 0, main)[main] >= 0:
                break
        return devices

    def _fill(self, homes: np.ndarray, room: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        t, host, allowed = self._tables, self._host, self._problem.allowed
        devices, waiting = homes.copy(), self._movable.copy()
        may_spill = allowed[:, host] & (host >= 0)
        for own in (True, False):
            for gpu in self._by_speed:
                wanted = waiting & allowed[:, gpu] & ((homes == gpu) == own)
                wanted &= own or serving.takes_moved_ops(self._problem.cluster.devices[gpu])
                if not own and wanted.any():
                    hops = 2 * t.latency[homes, gpu] + t.launch[gpu] + t.launch[homes]
                    wanted &= ~may_spill | (seconds[:, gpu] + hops * (homes == host) < seconds[:, host])
                if len(ops := np.flatnonzero(wanted)):
                    taken = ops[_fullest(self._resident[ops], room[gpu])]
                    devices[taken], waiting[taken] = gpu, False
                    room[gpu] -= self._resident[taken].sum()
        devices[waiting & may_spill] = host
        return devices

    def _score(self, devices: np.ndarray, main: int) -> Score:
        t = self._tables
        cuts = np.flatnonzero(devices[1:] != devices[:-1])
        source, target = devices[cuts], devices[cuts + 1]
        sending = transfer_seconds(self._problem.graph.arrays, t, self._crossing[cuts], source, target)
        load = np.bincount(devices, self._seconds_with(main)[self._ops, devices], self._count)
        load += np.bincount(np.append(target, devices[0]), minlength=self._count) * t.launch
        overlaps = t.throughput and not t.sequential
        return Score(
            int((~self._problem.allowed[self._ops, devices]).sum()),
            float(-np.minimum(self._room(devices, self._ops >= 0, main), 0).sum()),
            bool((devices[self._kept_on_gpus] == self._host).any()),
            round(float(load.max() if overlaps else load.sum() + sending.sum()), 12),
            round(float(load @ load), 15) if overlaps else 0.0,
        )


def layers(problem: Problem, budget: Budget) -> Plan:
    """For a chain whose runtime adds no limits of its own."""
    trials = LayerSearch(problem).best(stop=lambda: not budget.seconds_left)
    budget.evaluate(
        np.array([devices for _, devices in trials[: int(min(FINALISTS, budget.evaluations_left))]])
    )
    return budget.best_plan()


def _resident_bytes(problem: Problem, slots: np.ndarray) -> np.ndarray:
    """(ops,) weights and cache. A weight that one slot's ops share is counted for the first."""
    g, resident = problem.graph.arrays, np.zeros(len(slots))
    holder = np.full(len(g.weight_bytes), -1)
    for op in np.argsort(slots, kind="stable"):
        resident[op] = claim_resident_bytes(g, holder, op, slots[op])
    return resident


def _fullest(sizes: np.ndarray, room: float) -> np.ndarray:
    """Indices of the largest few and the smallest few that fill the room best; exact for two sizes."""
    if sizes.sum() <= room:
        return np.arange(len(sizes))
    order = np.argsort(sizes, kind="stable")
    small, large = (np.concatenate([[0], sizes[side].cumsum()]) for side in (order, order[::-1]))
    if not len(large := large[large <= room]):
        return order[:0]
    smalls = np.minimum(np.searchsorted(small, room - large, "right") - 1, len(sizes) - np.arange(len(large)))
    best = int((large + small[smalls]).argmax())
    return np.concatenate([order[: smalls[best]], order[len(order) - best :]])
