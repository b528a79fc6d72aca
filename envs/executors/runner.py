"""Our runner: the stages of one request, overlapped across devices.

Devices that can never run together share a lane, which is one thread, so a trunk on all cores hands over to
a branch on its first core without waking anyone. The caller's thread is the first lane. Runtimes release the
GIL while they compute, and stages read each other's output buffers in place.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Protocol

from placement.envs.cluster import Device
from placement.envs.executors.cores import mask_of, pin
from placement.envs.executors.interface import Runnable, Values
from placement.envs.executors.values import InputChecker
from placement.graphs.graph import Graph


class StageCall(Protocol):
    """One request's use of a stage, with output buffers of its own."""

    def __call__(self, values: dict[str, Any], /) -> None:
        """Read the inputs from `values` and put the outputs there. Model outputs are new arrays."""

    def reset(self) -> None: ...


class CompiledStage(Protocol):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    precisions: dict[str, str]
    width: int  # how many requests it runs at once

    def new_call(self) -> StageCall: ...


def lane_of(device: Device) -> int | str:
    return min(device.cores, default=device.name)


def lane_mask(devices: Sequence[Device], lane: int | str) -> set[int] | None:
    return mask_of(min((d for d in devices if lane_of(d) == lane), key=lambda device: len(device.cores)))


@dataclass
class _Step:
    call: StageCall | None
    waits: list[SimpleQueue[bool]] = field(default_factory=list)
    signals: list[SimpleQueue[bool]] = field(default_factory=list)


def _predecessors(stages: Sequence[CompiledStage], devices: Sequence[Device]) -> list[set[int]]:
    """For each stage, those that make its inputs or last used one of its cores."""
    latest: dict[int | str, int] = {}  # by core number and by tensor name
    found = []
    for number, (stage, device) in enumerate(zip(stages, devices, strict=True)):
        needs: tuple[int | str, ...] = (*stage.inputs, *device.cores)
        found.append({latest[need] for need in needs if need in latest})
        latest |= dict.fromkeys(stage.outputs, number) | dict.fromkeys(device.cores, number)
    return found


class _Crew:
    """The lanes' threads. Each signal is sent and taken once a request, also when a stage fails."""

    def __init__(
        self, calls: Sequence[StageCall], devices: Sequence[Device], predecessors: Sequence[set[int]]
    ) -> None:
        self.values: dict[str, Any] = {}
        self.errors: list[Exception] = []
        self._queues: list[SimpleQueue[bool]] = []
        steps = [_Step(call) for call in calls]
        lanes: dict[int | str, list[_Step]] = {}
        awaited: dict[
            tuple[int | str, int | str], int
        ] = {}  # (lane, other lane) -> its last stage waited for
        for step, device, before in zip(steps, devices, predecessors, strict=True):
            lane = lane_of(device)
            lanes.setdefault(lane, []).append(step)
            for earlier in sorted(before, reverse=True):
                other = lane_of(devices[earlier])
                if other != lane and earlier > awaited.get((lane, other), -1):
                    awaited[lane, other] = earlier
                    self._connect(steps[earlier], step)

        own, *others = lanes
        start, finish = _Step(None), _Step(None)
        for lane in others:
            if not lanes[lane][0].waits:
                self._connect(start, lanes[lane][0])
            if not lanes[lane][-1].signals:
                self._connect(lanes[lane][-1], finish)
        self.steps, self.mask = [start, *lanes[own], finish], lane_mask(devices, own)
        self._threads = [
            threading.Thread(target=self._serve, args=(lanes[lane], lane_mask(devices, lane)), daemon=True)
            for lane in others
        ]
        for thread in self._threads:
            thread.start()

    def _connect(self, first: _Step, second: _Step) -> None:
        self._queues.append(SimpleQueue())
        first.signals.append(self._queues[-1])
        second.waits.append(self._queues[-1])

    def run(self, steps: Sequence[_Step]) -> bool:
        """One lane's part of one request. False once the crew is stopped."""
        for step in steps:
            for queue in step.waits:
                if not queue.get():
                    return False
            if step.call is not None and not self.errors:
                try:
                    step.call(self.values)
                except Exception as error:
                    self.errors.append(error)
            for queue in step.signals:
                queue.put(True)
        return True

    def _serve(self, steps: Sequence[_Step], mask: set[int] | None) -> None:
        pin(mask)
        while self.run(steps):
            pass

    def stop(self) -> None:
        for queue in self._queues:
            queue.put(False)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the collector can call this from any thread
                thread.join()


class Runner(Runnable):
    def __init__(self, graph: Graph, stages: Sequence[CompiledStage], devices: Sequence[Device]) -> None:
        self.precisions = {name: kind for stage in stages for name, kind in stage.precisions.items()}
        self.stages = stages
        self._check, self._outputs = InputChecker(graph), graph.outputs
        self._calls = [stage.new_call() for stage in stages]
        self._layout = (self._calls, devices, _predecessors(stages, devices))
        self._one_at_a_time = threading.Lock()
        self._hire()

    def _hire(self) -> None:
        self._crew = _Crew(*self._layout)
        self._dismiss = weakref.finalize(self, self._crew.stop)

    def __call__(self, inputs: Values, /) -> Values:
        checked = self._check(inputs)
        with self._one_at_a_time:
            if not self._dismiss.alive:
                self._hire()
            crew = self._crew
            crew.values.update(checked)
            crew.errors.clear()
            before = pin(crew.mask)
            try:
                crew.run(crew.steps)
            except BaseException:  # Ctrl-C leaves signals untaken
                self._dismiss()
                raise
            finally:
                pin(before)
            if crew.errors:
                raise crew.errors[0]
            return {name: crew.values[name] for name in self._outputs}

    def reset(self) -> None:
        for call in self._calls:
            call.reset()

    def close(self) -> None:
        self._dismiss()
