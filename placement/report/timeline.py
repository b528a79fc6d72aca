"""A schedule as events, with the critical path through them and the tensors that change device."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.simulator import Schedule
from placement.envs.simulator.cost_model import copy_in_seconds, copy_out_seconds
from placement.envs.simulator.schedule import op_starts


@dataclass(eq=False)
class Event:
    """A stage on a device, or a transfer on a link."""

    name: str
    track: str
    device: int | None  # None for a transfer
    start: float
    end: float
    after: list["Event"] = field(default_factory=list, repr=False)  # what it had to wait for
    critical: bool = False


@dataclass(frozen=True)
class Crossing:
    tensor: str
    op: str  # that makes it
    source: str
    target: str
    nbytes: int
    seconds: float  # of copying
    cut_seconds: float  # lost because its op no longer fuses with the reader
    critical: bool


class EventTimeline:
    """Everything here is predicted."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule = problem, schedule
        graph, cluster, stages = problem.graph, problem.cluster, schedule.plan.stages
        column = {name: index for index, name in enumerate(cluster.names)}
        self.stages = [
            Event(f"stage {number + 1}", stage.device, column[stage.device], float(start), float(end))
            for number, (stage, start, end) in enumerate(
                zip(stages, schedule.starts, schedule.ends, strict=True)
            )
        ]
        self._sent = {
            (t.tensor, t.target): Event(t.tensor, f"{t.source} → {t.target}", None, t.start, t.end)
            for t in schedule.transfers
        }
        self.transfers = list(self._sent.values())
        self.order = [graph.position[op] for stage in stages for op in stage.ops]
        self.stage_of = np.zeros(len(graph), np.int64)
        self.stage_of[self.order] = np.repeat(np.arange(len(stages)), [len(stage.ops) for stage in stages])
        self.device_of = np.array([column[stage.device] for stage in stages])[self.stage_of]
        self.op_seconds = problem.seconds[np.arange(len(graph)), self.device_of]
        self.op_starts = op_starts(problem, schedule)
        self._connect()
        if not problem.tables.queues_links:
            self._part_lanes()
        self.critical_path = self._trace_back()
        self.crossings = sorted(self._crossings(), key=lambda crossing: -crossing.seconds)

    def _connect(self) -> None:
        graph, cluster = self.problem.graph, self.problem.cluster
        maker = {x: self.stages[self.stage_of[i]] for i, op in enumerate(graph.ops) for x in op.outputs}
        latest: dict[object, Event] = {}  # on each link, device and core
        everything = ["everything"] if cluster.execution == "sequential" else []

        def take_turn(event: Event, *resources: object) -> None:
            event.after += [latest[r] for r in (*resources, *everything) if r in latest]
            latest.update(dict.fromkeys((*resources, *everything), event))

        for stage, planned in zip(self.stages, self.schedule.plan.stages, strict=True):
            read = dict.fromkeys(x for op in planned.ops for x in graph.ops[graph.position[op]].inputs)
            arriving = [self._sent[x, stage.track] for x in read if (x, stage.track) in self._sent]
            for transfer in sorted(arriving, key=lambda event: (event.start, event.end)):
                if not transfer.after:
                    transfer.after.append(maker[transfer.name])
                    take_turn(transfer, *[("link", transfer.track)] * self.problem.tables.queues_links)
            stage.after += [*arriving, *(maker[x] for x in read if maker.get(x, stage) is not stage)]
            device = cluster.devices[stage.device or 0]
            take_turn(stage, *(() if device.parallel else (device.name,)), *device.cores)

    def _part_lanes(self) -> None:
        """With delays a link carries many tensors at once. Each gets a track on which it hides no other."""
        lanes: dict[str, list[float]] = {}  # by link: when each of its tracks is free
        for transfer in self.transfers:  # in the order of their starts
            ends = lanes.setdefault(transfer.track, [])
            lane = next((i for i, end in enumerate(ends) if end <= transfer.start + 1e-12), len(ends))
            ends[lane : lane + 1] = [transfer.end]
            transfer.track += f" ({lane + 1})" if lane else ""

    def _trace_back(self) -> list[Event]:
        """From the last stage to end, each step goes to the event that it waited longest for."""
        path = [max(reversed(self.stages), key=lambda event: event.end)]
        while path[-1].after:
            path.append(max(path[-1].after, key=lambda event: event.end))
        for event in path:
            event.critical = True
        return path[::-1]

    def _crossings(self) -> Iterator[Crossing]:
        graph, names = self.problem.graph, self.problem.cluster.names
        g, t = graph.arrays, self.problem.tables
        for index, tensor in enumerate(graph.tensors.values()):
            if (op := g.producer[index]) < 0:
                continue
            source = int(self.device_of[op])
            readers = set(self.stage_of[g.readers[g.reader_ptr[index] : g.reader_ptr[index + 1]]].tolist())
            targets = sorted({self.stages[stage].device or 0 for stage in readers} - {source})
            for target in targets:
                first = target == targets[0]  # a cost that all targets share is listed with the first
                if t.via_host:
                    stages = [self.stages[stage] for stage in readers if self.stages[stage].device == target]
                    seconds = first * copy_out_seconds(g, t, index, source)
                    seconds += len(stages) * copy_in_seconds(g, t, index, target)
                    paying = (stages if target != t.host else []) + [self.stages[self.stage_of[op]]] * (
                        first and source != t.host
                    )
                    critical = any(stage.critical for stage in paying)
                else:
                    sent = self._sent[tensor.name, names[target]]
                    seconds, critical = sent.end - sent.start, sent.critical
                route = names[source], names[target]
                cut = float(t.cut_seconds[index]) * first
                yield Crossing(tensor.name, graph.ops[op].name, *route, tensor.nbytes, seconds, cut, critical)

    def busy_seconds(self) -> np.ndarray:
        """For each device, the length of its stages."""
        lengths = [stage.end - stage.start for stage in self.stages]
        return np.bincount([stage.device or 0 for stage in self.stages], lengths, len(self.problem.cluster))

    def overlap(self) -> float:
        """For how long two or more stages run at once."""
        edges = sorted((time, step) for s in self.stages for time, step in ((s.start, 1), (s.end, -1)))
        times, steps = np.array(edges).T
        return float(np.diff(times)[steps.cumsum()[:-1] > 1].sum())

    def memory(self, device: int) -> tuple[list[float], list[float]]:
        """Times, and the bytes held from each: as each op runs, and only what stays before and after."""
        turns = np.flatnonzero(self.device_of[self.order] == device)
        ops = np.array(self.order)[turns]
        name = self.problem.cluster.names[device]
        resident = self.schedule.resident_memory[name] + self.schedule.queued_memory[name]
        by_time = np.argsort(self.op_starts[ops], kind="stable")
        last = max((stage.end for stage in self.stages if stage.device == device), default=0.0)
        times = [0.0, *self.op_starts[ops][by_time].tolist(), last, self.schedule.latency]
        return times, [resident, *self.schedule.op_memory[turns][by_time].tolist(), resident, resident]
