"""Running the stages of many requests, each on the thread of its device."""

import copy
import threading
from collections.abc import Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from .cores import core_mask, pin
from .inputs import numpy_dtype
from .onnxruntime_stage import OnnxRuntimeStage, SharedStage
from .stage import CompiledStage, Entry, StageCall, Values

IN_FLIGHT_PER_LANE = 2  # one request at work, and one on its way. A plan's memory is counted for as many


def lane_key(name: str, cores: Iterable[int]) -> int | str:
    """A lane is a queue of stages with its own threads.

    Devices that share their first core share a lane, so a trunk hands over to a branch at no cost.
    """
    return min(cores, default=name)


class Request:
    __slots__ = ("calls", "error", "inbox", "is_streamed", "left", "outputs", "values", "waiting")

    def __init__(self, values: Values, calls: list[StageCall], waiting: list[int], is_streamed: bool) -> None:
        self.values, self.calls, self.is_streamed = values, calls, is_streamed
        self.waiting, self.left = waiting, len(calls)  # stages unfinished: before each one, and in all
        self.inbox: SimpleQueue[int | None] = SimpleQueue()  # stages for the caller's thread, then None
        self.outputs: Values = {}
        self.error: BaseException | None = None

    def result(self) -> Values:
        """Of a streamed request. Wait for it once."""
        self.inbox.get()
        if self.error is not None:
            raise self.error
        return self.outputs


class Scheduler:
    """Runs each stage once its inputs are made, on the thread of its lane. A caller is its own first lane.

    A request takes one of `depth` tickets and a set of calls, which hold its buffers. It gives both back when
    it ends, not when it is read, and no lane waits for an input. So calls and streams can mix freely, and a
    stream that is left half read holds nothing up.
    """

    def __init__(
        self,
        stages: Sequence[CompiledStage],
        devices: Sequence[Entry],
        outputs: Mapping[str, str | None],
        stateful: bool = False,
        idle: list[list[StageCall]] | None = None,
    ) -> None:
        """`devices` has each stage's device, with its "name". `outputs` has a type for each model output that
        arrives as raw bits. `idle` has sets of calls to use again."""
        self.stages, self.stateful = stages, stateful
        for stage in stages:
            if isinstance(stage, SharedStage):
                stage.bind(stages)
        keys = [lane_key(device["name"], device["cores"]) for device in devices]
        self._lanes = [list(dict.fromkeys(keys)).index(key) for key in keys]
        awaited = awaited_by(stages, devices)
        self._followers = [
            [n for n, its in enumerate(awaited) if first in its] for first in range(len(stages))
        ]
        self._waiting = list(map(len, awaited))
        self._first = [number for number, count in enumerate(self._waiting) if not count]
        self._core_locks = _core_locks(stages, devices)
        borrowed = _borrowed(stages, outputs)
        self._outputs = [(x, x in borrowed, kind and numpy_dtype(kind)) for x, kind in outputs.items()]

        widths = {lane: stage.width for lane, stage in zip(self._lanes, stages, strict=True)}
        self.width = sum(widths.values())
        # A request that carries state on waits for the last.
        self.depth = 1 if stateful else IN_FLIGHT_PER_LANE * self.width
        self.idle = idle or [[stage.new_call() for stage in stages]]
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(self.depth):
            self._tickets.put(None)

        self._lock, self._stopped = threading.RLock(), False
        members = [[d for d, its in zip(devices, self._lanes, strict=True) if its == lane] for lane in widths]
        self._masks = [core_mask(min(lane, key=lambda device: len(device["cores"]))) for lane in members]
        # A lone session on the whole CPU is thread-safe, so callers run it with no ticket or lock.
        is_plain = len(stages) == 1 and isinstance(lone := stages[0], OnnxRuntimeStage) and lone.has_pool
        self._direct = self.idle[0][0] if is_plain and self._masks[0] is None else None
        self._start_lanes(widths)

    def _start_lanes(self, widths: Mapping[int, int]) -> None:
        """Each lane gets a thread for each request that it runs at once."""
        self._inboxes: list[SimpleQueue[tuple[Request, int] | None]] = [SimpleQueue() for _ in widths]
        self._threads = [
            (lane, threading.Thread(target=self._serve, args=(lane,), name=f"lane {lane}", daemon=True))
            for lane, width in widths.items()
            for _ in range(width)
        ]
        for _, thread in self._threads:
            thread.start()

    @property
    def is_idle(self) -> bool:
        return self._tickets.qsize() == self.depth

    def call(self, values: Values) -> Values:
        """Run one request to its end."""
        if self._direct is not None:
            self._direct(values)
            return self._collect(values)
        before, calls = None, self._take()
        try:
            before = pin(self._masks[0])
            if len(calls) == 1:
                _call_with_locks(self._core_locks[0], calls[0], values)
                return self._collect(values)
            request = Request(values, calls, self._waiting.copy(), is_streamed=False)
            try:
                self._run(request, self._send(request, self._first))
                while (number := request.inbox.get()) is not None:
                    self._run(request, [number])
            except BaseException as error:  # Ctrl-C. Other lanes may still be using the buffers
                request.error, calls = error, calls if self.stateful else []
                raise
            if request.error is not None:
                raise request.error
            return self._collect(values)
        finally:
            self._give_back(calls)
            pin(before)

    def start(self, values: Values) -> Request:
        """Hand a request of a stream to the lanes, once there is a ticket for it."""
        request = Request(values, self._take(), self._waiting.copy(), is_streamed=True)
        self._run(request, self._send(request, self._first))
        return request

    def reset(self) -> None:
        calls = self._take()
        try:
            for call in calls:
                call.reset()
        finally:
            self._give_back(calls)

    def stop(self) -> None:
        """End the threads, once they have finished what they hold. Later stages run one after another."""
        with self._lock:
            self._stopped = True
            threads, self._threads = self._threads, []
            for lane, _ in threads:
                self._inboxes[lane].put(None)
        # The collector can call this from a lane's own thread, in the middle of a stage.
        if all(thread is not threading.current_thread() for _, thread in threads):
            for _, thread in threads:
                thread.join()

    def _take(self) -> list[StageCall]:
        self._tickets.get()
        try:
            return self.idle.pop()
        except IndexError:
            try:
                return [stage.new_call() for stage in self.stages]
            except BaseException:
                self._tickets.put(None)
                raise

    def _give_back(self, calls: list[StageCall]) -> None:
        if calls:
            self.idle.append(calls)
        self._tickets.put(None)

    def _serve(self, lane: int) -> None:
        pin(self._masks[lane])
        while job := self._inboxes[lane].get():
            self._run(job[0], [job[1]])
            del job

    def _send(self, request: Request, ready: list[int]) -> list[int]:
        """Hand stages to their lanes. Returns those that have no thread any more."""
        with self._lock:
            if self._stopped:
                return list(ready)
            for number in ready:
                if (lane := self._lanes[number]) or request.is_streamed:
                    self._inboxes[lane].put((request, number))
                else:
                    request.inbox.put(number)
        return []

    def _run(self, request: Request, numbers: list[int]) -> None:
        """Run stages on this thread, and send on those that they make ready. After an error, only count."""
        for number in numbers:
            if request.error is None:
                try:
                    _call_with_locks(self._core_locks[number], request.calls[number], request.values)
                except Exception as error:
                    request.error = error
            ready = []
            with self._lock:
                request.left -= 1
                is_last = not request.left
                for later in self._followers[number]:
                    request.waiting[later] -= 1
                    if not request.waiting[later]:
                        ready.append(later)
            if is_last:
                self._finish(request)
            elif ready:
                numbers += self._send(request, ready)

    def _finish(self, request: Request) -> None:
        if request.is_streamed:
            try:
                if request.error is None:
                    request.outputs = self._collect(request.values)
            except Exception as error:
                request.error = error
            request.values = {}
            self._give_back(request.calls)
        request.inbox.put(None)

    def _collect(self, values: Values) -> Values:
        outputs = {}
        for name, is_borrowed, dtype in self._outputs:
            value = copy.copy(values[name]) if is_borrowed else values[name]
            outputs[name] = value if dtype is None else value.view(dtype)
        return outputs


def awaited_by(stages: Sequence[Any], devices: Sequence[Entry]) -> list[set[int]]:
    """For each stage, those that make its `inputs`, and those that are last before it on its cores."""
    latest: dict[object, int] = {}
    awaited = []
    for number, (stage, device) in enumerate(zip(stages, devices, strict=True)):
        held = device["cores"] or [("device", device["name"])]
        awaited.append({latest[need] for need in (*stage.inputs, *held) if need in latest})
        latest |= dict.fromkeys((*stage.outputs, *held), number)
    return awaited


def _borrowed(stages: Sequence[CompiledStage], outputs: Iterable[str]) -> set[str]:
    """The outputs that must be copied: they lie in a stage's buffers, or may be the caller's own inputs."""
    new = {name for stage in stages if not stage.reuses_buffers for name in stage.outputs}
    new -= {name for stage in stages for name in stage.inputs if name in stage.outputs}
    return set(outputs) - new


def _core_locks(stages: Sequence[CompiledStage], devices: Sequence[Entry]) -> list[list[Any]]:
    """The locks that keep requests from using a device or a core together. All take them in one order."""
    users: dict[int | str, set[str]] = {}
    for device in devices:
        for held in device["cores"] or [device["name"]]:
            users.setdefault(held, set()).add(device["name"])
    locks = {frozenset(names): threading.Lock() for names in users.values()}
    return [
        [lock for names, lock in locks.items() if device["name"] in names and stage.width == 1]
        for stage, device in zip(stages, devices, strict=True)
    ]


def _call_with_locks(locks: Sequence[Any], call: StageCall, values: Values) -> None:
    if not locks:
        return call(values)
    with locks[0]:
        return _call_with_locks(locks[1:], call, values)
